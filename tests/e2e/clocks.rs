//! The session's time axis, when clocks disagree. The machine's own clock is never set.

use std::fs;

use crate::harness::*;

const HOUR_NS: i64 = 3_600_000_000_000;

/// The kernel's events lie between the session's start and its end, in their order.
fn assert_one_axis(bed: &TestBed) {
    let times = ["session_start", "allocation", "free", "exit", "session_end"]
        .map(|kind| number(&bed.records(kind)[0]["timestamp_ns"]));
    assert!(times.is_sorted() && times[4] - times[0] < HOUR_NS as u64 / 2, "{times:?}");
}

#[test]
fn a_step_of_the_wall_clock_is_recorded_and_moves_no_timestamp() {
    let bed = TestBed::new();
    let mut target =
        bed.start(&script(&["load", "ready", "alloc a 1M", "ready", "free a", "tally"]));
    let mut command = bed.observer(&format!("--pid {}", target.pid()));
    command.env("LD_PRELOAD", sim("lib/libwallclock.so")).env("WALL_CLOCK_FILE", bed.path("step"));
    let observer = Running::until("observing", &mut command);
    for hours in [1, -1] {
        fs::write(bed.path("step.new"), (hours * 3600).to_string()).unwrap();
        fs::rename(bed.path("step.new"), bed.path("step")).unwrap();
        bed.wait_for_record("clock_step", |record| {
            (record["wall_offset_ns"].as_i64().unwrap() - hours * HOUR_NS).abs() < HOUR_NS / 100
        });
        if hours == 1 {
            target.step();
        }
    }
    let tally = target.finish().ok().json();
    observer.finish().ok();
    assert_one_axis(&bed);
    assert_totals(&bed.payload(), &tally);
}

#[test]
fn an_observer_in_a_time_namespace_keeps_the_kernels_events_on_its_axis() {
    for seconds in [100_000, -2] {
        let bed = TestBed::new();
        let unshare = format!("unshare --time --fork --monotonic={seconds} --boottime=200000");
        let mut command = bed.command(&behind(&unshare, Vec::new()));
        let job = script(&["alloc a 1M", "launch 5", "free a", "tally"]);
        let tally =
            RunOutput::of(command.arg(&*OBSERVER).args(["run", "--"]).args(job)).ok().json();
        assert_one_axis(&bed);
        let payload = bed.payload();
        assert_totals(&payload, &tally);
        assert_eq!(payload["coverage"]["gaps"], serde_json::json!([]));
    }
}
