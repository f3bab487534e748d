//! Eight ranks on a simulated NCCL, which returns at once and waits at the next sync.

use serde_json::{Value, json};

use crate::harness::*;

const RANKS: u32 = 8;
const ALL_REDUCE: &[&str] = &["launch 2", "allreduce 1M 3", "sync"];

fn bed() -> Bed {
    Bed::new().with("SIMGPU_DEVICES", "8")
}

/// `times` are the milliseconds of each step on the host, and of each kernel.
fn rank(rank: u32, repeat: &str, (host, kernel): (u32, u32), step: &[&str]) -> Vec<String> {
    let (kernel, sleep) = (format!("kernel-time {kernel}"), format!("sleep {host} {}", host + 4));
    nccl_rank(rank, RANKS, &[&[&kernel, "ready", repeat, &sleep], step].concat())
}

fn report(bed: &Bed, step: &[&str], times: impl Fn(u32) -> (u32, u32)) -> Value {
    bed.run("", &together((0..RANKS).map(|it| rank(it, "repeat 40", times(it), step)))).ok();
    bed.report()
}

fn late(slow: u32) -> impl Fn(u32) -> (u32, u32) {
    move |rank| (if rank == slow { 100 } else { 20 }, 1)
}

/// A job that is at work, and its ranks' pids.
fn running(bed: &Bed, times: impl Fn(u32) -> (u32, u32)) -> (Vec<Running>, Vec<String>) {
    let start = |it| Running::spawn(&mut bed.command(&rank(it, "repeat", times(it), ALL_REDUCE)));
    let mut ranks: Vec<_> = (0..RANKS).map(start).collect();
    for rank in &mut ranks {
        rank.wait_for("ready");
        rank.go_on();
    }
    let pids = ranks.iter().map(|it| it.pid().to_string()).collect();
    (ranks, pids)
}

#[test]
fn a_delayed_rank_is_named_and_every_collective_is_counted() {
    let report = report(&bed(), ALL_REDUCE, late(5));
    assert_eq!(named(&report, "straggler"), [5], "{report:#}");
    assert_near(number(&report["findings"][0]["metrics"]["late_ns"]), 80_000_000, 0.25);
    let members = list(&report["payload"]["ranks"]["members"]);
    let truth = json!({"count": 120, "bytes": 120 << 20, "blocked_ns": null, "exact": true, "covered": 1.0});
    assert_eq!(members.iter().map(|it| &it["collectives"]).collect::<Vec<_>>(), [&truth; 8]);
}

#[test]
fn a_balanced_job_gets_no_finding() {
    let report = report(&bed(), ALL_REDUCE, |_| (60, 1));
    assert_eq!(report["findings"], json!([]));
    assert!(number(&report["payload"]["ranks"]["matched_rounds"]) >= 30, "{report:#}");
}

#[test]
fn the_same_holds_after_a_late_attach() {
    for (slow, expected) in [(2, &[2][..]), (RANKS, &[])] {
        let bed = bed();
        let (_ranks, pids) = running(&bed, late(slow));
        Ran::of(&mut bed.observer(&format!("--pid {} --duration 4s", pids.join(",")))).ok();
        let report = bed.report();
        assert_eq!(named(&report, "straggler"), expected, "{report:#}");
        assert!(number(&report["payload"]["ranks"]["matched_rounds"]) >= 10, "{report:#}");
    }
}

#[test]
fn the_same_holds_for_two_directories_whose_clocks_differ() {
    for (slow, expected, ahead_s) in [(6, &[6][..], -3600), (RANKS, &[], 7)] {
        let bed = bed();
        let (_ranks, pids) = running(&bed, late(slow));
        let pids = [pids[..4].join(","), pids[4..].join(",")];
        for observer in bed.attach_two_hosts(pids, ahead_s, "--job-id 7 --duration 5s") {
            observer.finish().ok();
        }
        let report = bed.join_two_hosts(ahead_s);
        assert_eq!(named(&report, "straggler"), expected, "{report:#}");
        assert_eq!(list(&report["payload"]["ranks"]["members"]).len(), 8);
        assert_eq!(list(&report["payload"]["other_hosts"]).len(), 1);
    }
}

#[test]
fn a_slow_gpu_is_named_by_its_device_or_not_at_all() {
    // Rank 1 is always the last to call, and that holds nobody up.
    let times = |rank| (if rank == 1 { 30 } else { 5 }, if rank == 3 { 50 } else { 1 });
    let report_with = |nvml: &str| {
        let bed = bed();
        bed.steer_nvml(nvml);
        report(&bed, ALL_REDUCE, times)
    };
    let blind = report_with("");
    assert_eq!(named(&blind, "straggler"), [0; 0], "{blind:#}");
    assert!(blind["payload"]["ranks"]["notes"].to_string().contains("cannot tell"), "{blind:#}");
    let hot = report_with("set throttle_reasons 64 3");
    assert_eq!(named(&hot, "straggler"), [3], "{hot:#}");
}

