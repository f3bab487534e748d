//! Observers that share a target or a directory, and jobs that share a GPU.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

fn payload_of(bed: &TestBed, arguments: &str) -> Value {
    RunOutput::of(&mut bed.observer(&format!("analyze --json {arguments}"))).ok().json()["payload"]
        .take()
}

#[test]
fn two_observers_of_one_target_are_both_exact_while_a_third_is_killed() {
    let bed = TestBed::new();
    let target = bed.start(&workload("known-driver --wait --linger 1000"));
    let [first, second, third] =
        ["a", "b", "c"].map(|out| bed.attach(&target, &format!("--budget off --out {out}")));
    third.signal(Signal::KILL);
    let tally = target.finish().ok().json();
    for (observer, out) in [(first, "a"), (second, "b")] {
        observer.finish().ok();
        assert_totals(&payload_of(&bed, out), &tally);
    }
}

#[test]
fn observers_that_start_together_in_one_directory_each_get_a_whole_session() {
    let bed = TestBed::new();
    let mut jobs = ["launch 1", "launch 2", "launch 3"]
        .map(|work| Running::spawn(&mut bed.runner("", &script(&[work, "ready", "tally"]))));
    for job in &mut jobs {
        job.wait_for("ready");
    }
    for job in &mut jobs {
        job.go_on();
    }
    let tallies = jobs.map(|job| job.finish().ok().json());

    let manifest = fs::read(bed.path("stormlog-out/manifest.json")).unwrap();
    let manifest: Value = serde_json::from_slice(&manifest).unwrap();
    let mut launches = Vec::new();
    for session in list(&manifest["sessions"]) {
        let id = session["session_id"].as_str().unwrap();
        let payload = payload_of(&bed, &format!("--session {id}"));
        assert_eq!([&session["status"], &payload["status"]], ["completed"; 2]);
        let [seen] = list(&payload["processes"]) else { panic!("{payload:#}") };
        assert_totals(&payload, tallies.iter().find(|tally| tally["pid"] == seen["pid"]).unwrap());
        launches.push(number(&seen["launches"]["count"]));
    }
    launches.sort();
    assert_eq!(launches, [1, 2, 3]);
    assert_eq!(list(&manifest["segments"]).len(), 3);
    for segment in list(&manifest["segments"]) {
        let name = segment["filename"].as_str().unwrap();
        let events = fs::read_to_string(format!("{}/{name}", bed.out())).unwrap();
        assert!(events.lines().all(|line| line.contains(segment["session_id"].as_str().unwrap())));
        assert_eq!(segment["event_count"], events.lines().count());
    }
}

#[test]
fn an_idle_job_is_not_given_the_use_of_its_busy_neighbour() {
    let bed = TestBed::new();
    let busy =
        ["alloc a 4G", "thread", "repeat", "launch", "sleep 5", "end", "end", "ready", "exit 0"];
    let busy = bed.start(&script(&busy));
    let idle = bed.start(&script(&["alloc a 1G", "ready"]));
    let observer = bed.attach(&idle, "");
    let is_busy = |record: &Value| record["utilization_percent"].as_u64() > Some(0);
    bed.wait_for_record("device_process", |record| record["pid"].is_null() && is_busy(record));
    bed.wait_for_record("device_sample", is_busy);
    let own: Vec<_> = bed
        .records("device_process")
        .into_iter()
        .filter(|record| record["pid"] == idle.pid())
        .collect();
    assert!(
        !own.is_empty() && own.iter().all(|record| record["utilization_percent"] == 0),
        "{own:?}"
    );
    idle.finish().ok();
    observer.finish().ok();
    busy.finish().ok();

    let payload = bed.payload();
    let own_bytes = number(&payload["processes"][0]["devices"][0]["driver_peak_bytes"]);
    assert!((1 << 30..2 << 30).contains(&own_bytes), "{own_bytes}");
    assert!(number(&payload["devices"][0]["outside_peak_bytes"]) >= 4 << 30);
}
