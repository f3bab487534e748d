use super::*;
use crate::fixture::{GIB, MIB};
use crate::summary::PhaseLimit;

fn training() -> ProcessLoad {
    feeding(0, Some(96))
}

fn life(ebpf: bool, steady_seconds: f64) -> PhasedJob {
    let mut job = PhasedJob::new(ebpf);
    job.does(6.0, ProcessLoad { grows: 100 * MIB, ..READING });
    job.does(4.0, ProcessLoad { launches: 100, ..feeding(0, Some(20)) });
    job.does(steady_seconds, training())
        .does(3.0, ProcessLoad { gpu: Some((0, Some(0))), ..COMPUTING });
    job.exit();
    job
}

const WHOLE_LIFE: [&str; 4] =
    ["load: disk (nvme)", "warm-up: cpu (one thread)", "steady: gpu", "shutdown: cpu (one thread)"];

#[test]
fn a_whole_life_has_four_phases_that_leave_no_gap() {
    for ebpf in [true, false] {
        let job = life(ebpf, 30.0);
        assert_eq!(job.limits(), WHOLE_LIFE);
        let phases = job.phases();
        assert!(phases.iter().all(|phase| phase.inferred));
        assert!(phases.windows(2).all(|pair| pair[0].end_ns == pair[1].start_ns));
        for (phase, seconds) in phases.iter().zip([6, 4, 30, 3]) {
            assert!(phase.duration_ns.abs_diff(seconds * SECOND_NS) <= SECOND_NS, "{phase:?}");
        }
    }
}

#[test]
fn a_month_keeps_its_first_and_last_seconds_apart() {
    let mut job = PhasedJob::new(true);
    job.does(6.0, ProcessLoad { grows: 100 * MIB, ..READING });
    let mut analysis = job.stream.analysis();
    let mut fold = |job: &mut PhasedJob| {
        for record in job.stream.records.drain(..) {
            analysis.push(&record);
        }
    };
    for _ in 0..30 * 24 {
        fold(job.does(2.0, training()).pause(3598.0));
    }
    fold(
        job.does(9.0, training())
            .does(3.0, ProcessLoad { gpu: Some((0, Some(0))), ..COMPUTING })
            .exit(),
    );
    assert!(analysis.state.phases.totals.history.slices.len() <= 56);
    let phases = analysis.summary("completed").phases.unwrap();
    let (first, last) = (&phases[0], &phases[phases.len() - 1]);
    assert_eq!((&*first.name, &*last.name), ("load", "shutdown"));
    assert!(first.duration_ns < 12 * SECOND_NS && last.duration_ns < 4 * SECOND_NS, "{phases:#?}");
    let launches: u64 = phases.iter().map(|phase| phase.launches.unwrap().count).sum();
    assert_near(launches, (2 * 30 * 24 + 9) * 500);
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
fn a_job_on_the_cpu_has_a_load_if_it_reads_first() {
    let mut job = PhasedJob::new(true);
    job.does(20.0, READING).does(12.0, ProcessLoad { user: 4.0, ..IDLE }).exit();
    assert_eq!(job.limits(), ["load: disk (nvme)", "steady: cpu (many threads)"]);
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
    assert_eq!(job.only().name, "steady");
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
