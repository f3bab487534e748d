use observer_model::{Allocation, Collectives, CommunicatorRank, Free, MemoryKind};
use proptest::prelude::*;

use super::*;
use crate::analysis::Analysis;
use crate::fixture::{GIB, MIB, START_NS, with_numbers_replaced};
use crate::numbers::LAST_TIME_NS;
use crate::state::phases::PhaseState;
use crate::state::table::ProcessTable;
use crate::summary::{PhaseLimit, PhaseSummary};

fn phase(id: u64, name: &str, parent: Option<u64>, seconds: (u64, Option<u64>)) -> Body {
    let at = |seconds| START_NS + seconds * SECOND_NS;
    let (name, start_ns, end_ns) = (name.into(), at(seconds.0), seconds.1.map(at));
    Body::Phase(
        observer_model::Phase { id, name, parent, start_ns, end_ns, ..Default::default() }.into(),
    )
}

#[test]
fn each_phase_gets_what_happened_between_its_snapshots() {
    let mut job = PhasedJob::new(true);
    job.mark("load").does(2.5, READING).mark("wait").does(1.25, IDLE);
    job.mark("decode").does(4.25, feeding(0, Some(99))).exit();
    assert_eq!(job.limits(), ["load: disk (nvme)", "wait: idle", "decode: gpu"]);
    let figures = |phase: &PhaseSummary| {
        (phase.disk.unwrap().read_bytes, phase.launches.unwrap().count, phase.inferred)
    };
    let figures: Vec<_> = job.phases().iter().map(figures).collect();
    assert_eq!(figures, [(500 * MIB, 0, false), (0, 0, false), (0, 2125, false)]);
}

#[test]
fn a_late_marker_divides_counters_by_time_and_nested_phases_count_in_both() {
    let mut job = PhasedJob::new(true);
    job.stream.add(phase(1, "train", None, (0, None)));
    job.does(5.0, READING).stream.add(phase(2, "eval", Some(1), (4, None)));
    job.does(3.0, READING).stream.add(phase(2, "eval", Some(1), (4, Some(7))));
    let [train, eval] = job.phases().try_into().unwrap();
    assert_eq!(
        (eval.parent.as_deref(), eval.depth, eval.duration_ns),
        (Some("train"), 1, 3 * SECOND_NS)
    );
    assert_near(eval.disk.unwrap().read_bytes, 600 * MIB);
    assert_near(train.disk.unwrap().read_bytes, 1600 * MIB);
}

#[test]
fn a_name_that_recurs_is_one_entry() {
    let mut job = PhasedJob::new(true);
    for _ in 0..20 {
        job.mark("fetch").does(0.2, READING).mark("compute").does(0.3, COMPUTING);
    }
    assert_eq!(job.limits(), ["fetch: disk (nvme)", "compute: cpu (one thread)"]);
    let compute = &job.phases()[1];
    assert_eq!((compute.count, compute.disk.unwrap().read_bytes), (20, 0));
    assert_near(compute.duration_ns, 6 * SECOND_NS);
}

#[test]
fn blocks_that_counters_cannot_tell_apart_are_timed_but_not_judged() {
    let (mut job, mut analysis) = (PhasedJob::new(true), Analysis::default());
    for _ in 0..50_000 {
        job.mark_as("forward", None, false).pause(0.05).mark_as("backward", None, false).pause(0.1);
        for record in job.stream.records.drain(..) {
            analysis.push(&record);
        }
    }
    let forward = &analysis.summary("running").phases.unwrap()[0];
    assert_eq!((forward.count, forward.limit), (50_000, PhaseLimit::TooShort));
    assert_near(forward.duration_ns, 2500 * SECOND_NS);
}

#[test]
fn names_without_end_are_summed_and_that_is_shown() {
    let mut job = PhasedJob::new(true);
    for n in 0..1000 {
        job.mark(&format!("epoch {n}")).pause(1.0);
    }
    let phases = job.phases();
    let rest = phases.last().unwrap();
    assert_eq!((phases.len(), &*rest.name, rest.count), (257, "(other names)", 744));
    assert_eq!(rest.truncated, ["phases"]);
}

