//! Whom a hang is blamed on, from recordings.
//!
//! Tests that expect no hang stay live: the observer decides during the capture whether to record a
//! stall, so a recording without one could never give a finding.

use super::*;

/// The report on a job that was still hung when its observer was killed.
fn replay_hung(name: &str, job: impl FnOnce() -> Vec<String>) -> Value {
    let bed = TestBed::replay(&format!("hangs/{name}"), || {
        let bed = bed();
        let _job = ProcessGroup::until("observing", &mut bed.runner("", &job()));
        bed.wait_for_hang();
        bed
    });
    let report = bed.report();
    assert!(hang(&report).is_some_and(|finding| finding["severity"] == "warning"), "{report:#}");
    report
}

#[test]
fn a_rank_that_has_exited_is_named() {
    let bed = TestBed::replay("hangs/exited-rank", || {
        let bed = bed();
        assert_eq!(bed.run("--stall-timeout 4s", &eight("block", "exit 7")).code, Some(143));
        bed
    });
    let report = bed.report();
    assert_rank_5_is_absent(&report);
    assert!(hang(&report).unwrap()["message"].as_str().unwrap().contains("exited with code 7"));
}

#[test]
fn one_process_that_waits_for_its_gpu_is_a_hang() {
    let report = replay_hung("one-process", || {
        script(&["launch", "sync", "kernel-time 600000", "launch", "sync"])
    });
    let finding = hang(&report).unwrap();
    assert!(finding["message"].as_str().unwrap().contains("spinning in cuStreamSynchronize"));
    assert_eq!(finding["metrics"]["pid"], report["payload"]["processes"][0]["pid"]);
    assert!(finding["metrics"]["rank"].is_null());
}

fn analyze(bed: &TestBed, folders: &str) -> Value {
    RunOutput::of(&mut bed.observer(&format!("analyze {folders} --json"))).json()
}

fn is_stalled(bed: &TestBed, host: &str) -> bool {
    analyze(bed, host)["payload"]["hang"]["outcome"] == "ongoing"
}

#[test]
fn two_directories_whose_clocks_differ_name_the_rank_that_neither_can_alone() {
    let bed = TestBed::replay("hangs/two-hosts", || {
        let bed = bed();
        let jobs = [(0, STEPS), (1, FOR_EVER)].map(|(number, rest)| {
            Running::spawn(&mut bed.command(&rank(number, 2, &format!("{STEPS}; {rest}"))))
        });
        let pids = jobs.each_ref().map(|job| job.pid().to_string());
        let observers = bed.attach_two_hosts(pids, 3600, "--job-id 7");
        eventually("both have stalled", || is_stalled(&bed, "host0") && is_stalled(&bed, "host1"));
        for observer in observers {
            observer.signal(Signal::INT);
            observer.finish().ok();
        }
        bed
    });
    assert!(is_stalled(&bed, "host0") && is_stalled(&bed, "host1"));
    assert!(hang(&analyze(&bed, "host0")).unwrap()["metrics"]["rank"].is_null());
    assert_eq!(hang(&analyze(&bed, "host1")), None);
    assert_eq!(named(&analyze(&bed, "host0 host1"), "hang"), [1]);
}

#[test]
fn the_rank_that_waits_in_another_communicator_than_all_its_peers_is_the_odd_one() {
    let report = replay_hung("other-communicator", || {
        launcher(4, |rank| match rank {
            2 => format!("{STEPS}; split-comm 0 other; use-comm other; allreduce 1M; sync"),
            _ => format!("{STEPS}; split-comm 0 other; use-comm world; allreduce 4M; sync"),
        })
    });
    assert_eq!(named(&report, "hang"), [2]);
    assert_eq!(of_ranks(&report, "bytes"), json!([4 << 20, 4 << 20, 1 << 20, 4 << 20]));
}

#[test]
fn a_rank_that_has_no_part_in_a_communicator_is_not_blamed_for_its_hang() {
    let report = replay_hung("split-communicator", || {
        launcher(4, |rank| match rank {
            2 => format!("{STEPS}; split-comm 1 pair; allreduce 1M; sync"),
            _ => format!("{STEPS}; split-comm {} pair; {FOR_EVER}", rank / 2),
        })
    });
    assert_eq!(named(&report, "hang"), [3]);
}
