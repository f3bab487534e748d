//! What the overhead budget gives up, and what it does not.

use std::fs;

use rustix::{
    process::Pid,
    thread::{CpuSet, sched_getaffinity},
};
use serde_json::json;

use crate::harness::*;

#[test]
fn hot_launches_are_estimated_while_rare_copies_allocations_and_the_exit_stay_exact() {
    let bed = Bed::new();
    let round = ["launch 20000", "alloc a 1M", "copy to-device 4K", "free a", "alloc b 1K"];
    let words = script(&[&["repeat 200"], &round[..], &["end", "tally", "exit 9"]].concat());
    let ran = bed.run("", &words);
    let (tally, payload) = (ran.json(), bed.payload());
    let seen = process(&payload, &tally["pid"]);
    assert_eq!(seen["launches"]["exact"], false, "{seen:#}");
    assert!(seen["launches"]["covered"].as_f64().unwrap() < 1.0);
    assert!(number(&payload["overhead"]["hits"]) < number(&tally["launches"]["count"]));
    assert!(ran.stderr.contains("estimated from"), "{}", ran.stderr);
    for part in ["device_memory", "copies"] {
        assert_eq!(seen[part]["exact"], true, "{part}");
        for (key, truth) in tally[part].as_object().unwrap() {
            assert_eq!(seen[part][key], *truth, "{part}.{key}");
        }
    }
    assert_eq!((ran.code, &seen["exit"]["code"]), (Some(9), &json!(9)));
}

#[test]
fn hot_pool_calls_make_the_ledger_inexact() {
    let bed = Bed::new();
    let tally = bed.run("", &workload("rate --op pool --calls 1000000")).ok().json();
    let payload = bed.payload();
    assert_eq!(payload["processes"][0]["device_memory"]["exact"], false);
    assert!(number(&payload["overhead"]["hits"]) < number(&tally["calls"]));
}

#[test]
fn hot_plain_allocations_are_never_sampled() {
    let bed = Bed::new();
    // Several times the budget's burst, and little enough for the ring to hold.
    bed.run("", &workload("rate --op alloc --calls 40000")).ok();
    let memory = bed.payload()["processes"][0]["device_memory"].take();
    assert_eq!([&memory["allocations"], &memory["frees"]], [20_000; 2]);
    assert_eq!(memory["exact"], true);
}

#[test]
fn with_the_budget_off_a_hot_loop_is_exact_and_the_session_records_its_cost() {
    let bed = Bed::new();
    let tally = bed.run("--budget off", &workload("rate --calls 100000 --threads 2")).ok().json();
    let payload = bed.payload();
    let exact = json!({"count": tally["calls"], "graphs": 0, "exact": true, "covered": 1.0});
    assert_eq!(payload["processes"][0]["launches"], exact);

    let cost = |key| number(&payload["overhead"][key]);
    assert!(payload["overhead"]["budget"].is_null());
    assert_near(cost("hits"), number(&tally["calls"]), 0.001);
    assert!(cost("target_added_ns") >= cost("hits") && cost("hit_cost_ns") > 0);
    assert!(cost("observer_cpu_ns") > 0 && cost("observer_peak_rss_bytes") > 1 << 20);
}

#[test]
fn the_observer_moves_off_the_jobs_cpus() {
    let allowed = sched_getaffinity(None).unwrap();
    assert!(allowed.count() > 1, "this test needs two CPUs");
    let cpu = (0..CpuSet::MAX_CPU).find(|&it| allowed.is_set(it)).unwrap();
    let bed = Bed::new();
    let target = bed.start(&behind(&format!("taskset -c {cpu}"), script(&["ready"])));
    let observer = bed.attach(&target, "");
    eventually("none of its threads may use the job's CPU", || {
        let threads = fs::read_dir(format!("/proc/{}/task", observer.pid())).unwrap().flatten();
        let ids = threads.map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?));
        ids.filter_map(|id| sched_getaffinity(id).ok()).all(|set| !set.is_set(cpu))
    });
    assert_eq!(target.proc_field("status", "Cpus_allowed_list"), cpu.to_string());
}
