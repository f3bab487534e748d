//! Which rank holds up the others, from recordings.

use super::*;

fn replay(name: &str, record: impl FnOnce() -> TestBed) -> Value {
    TestBed::replay(&format!("ranks/{name}"), record).report()
}

#[test]
fn the_delay_of_a_late_rank_is_measured() {
    let report = replay("delayed", || observe(bed(), ALL_REDUCE, late(5)));
    assert_eq!(named(&report, "straggler"), [5], "{report:#}");
    assert_near(number(&report["findings"][0]["metrics"]["late_ns"]), 80_000_000, 0.25);
}

#[test]
fn a_balanced_job_gets_no_finding() {
    let report = replay("balanced", || observe(bed(), ALL_REDUCE, |_| (60, 1)));
    assert_eq!(report["findings"], json!([]));
    assert!(matched_rounds(&report) >= 30, "{report:#}");
}

#[test]
fn a_balanced_job_has_no_straggler_after_a_late_attach() {
    let report = replay("balanced-late-attach", || observe_late(|_| (20, 1)));
    assert_eq!(named(&report, "straggler"), [0; 0], "{report:#}");
    assert!(matched_rounds(&report) >= 30, "{report:#}");
}

#[test]
fn the_same_holds_for_two_directories_whose_clocks_differ() {
    for (name, slow, expected, ahead_s) in
        [("delayed", 6, &[6][..], -3600), ("balanced", RANKS, &[], 7)]
    {
        let bed = TestBed::replay(&format!("ranks/{name}-two-hosts"), || {
            let bed = bed();
            let (_ranks, pids) = running(&bed, late(slow));
            let pids = [pids[..4].join(","), pids[4..].join(",")];
            for observer in bed.attach_two_hosts(pids, ahead_s, "--job-id 7 --duration 5s") {
                observer.finish().ok();
            }
            bed
        });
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
    let observe_with = |nvml: &str| {
        let bed = bed();
        bed.steer_nvml(nvml);
        observe(bed, ALL_REDUCE, times)
    };
    let blind = replay("slow-gpu", || observe_with(""));
    assert_eq!(named(&blind, "straggler"), [0; 0], "{blind:#}");
    assert!(blind["payload"]["ranks"]["notes"].to_string().contains("cannot tell"), "{blind:#}");
    let hot = replay("throttled-gpu", || observe_with("set throttle_reasons 64 3"));
    assert_eq!(named(&hot, "straggler"), [3], "{hot:#}");
}

#[test]
fn under_graph_replay_syncs_blame_no_rank_for_a_slow_gpu() {
    let times = |rank| (5, if rank == 4 { 90 } else { 1 });
    let report = replay("slow-gpu-in-graphs", || observe(bed(), GRAPH_REPLAY, times));
    assert_eq!(named(&report, "straggler"), [0; 0], "{report:#}");
    assert_eq!(list(&report["payload"]["ranks"]["members"]).len(), 8);
}

#[test]
fn a_rank_that_is_slow_between_its_call_and_its_sync_is_named() {
    let report = replay("slow-before-sync", || {
        let bed = bed();
        let ranks = (0..4).map(|rank| {
            let load = if rank == 2 { "sleep 90" } else { "sleep 5" };
            let commands = ["kernel-time 1", "repeat 45", load, "sync", "launch", "allreduce 1M"];
            nccl_rank(rank, 4, &commands)
        });
        bed.run("", &together(ranks)).ok();
        bed
    });
    assert_eq!(named(&report, "straggler"), [2]);
}

#[test]
fn the_rank_whose_memory_spikes_first_is_named() {
    let report = replay("memory-spike", || {
        let bed = bed();
        let ranks = (0..3).map(|rank| {
            let (before, after) =
                if rank == 1 { ("sleep 2000", "sleep 2500") } else { ("sleep 4000", "sleep 500") };
            let commands =
                ["alloc model 2G", before, "alloc batch 1G", after, "free batch", "sleep 1500"];
            nccl_rank(rank, 3, &commands)
        });
        bed.run("", &together(ranks)).ok();
        bed
    });
    assert_eq!(named(&report, "rank_memory"), [1]);
}
