use observer_model::*;

use super::*;
use crate::analysis::Analysis;
use crate::fixture::{MIB, RecordStream, START_NS, training_job};
use crate::state::marks::PHASES;
use crate::state::process::counters::CounterKind;
use crate::state::process::layers::holding::GpuHolding;
use crate::state::table::ENDED;

/// Looks at a stream as it grows.
#[derive(Default)]
struct TrackedSession {
    analysis: Analysis,
    tracker: LiveTracker,
}

impl TrackedSession {
    fn look(&mut self, stream: &mut RecordStream) -> &LiveJob {
        for record in stream.records.drain(..) {
            self.analysis.push(&record);
        }
        self.tracker.follow(&self.analysis, stream.now_ns);
        &self.tracker.live
    }
}

fn live(stream: &mut RecordStream) -> LiveJob {
    TrackedSession::default().look(stream).clone()
}

fn phase(stream: &mut RecordStream, id: u64, name: &str, start_s: u64, end_s: Option<u64>) {
    let at = |seconds| START_NS + seconds * SECOND_NS;
    let (name, start_ns, end_ns) = (name.into(), at(start_s), end_s.map(at));
    stream.at(end_s.unwrap_or(start_s) as f64);
    stream.add(Body::Phase(Phase { id, name, start_ns, end_ns, ..Phase::default() }.into()));
}

#[test]
fn counters_are_those_of_the_summary() {
    let mut stream = training_job();
    let summary = stream.summary();
    let rank = summary.processes.iter().find(|process| process.rank == Some(0)).unwrap();
    let live = live(&mut stream);
    let counts = live.ranks[&Some(0)].counts;
    for (count, truth) in [
        (CounterKind::Launches, rank.gpu.launches.unwrap().count),
        (CounterKind::ToDeviceBytes, rank.gpu.copies.unwrap().to_device_bytes),
        (CounterKind::SyncNs, rank.gpu.syncs.unwrap().stream.total_ns),
        (CounterKind::Frees, rank.gpu.device_memory.unwrap().frees),
        (CounterKind::UserNs, rank.host.cpu.unwrap().user_ns),
        (CounterKind::MajorFaults, rank.host.faults.unwrap().major),
        (CounterKind::ReadBytes, rank.host.disk.unwrap().read_bytes),
    ] {
        assert_eq!(counts[count], Some(truth), "{count:?}");
    }
    assert_eq!(
        (counts[CounterKind::CopyNs], live.ranks[&None].counts[CounterKind::Launches]),
        (None, None)
    );
    assert_eq!((live.ooms.device.count, live.ooms.host.count), (1, 0));
    assert!(live.gpus.is_empty(), "its process has ended");
}

#[test]
fn a_counter_survives_a_lower_estimate_an_exit_and_a_new_holder_of_the_pid() {
    let (mut stream, mut watcher) = (RecordStream::new(true), TrackedSession::default());
    let mut launches = |stream: &mut RecordStream| {
        watcher.look(stream).ranks[&Some(0)].counts[CounterKind::Launches]
    };
    assert_eq!(launches(stream.rank(2, 1, 0).launches(2, 100)), Some(100));
    assert_eq!(launches(stream.launches(2, 80)), Some(100));
    assert_eq!(launches(stream.launches(2, 110).exit(2, 0)), Some(110));
    assert_eq!(launches(stream.rank(2, 1, 0).launches(2, 5)), Some(115));
}

#[test]
fn what_a_process_did_before_it_had_a_rank_is_counted_once() {
    let (mut stream, mut watcher) = (RecordStream::new(true), TrackedSession::default());
    watcher.look(stream.process(2, "python").faults(2, 30));
    let ranks = &watcher.look(stream.rank(2, 1, 4).faults(2, 50)).ranks;
    assert_eq!(
        [None, Some(4)].map(|rank| ranks[&rank].counts[CounterKind::MinorFaults]),
        [Some(30), Some(20)]
    );
    assert_eq!([None, Some(4)].map(|rank| ranks[&rank].processes), [0, 1]);
}

#[test]
fn a_fork_storm_is_counted_whole_in_bounded_state() {
    let (mut stream, mut watcher) = (RecordStream::new(true), TrackedSession::default());
    for pid in 10..5010 {
        stream.process(pid, "true").faults(pid, 1);
        if pid % 700 == 0 {
            watcher.look(&mut stream);
        }
        stream.faults(pid, 3).exit(pid, 0);
    }
    assert_eq!(
        watcher.look(&mut stream).ranks[&None].counts[CounterKind::MinorFaults],
        Some(15_000)
    );
    assert!(watcher.tracker.seen.len() <= 2 * ENDED);
}

#[test]
fn ranks_past_the_limit_count_as_having_none() {
    let mut stream = RecordStream::new(true);
    for rank in 0..200 {
        _ = stream.rank(10 + rank, 1, rank);
    }
    let ranks = live(&mut stream).ranks;
    assert_eq!((ranks.len(), ranks[&None].processes), (RANKS + 1, 200 - RANKS as u64));
}

