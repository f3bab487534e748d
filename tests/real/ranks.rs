//! Stragglers under real torchrun and gloo.

use std::fs;

use serde_json::{Value, json};

use crate::harness::*;
use crate::torchrun::{gloo_bed, torchrun};

/// The job's options, and the ranks that should be named.
const CASES: [(&str, &[u64]); 2] = [("--slow-rank 1", &[1]), ("", &[])];

fn job(options: &str) -> Vec<String> {
    let program = format!("lockstep.py --steps 50 --step-ms 40 --delay-ms 60 {options}");
    torchrun("--nproc-per-node 2 --rdzv-id trial", &program)
}

#[track_caller]
fn check(report: &Value, expected: &[u64]) {
    assert_eq!(named(report, "straggler"), expected, "{report:#}");
    assert_eq!(named(report, "hang"), [0; 0]);
    assert_eq!(list(&report["payload"]["ranks"]["members"]).len(), 2);
    assert!(number(&report["payload"]["ranks"]["matched_rounds"]) >= 35, "{report:#}");
}

#[test]
fn a_delayed_rank_is_named_and_a_balanced_job_has_none() {
    for (options, expected) in CASES {
        let bed = gloo_bed();
        bed.run("", &job(options)).ok();
        let report = bed.report();
        check(&report, expected);
        assert!(bed.records("round").iter().all(|round| round["communicator"] == 2));
        for totals in bed.records("collectives") {
            let rank = &process(&report["payload"], &totals["pid"])["rank"];
            assert_eq!(totals["seat"], json!({"rank": rank, "size": 2}));
        }
        for member in list(&report["payload"]["ranks"]["members"]) {
            let seen = &member["collectives"];
            assert_eq!([&seen["count"], &seen["bytes"]], [&json!(50), &json!(50 * 4096 * 4)]);
        }
    }
}

#[test]
fn the_same_holds_after_a_late_attach() {
    for (options, expected) in CASES {
        let bed = gloo_bed();
        let job = bed.start(&job(&format!("{options} --count-from go")));
        let observer = bed.attach(&job, "");
        fs::write(bed.path("go"), "").unwrap();
        job.finish().ok();
        observer.finish().ok();
        check(&bed.report(), expected);
    }
}

#[test]
fn the_same_holds_for_two_directories_whose_clocks_differ() {
    for (options, expected) in CASES {
        let bed = gloo_bed();
        let job = bed.start(&job(&format!("{options} --count-from go")));
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", job.pid())).unwrap();
        let pids: Vec<_> = children.split_whitespace().map(String::from).collect();
        let observers = bed.attach_two_hosts(pids.try_into().unwrap(), 90, "");
        fs::write(bed.path("go"), "").unwrap();
        job.finish().ok();
        for observer in observers {
            observer.finish().ok();
        }
        check(&bed.join_two_hosts(90), expected);
    }
}
