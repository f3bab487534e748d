use super::*;
use crate::fixture::{GIB, MIB};
use crate::summary::PhaseLimit;

fn training() -> ProcessLoad {
    feeding(0, Some(96))
}

#[test]
fn launches_tell_start_up_and_shutdown_from_the_work() {
    let mut job = PhasedJob::new(true);
    job.does(6.0, ProcessLoad { grows: 100 * MIB, ..READING });
    job.does(30.0, training())
        .does(3.0, ProcessLoad { gpu: Some((0, Some(0))), ..COMPUTING })
        .exit();
    assert_eq!(
        job.limits(),
        ["start-up: disk (nvme)", "steady: gpu", "shutdown: cpu (one thread)"]
    );
    let phases = job.phases();
    assert!(phases.windows(2).all(|pair| pair[0].end_ns == pair[1].start_ns));
    for (phase, seconds) in phases.iter().zip([6, 30, 3]) {
        assert!(
            phase.inferred && phase.duration_ns.abs_diff(seconds * SECOND_NS) <= SECOND_NS,
            "{phase:?}"
        );
    }
}

#[test]
fn one_behaviour_is_one_phase() {
    for (doing, limit) in [
        (training(), "steady: gpu"),
        (COMPUTING, "steady: cpu (one thread)"),
        (ProcessLoad { grows: 50 * MIB, ..COMPUTING }, "steady: cpu (one thread)"),
        (READING, "steady: disk (nvme)"),
        (IDLE, "steady: idle"),
    ] {
        for seconds in [2.0, 90.0] {
            assert_eq!(
                PhasedJob::new(true).does(seconds, doing).exit().limits(),
                [limit],
                "{seconds} s"
            );
        }
    }
    assert_eq!(PhasedJob::new(true).does(0.3, COMPUTING).exit().limits(), ["steady: too short"]);
}

#[test]
fn a_late_attach_has_only_a_steady_phase_even_if_the_server_was_idle() {
    let waiting = ProcessLoad { gpu: Some((0, Some(0))), ..IDLE };
    let mut job = PhasedJob::attached();
    job.does(2.0, waiting).does(30.0, training());
    let phase = job.only();
    assert_eq!((&*phase.name, phase.limit), ("steady", PhaseLimit::Gpu));
    let driver = phase.memory.driver.unwrap();
    assert_eq!((driver.change_bytes, driver.peak_bytes), (0, GIB));
}

#[test]
fn growing_memory_is_no_evidence_of_a_phase() {
    let mut job = PhasedJob::new(true);
    job.does(20.0, ProcessLoad { grows: 100 * MIB, ..COMPUTING }).does(12.0, COMPUTING).exit();
    assert_eq!(job.limits(), ["steady: cpu (one thread)"]);
}

#[test]
fn one_early_launch_does_not_make_the_rest_a_shutdown() {
    let mut job = PhasedJob::new(true);
    job.does(1.0, ProcessLoad { launches: 1, ..COMPUTING }).does(20.0, COMPUTING).exit();
    assert_eq!(job.limits(), ["steady: cpu (one thread)"]);
}

#[test]
fn a_running_job_has_no_shutdown() {
    let mut job = PhasedJob::new(true);
    job.does(20.0, training()).does(3.0, ProcessLoad { gpu: Some((0, Some(0))), ..IDLE });
    assert_eq!(
        Vec::from_iter(job.phases().into_iter().map(|phase| phase.name)),
        ["steady", "no steps"]
    );
}

#[test]
fn totals_from_removed_segments_are_in_no_phase() {
    let mut job = PhasedJob::new(true);
    job.does(100.0, READING);
    let carried = job.stream.records.len();
    let gap = observer_model::Gap { signal: "journal".into(), ..Default::default() };
    job.stream.add(Body::Gap(gap));
    job.does(10.0, COMPUTING).stream.records.drain(20..carried - 20);
    let phase = job.only();
    assert_eq!((phase.limit, phase.disk.unwrap().read_bytes), (PhaseLimit::OneThread, 0));
    assert_near(phase.duration_ns, 10 * SECOND_NS);
}
