//! The target is killed, execs, forks a storm, or loses its threads.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_killed_target_keeps_its_last_totals() {
    let bed = TestBed::new();
    let work = ["alloc a 3M", "launch 11", "tally", "ready"];
    let mut target = bed.start(&script(&[&["load", "ready"], &work[..]].concat()));
    let observer = bed.attach(&target, "");
    target.step();
    target.signal(Signal::KILL);
    let tally = target.finish().json();
    observer.finish().ok();
    let payload = bed.payload();
    assert_totals(&payload, &tally);
    let exit = json!({"code": null, "signal": 9, "oom_killed": false});
    assert_eq!(
        (&payload["status"], &payload["processes"][0]["exit"]),
        (&json!("completed"), &exit)
    );
}

#[test]
fn an_exec_from_another_thread_than_the_main_one_is_followed() {
    let bed = TestBed::new();
    let after = ["load", "ready", "alloc b 2M", "launch 4", "exit 6"];
    let before = ["alloc a 5M", "launch 3", "thread", "reexec"];
    let job =
        Running::until("ready", &mut bed.runner("", &script(&[&before[..], &after].concat())));
    bed.wait_for_libraries(2);
    assert_eq!(job.finish().code, Some(6));
    let payload = bed.payload();
    let [seen] = list(&payload["processes"]) else { panic!("{payload:#}") };
    let memory = &seen["device_memory"];
    assert_eq!([&memory["allocations"], &memory["live_bytes"]], [2, 2 << 20]);
    assert_eq!([&seen["launches"]["count"], &seen["exit"]["code"]], [7, 6]);
    assert!(!seen["command"].as_str().unwrap().contains("reexec"), "{seen:#}");
}

#[test]
fn a_storm_of_children_is_counted_and_leaves_nothing_attached() {
    let bed = TestBed::new();
    let storm = ["alloc a 1M", "storm 1200", "storm 300 /bin/true", "launch 5", "tally", "ready"];
    let mut target = bed.start(&script(&[&["load", "ready"], &storm[..]].concat()));
    let observer = bed.attach(&target, "");
    let held = observer.kernel_objects().len();
    target.step();
    eventually("the children's probes are gone", || observer.kernel_objects().len() <= held);
    let tally = target.finish().ok().json();
    observer.finish().ok();

    let payload = bed.payload();
    assert_totals(&payload, &tally);
    let (listed, others) = (list(&payload["processes"]), &payload["other_processes"]);
    assert_eq!(listed.len() as u64 + number(&others["count"]), 1501);
    assert!(listed.iter().all(|process| process["exit"]["code"] == 0));
    assert_eq!([&others["failed"], &others["unfinished"]], [0, 0]);
}

#[test]
fn a_process_whose_main_thread_left_before_the_attach_is_seen_after_the_next_leaves_too() {
    let bed = TestBed::new();
    let first = ["load", "leave-main", "ready", "alloc a 1M", "launch 5", "leave-main", "ready"];
    let mut target =
        bed.start(&script(&[&first[..], &["alloc b 2M", "launch 7", "sync", "tally"]].concat()));
    target.wait_for_state('Z');
    let observer = bed.attach(&target, "");
    target.step();
    // The observer has heard of the thread's exit once it has written what came before.
    bed.wait_for_record("calls", |record| record["launches"]["count"] == 5);
    // Another observer's leaving takes out every breakpoint that no living thread is filtered for.
    RunOutput::of(
        &mut bed.observer(&format!("--pid {} --duration 100ms --out other", target.pid())),
    )
    .ok();
    let tally = target.finish().ok().json();
    observer.finish().ok();
    let payload = bed.payload();
    assert_totals(&payload, &tally);
    assert!(payload["processes"][0]["command"].as_str().unwrap().contains("leave-main"));
}
