//! Ranks and job ids under PyTorch's own launcher.

use serde_json::{Value, json};

use crate::harness::*;
use crate::{asset, real_bed};

/// A bed for the ranks of a gloo job.
pub fn gloo_bed() -> TestBed {
    real_bed().with("GLOO_SOCKET_IFNAME", "lo").with("OMP_NUM_THREADS", "1")
}

/// The words that run `program`, a file under `tests/real` and its arguments, under torchrun.
pub fn torchrun(options: &str, program: &str) -> Vec<String> {
    // torchrun's store listens on every interface, so give it a network that has only loopback.
    let isolated = ["unshare", "--net", "sh", "-c", r#"ip link set lo up && exec "$@""#, "sh"];
    let mut words = isolated.map(String::from).to_vec();
    words.push(asset("torch/bin/torchrun"));
    let options = format!("--master-addr 127.0.0.1 --master-port 29500 {options}");
    words.extend(options.split_whitespace().map(String::from));
    let mut program = program.split_whitespace().map(String::from);
    words.extend(program.next().map(|file| source(&format!("real/{file}"))));
    words.extend(program);
    words
}

/// Runs two ranks, and checks that they have the job id `job_id` when torchrun's is `run_id`.
fn check(options: &str, run_id: &str, job_id: Value) {
    let bed = gloo_bed();
    let words = torchrun(&format!("--nproc-per-node 2 {options}"), "all_reduce.py");
    let output = RunOutput::of(bed.runner("", &words).env_remove("SLURM_JOB_ID"));
    let (ranks, payload) = (output.ok().lines(), bed.payload());

    assert_eq!(ranks.len(), 2);
    let launcher = &payload["processes"][0];
    assert_eq!(launcher["rank"], Value::Null);
    for truth in &ranks {
        assert_eq!((&truth["total"], &truth["run_id"]), (&json!(3), &json!(run_id)));
        let seen = process(&payload, &truth["pid"]);
        assert_eq!(
            [&seen["rank"], &seen["job_id"], &seen["parent"], &seen["exit"]["code"]],
            [&truth["rank"], &job_id, &launcher["pid"], &json!(0)]
        );
    }
    assert_eq!(payload["session"]["job_id"], job_id);
}

#[test]
fn ranks_are_right_and_the_default_run_id_is_no_job_id() {
    check("", "none", Value::Null);
}

#[test]
fn a_run_id_that_was_given_is_the_job_id() {
    check("--rdzv-id trial-7", "trial-7", json!("trial-7"));
}