#[test]
fn under_graph_replay_syncs_name_a_late_rank_and_blame_none_for_a_slow_gpu() {
    let replay = &["graph", "graph-allreduce 1M", "sync"];
    assert_eq!(named(&report(&bed(), replay, late(4)), "straggler"), [4]);
    let slow_gpu = report(&bed(), replay, |rank| (5, if rank == 4 { 90 } else { 1 }));
    assert_eq!(named(&slow_gpu, "straggler"), [0; 0], "{slow_gpu:#}");
}

#[test]
fn a_rank_that_is_slow_between_its_call_and_its_sync_is_named() {
    let bed = bed();
    let ranks = (0..4).map(|rank| {
        let load = if rank == 2 { "sleep 90" } else { "sleep 5" };
        nccl_rank(rank, 4, &["kernel-time 1", "repeat 45", load, "sync", "launch", "allreduce 1M"])
    });
    bed.run("", &together(ranks)).ok();
    assert_eq!(named(&bed.report(), "straggler"), [2]);
}

#[test]
fn hot_collectives_are_matched_in_windows_that_the_ranks_share() {
    let bed = bed();
    let ranks = (0..2).map(|rank| {
        let sleep = if rank == 1 { "sleep 30" } else { "sleep 1" };
        nccl_rank(rank, 2, &["repeat 300", sleep, "allreduce 4 200", "sync"])
    });
    bed.run("--budget 0.3%", &together(ranks)).ok();
    let report = bed.report();
    assert_eq!(report["payload"]["ranks"]["members"][0]["collectives"]["exact"], false);
    // A rank's first round in a window has no previous one.
    let rounds = bed.records("round");
    assert!(rounds.iter().filter(|it| it["away_ns"].is_null()).count() >= 4, "{}", rounds.len());
    assert_eq!(named(&report, "straggler"), [1], "{report:#}");
}

#[test]
fn ranks_without_variables_are_known_by_their_communicator_and_groups_stay_apart() {
    let bed = bed();
    // The odd ranks are slower, in a group of their own.
    let ranks = (0..4).map(|rank| {
        let (split, sleep) =
            (format!("split-comm {} half", rank % 2), format!("sleep {}", 40 + rank % 2 * 20));
        nccl_rank(rank, 4, &[&split, "repeat 50", &sleep, "allreduce 1M", "sync"]).split_off(4)
    });
    bed.run("", &together(ranks)).ok();
    let report = bed.report();
    let members = list(&report["payload"]["ranks"]["members"]);
    assert_eq!(members.iter().map(|it| number(&it["rank"])).collect::<Vec<_>>(), [0, 1, 2, 3]);
    assert_eq!(named(&report, "straggler"), [0; 0]);
    let mut ids: Vec<_> =
        bed.records("round").iter().map(|it| number(&it["communicator"])).collect();
    ids.sort();
    ids.dedup();
    assert_eq!(ids.len(), 2);
}

#[test]
fn the_first_rank_to_die_is_named_with_its_signal_error_and_xid() {
    let bed = bed();
    bed.steer_nvml("xid 2 79");
    let ranks = (0..4).map(|rank| {
        let end: &[&str] =
            if rank == 2 { &["sync", "sleep 1500", "kill ABRT"] } else { &["sleep 800", "exit 1"] };
        let mut words = nccl_rank(rank, 4, &[&["alloc a 1M", "sleep 1200"], end].concat());
        words.insert(1, "SIMGPU_FAIL=cuStreamSynchronize:719".into());
        words
    });
    bed.run("", &together(ranks)).ok();
    let report = bed.report();
    assert_eq!(named(&report, "rank_failure"), [2], "{report:#}");
    let metrics = &report["findings"][0]["metrics"];
    assert_eq!([&metrics["signal"], &metrics["cuda_error"], &metrics["xid"]], [6, 719, 79]);
}

#[test]
fn the_rank_whose_memory_spikes_first_is_named() {
    let bed = bed();
    let ranks = (0..3).map(|rank| {
        let (before, after) =
            if rank == 1 { ("sleep 2000", "sleep 2500") } else { ("sleep 4000", "sleep 500") };
        nccl_rank(
            rank,
            3,
            &["alloc model 2G", before, "alloc batch 1G", after, "free batch", "sleep 1500"],
        )
    });
    bed.run("", &together(ranks)).ok();
    assert_eq!(named(&bed.report(), "rank_memory"), [1]);
}