#[test]
fn the_drivers_figures_go_when_it_is_silent_and_the_gpu_stays_held() {
    let (mut stream, mut watcher) = (RecordStream::on_gpu(true), TrackedSession::default());
    stream.ledger(1, 100).tensors(1, 60, 100).charged(1, 400);
    let fresh = watcher.look(&mut stream).ranks[&None].holdings[&Some(0)];
    let bytes = [fresh.held_bytes, fresh.driver_bytes, fresh.traced_bytes, fresh.allocated_bytes];
    assert_eq!(bytes, [400, 400, 100, 60].map(|mib| Some(mib * MIB)));

    let live = watcher.look(stream.wait_seconds(16));
    let stale = GpuHolding { held_bytes: None, driver_bytes: None, ..fresh };
    assert_eq!((live.ranks[&None].holdings[&Some(0)], live.gpus.len()), (stale, 1));
    assert!(watcher.look(stream.ledger(1, 0).tensors(1, 0, 0).charged(1, 0)).gpus.is_empty());
    assert_eq!(watcher.tracker.gpu_model.as_deref(), Some("NVIDIA H100"));
}

#[test]
fn without_utilisation_idleness_goes_by_calls_and_without_probes_it_is_unknown() {
    let (mut stream, mut watcher) = (RecordStream::on_gpu(true), TrackedSession::default());
    let mut is_idle = |stream: &mut RecordStream| watcher.look(stream).gpus[&Some(0)].is_idle();
    assert_eq!(is_idle(stream.charged(1, 400)), None);
    let (api, path) = (Api::CudaDriver, "libcuda.so.1".into());
    let library = Library { pid: Pid(1), api, path, functions: 1, single_stepped: 0 };
    assert_eq!(is_idle(stream.add(Body::Library(library.into())).wait_seconds(6)), Some(true));
    assert_eq!(is_idle(stream.launches(1, 1)), Some(false));
}

#[test]
fn a_sample_of_step_times_stands_for_all_the_steps_and_a_repeat_adds_nothing() {
    let mut stream = RecordStream::new(true);
    let progress =
        Progress { steps: 100, step_ns: vec![4_000_000, 20_000_000], ..Progress::default() };
    stream.add(Body::Progress(progress.clone().into())).add(Body::Progress(progress.into()));
    let reported = live(&mut stream).reported;
    assert_eq!(reported.reports[&None].step_ns, Some(1.2e9));
    assert_eq!(reported.step_counts[..4], [50.0, 0.0, 50.0, 0.0]);
}

#[test]
fn overlapping_phases_count_once_and_make_one_checkpoint() {
    let mut stream = RecordStream::new(true);
    for (id, start_s, end_s) in
        [(1, 10, None), (2, 11, None), (1, 10, Some(12)), (2, 11, Some(13)), (2, 11, Some(13))]
    {
        phase(&mut stream, id, "Save_Checkpoint", start_s, end_s);
    }
    phase(&mut stream, 3, "Save_Checkpoint", 70, Some(73));
    phase(&mut stream, 4, "train", 73, None);
    let live = live(stream.at(80.0));
    assert_eq!(
        live.reported.checkpoints_ns,
        [73, 13].map(|seconds| Some(START_NS + seconds * SECOND_NS))
    );
    assert_eq!(
        [live.phase_ns["Save_Checkpoint"], live.phase_ns["train"]],
        [6, 7].map(|seconds| seconds * SECOND_NS)
    );
    assert!(
        live.reported.phases["train"].is_open()
            && !live.reported.phases["Save_Checkpoint"].is_open()
    );
}

#[test]
fn parts_that_follow_each_other_are_one_checkpoint_unless_a_step_parts_them() {
    let (mut stream, mut watcher) = (RecordStream::new(true), TrackedSession::default());
    let at = |seconds| Some(START_NS + seconds * SECOND_NS);
    phase(&mut stream, 1, "checkpoint_model", 1, Some(2));
    phase(&mut stream, 2, "checkpoint_optimizer", 3, Some(4));
    assert_eq!(watcher.look(&mut stream).reported.checkpoints_ns, [at(4), None]);
    stream.add(Body::Progress(Progress { steps: 1, ..Progress::default() }.into()));
    phase(&mut stream, 3, "checkpoint_model", 5, Some(6));
    assert_eq!(watcher.look(&mut stream).reported.checkpoints_ns, [at(6), at(4)]);
}

#[test]
fn numbered_phases_stop_making_names_and_hide_no_checkpoint() {
    let mut stream = RecordStream::new(true);
    for epoch in 1..=100 {
        phase(&mut stream, epoch, &format!("epoch {epoch}"), epoch, Some(epoch + 1));
    }
    phase(&mut stream, 101, "ckpt", 200, Some(201));
    let live = live(&mut stream);
    assert_eq!(live.phase_ns.len(), PHASES + 1);
    assert_eq!(live.phase_ns.values().sum::<u64>(), 101 * SECOND_NS);
    assert_eq!(live.reported.checkpoints_ns[0], Some(START_NS + 201 * SECOND_NS));
}

#[test]
fn the_cgroup_that_is_nearest_to_its_limit_is_given() {
    let mut stream = RecordStream::new(true);
    for (path, memory_bytes, limit) in
        [("/a", 900, None), ("/b", 50, Some(500)), ("/c", 90, Some(100))]
    {
        let (path, memory_bytes) = (path.into(), Some(memory_bytes));
        let sample =
            CgroupSample { path, memory_bytes, memory_limit_bytes: limit, ..Default::default() };
        stream.add(Body::CgroupSample(sample.into()));
    }
    let cgroup = live(&mut stream).cgroup;
    assert_eq!((cgroup.memory_bytes, cgroup.limit_bytes), (Some(90), Some(100)));
}