#[test]
fn a_ranks_phase_counts_it_and_its_children_only() {
    let mut job = PhasedJob::with_ranks(2);
    let child =
        observer_model::Process { pid: Pid(20), parent: Some(Pid(11)), ..Default::default() };
    job.stream.add(Body::Process(child.into()));
    job.mark_as("step", Some(0), true).mark_as("step", Some(1), true).mark_as(
        "step",
        Some(5),
        true,
    );
    job.all_do(5.0, &[(1, COMPUTING), (10, feeding(0, Some(99))), (11, IDLE), (20, READING)]);
    assert_eq!(job.limits(), ["step: gpu", "step: disk (nvme)", "step: cpu (one thread)"]);
    let [first, second, unknown] = job.phases().try_into().unwrap();
    assert_eq!((first.rank, first.disk.unwrap().read_bytes), (Some(0), 0));
    assert_eq!((second.gpus.len(), second.energy_joules), (0, None));
    assert!(unknown.confidence == Low && unknown.why.contains("rank 5"), "{}", unknown.why);
}

#[test]
fn a_communicator_gives_ranks_to_processes_whose_variables_do_not() {
    let mut job = PhasedJob::new(true);
    for rank in 0..4 {
        let (pid, seat) = (Pid(10 + rank), Some(CommunicatorRank { rank, size: 4 }));
        job.stream.process(pid.0, "spawned");
        job.stream.add(Body::Collectives(Collectives { pid, seat, ..Default::default() }.into()));
    }
    job.mark("train").all_do(5.0, &[10, 11, 12, 13].map(|pid| (pid, COMPUTING)));
    assert_eq!(job.only().limit, PhaseLimit::OneThread);
}

#[test]
fn memory_is_exact_even_where_the_snapshot_comes_after_the_first_allocation() {
    let (pid, tid, kind, ordinal, address) = (Pid(1), 1, MemoryKind::Plain, Some(0), 0);
    let allocation =
        |bytes| Body::Allocation(Allocation { pid, tid, kind, ordinal, address, bytes });
    let free = |bytes| Body::Free(Free { pid, bytes: Some(bytes), ..Default::default() });
    let mut job = PhasedJob::new(true);
    job.mark("load").stream.add(allocation(GIB)).device_memory(1, GIB);
    job.pause(1.0).mark("peak").stream.add(allocation(3 * GIB)).device_memory(1, 4 * GIB);
    job.pause(0.5).stream.add(free(3 * GIB)).add(allocation(GIB));
    job.pause(0.5).mark("rest").stream.device_memory(1, 2 * GIB);
    job.pause(9.0).exit();
    let device = |phase: &PhaseSummary| {
        phase.memory.device.map(|layer| (layer.change_bytes as u64, layer.peak_bytes))
    };
    let seen: Vec<_> = job.phases().iter().filter_map(device).collect();
    assert_eq!(seen, [(GIB, GIB), (GIB, 4 * GIB), (0, 2 * GIB)]);
}

#[test]
fn a_new_segment_at_any_point_changes_nothing() {
    let job = busy_job();
    let (records, whole) = (&job.stream.records, job.phases());
    for cut in 0..records.len() {
        let mut seen = std::collections::HashSet::new();
        let latest = records[..cut]
            .iter()
            .rev()
            .filter(|record| record.body.carry_key().is_some_and(|key| seen.insert(key)));
        let mut analysis = Analysis::default();
        let carried = latest.collect::<Vec<_>>().into_iter().rev();
        for record in records[..cut].iter().chain(carried).chain(&records[cut..]) {
            analysis.push(record);
        }
        assert_eq!(analysis.summary("completed").phases.unwrap(), whole, "cut at {cut}");
    }
}

proptest! {
    #![proptest_config(observer_model::testing::seeded(150))]

    #[test]
    fn damaged_numbers_do_not_panic(
        is_marked: bool,
        damage in prop::collection::vec((any::<prop::sample::Index>(), observer_model::testing::edgy()), 1..60),
    ) {
        let mut records = busy_job().stream.records;
        records.retain(|record| is_marked || !matches!(record.body, Body::Phase(_)));
        let damage = damage.into_iter().map(|(place, number)| (place.index(usize::MAX), number));
        let damaged = with_numbers_replaced(&records, damage);
        let (mut state, mut summary) = (PhaseState::default(), Analysis::default().summary("running"));
        let mut table = ProcessTable::default();
        for record in damaged.iter().filter(|record| record.timestamp_ns <= LAST_TIME_NS) {
            table.push(record);
            state.push(record, table.attribution());
        }
        summary.phases = state.summary(&summary, &[]);
        prop_assert!(serde_json::to_string(&summary).is_ok());
    }
}
