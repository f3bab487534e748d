//! Pids that mean different processes in different places, or at different times.

use serde_json::{Value, json};

use crate::harness::*;

/// A shell function: `with_pid PID COMMAND...`. A short-lived thread may take the pid first.
const WITH_PID: &str = r#"with_pid() {
    while echo $(($1 - 1)) > /proc/sys/kernel/ns_last_pid
        sh -c '[ $$ = $1 ] || exit 99; shift; exec "$@"' sh "$@"
        [ $? = 99 ]
    do sleep 0.01; done
}"#;

#[test]
fn a_pid_that_is_reused_within_the_job_starts_another_process() {
    let bed = TestBed::new();
    let space = Namespace::pids(&bed);
    let launcher = format!(
        r#"{WITH_PID}; for n in 3 5; do with_pid 5000 "$0" load ready "alloc a ${{n}}M" "launch $n" "exit $n"; done"#
    );
    let mut command = space.observer("run -- sh -c");
    let mut job = Running::until("ready", command.args([launcher, sim("bin/script")]));
    bed.wait_for_libraries(1);
    job.step();
    bed.wait_for_libraries(2);
    job.finish().ok();

    let payload = bed.payload();
    let holders = list(&payload["processes"]).iter().filter(|process| process["pid"] == 5000);
    let figures = |process: &Value| {
        [
            &process["launches"]["count"],
            &process["device_memory"]["live_bytes"],
            &process["exit"]["code"],
        ]
        .map(number)
    };
    assert_eq!(holders.map(figures).collect::<Vec<_>>(), [[3, 3 << 20, 3], [5, 5 << 20, 5]]);
}

#[test]
fn a_stranger_that_gets_a_targets_pid_is_not_observed() {
    // The long interval lets the stranger be seen before the exit is.
    for options in ["", "--no-ebpf --interval 2s"] {
        let bed = TestBed::new();
        let space = Namespace::pids(&bed);
        let [(first, pid), (other, other_pid)] =
            [(); 2].map(|()| space.start(&script(&["load", "ready"])));
        let options = format!("--pid {pid},{other_pid} {options}");
        let observer = Running::until("observing", &mut space.observer(&options));
        first.finish().ok();
        let line = format!(r#"{WITH_PID}; with_pid {pid} "$0" 'alloc stranger 1G' launch ready"#);
        let stranger =
            Running::until("ready", &mut space.command(&["sh", "-c", &line, &sim("bin/script")]));
        bed.wait_for_record("device_process", |record| {
            record["pid"].is_null() && record["used_bytes"].as_u64() >= Some(1 << 30)
        });
        stranger.finish().ok();
        other.finish().ok();
        observer.finish().ok();

        let payload = bed.payload();
        assert_eq!(list(&payload["processes"]).len(), 2, "{payload:#}");
        let seen = process(&payload, &json!(pid));
        assert!(seen["end_ns"].is_u64() && !seen["command"].as_str().unwrap().contains("stranger"));
        assert_eq!(seen["device_memory"]["allocations"].as_u64().unwrap_or(0), 0);
    }
}

const TWO_STEPS: [&str; 8] =
    ["load", "ready", "alloc a 1G", "ready", "alloc b 1G", "launch 6", "tally", "ready"];

/// Both the probes and NVML must give the job's memory to `pid`, and none to a stranger.
fn assert_attributed(bed: &TestBed, mut job: Running, observer: Running, pid: u32) {
    for bytes in [1 << 30, 2 << 30] {
        job.step();
        bed.wait_for_record("device_process", |record| {
            record["pid"] == pid && record["used_bytes"].as_u64() >= Some(bytes)
        });
    }
    let strangers =
        bed.records("device_process").into_iter().filter(|record| record["pid"].is_null());
    assert_eq!(strangers.collect::<Vec<_>>(), [] as [Value; 0]);
    let mut tally = job.finish().ok().json();
    observer.finish().ok();
    tally["pid"] = json!(pid);
    assert_totals(&bed.payload(), &tally);
}

#[test]
fn an_observer_inside_a_pid_namespace_uses_that_namespaces_pids() {
    let bed = TestBed::new();
    let space = Namespace::pids(&bed);
    let (job, pid) = space.start(&script(&TWO_STEPS));
    let observer = Running::until("observing", &mut space.observer(&format!("--pid {pid}")));
    assert_attributed(&bed, job, observer, pid);
}

#[test]
fn nvml_may_answer_with_a_containers_own_pids_or_with_both_by_turns() {
    for answer in ["own", "alternate"] {
        let bed = TestBed::new();
        bed.steer_nvml(&format!("pids {answer}\n"));
        let job = bed.start(&behind("unshare --pid --kill-child", script(&TWO_STEPS)));
        let observer = bed.attach(&job, "");
        bed.wait_for_libraries(1);
        let pid = number(&bed.records("library")[0]["pid"]) as u32;
        assert_attributed(&bed, job, observer, pid);
    }
}

#[test]
fn a_proc_of_another_pid_namespace_is_refused() {
    let bed = TestBed::new();
    for arguments in ["--pid 1", "run -- true"] {
        let mut command = bed.command(&["unshare", "--pid", "--kill-child"]);
        let output = RunOutput::of(command.arg(&*OBSERVER).args(arguments.split(' ')));
        assert!(
            output.code == Some(1) && output.stderr.contains("another pid namespace"),
            "{output:?}"
        );
    }
}
