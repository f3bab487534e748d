use observer_model::ThreadState::{Asleep, Collecting, GpuWait, Running};
use observer_model::testing::python_frame;
use observer_model::{Body, Calls, Collectives, Pid, Process, SyncLines};

use crate::fixture::job::{PhasedJob, feeding};
use crate::fixture::training::*;
use crate::fixture::{MIB, RecordStream};
use crate::summary::{Finding, FindingKind, Severity};

/// The only finding, which is a warning of this kind, names this line and loses about this share.
#[track_caller]
fn only(stream: &RecordStream, kind: FindingKind, line: u32, lost: f64) -> Finding {
    let findings = stream.summary().findings;
    let [finding] = &findings[..] else { panic!("{findings:#?}") };
    assert_eq!((finding.kind, finding.severity), (kind, Severity::Warning));
    assert!(finding.message.contains(&format!("train.py:{line} ")), "{}", finding.message);
    assert!((finding.metrics["lost_share"].as_f64().unwrap() - lost).abs() < 0.03, "{finding:#?}");
    finding.clone()
}

/// 200 usual steps, of which each tenth has `extra` too.
fn with_each_tenth(extra: Stretch) -> RecordStream {
    job(|training| {
        for step in 1..=200 {
            training
                .spends(&Vec::from_iter((step % 10 == 0).then_some(extra)), None)
                .step(&USUAL_STEP);
        }
    })
}

#[test]
fn input_bound_says_whether_the_workers_wait_or_compute() {
    for (state, word) in [(Asleep, "waiting"), (Running, "computing")] {
        let stream = job(|training| {
            for _ in 0..50 {
                let step = [Stretch(90, 1, DATA, Asleep), running(10, 2, FORWARD)];
                training.spends(&step, Some(Stretch(0, 20, "", state))).end_step();
            }
        });
        assert!(only(&stream, FindingKind::InputBound, 20, 0.9).message.contains(word));
    }
}

#[test]
fn workers_that_start_anew_each_epoch_are_one_finding() {
    let stream = job(|training| {
        for step in 0..100 {
            if step % 10 == 5 {
                let worker =
                    Process { pid: Pid(100 + step), parent: Some(Pid(1)), ..Process::default() };
                training.spends(&[running(1, 1, DATA)], None).add(Body::Process(worker.into()));
                training.spends(&[Stretch(1000, 1, DATA, Asleep)], None);
            }
            training.step(&USUAL_STEP);
        }
    });
    assert!(
        only(&stream, FindingKind::InputBound, 1, 0.55).next_step.contains("persistent_workers")
    );
}

#[test]
fn stalls_are_grouped_by_what_differed() {
    for (extra, cause) in [
        (Stretch(1000, 9, "", Collecting), "garbage collection"),
        (running(1000, 9, SAVE), "checkpoints"),
        (running(1000, 9, "wandb/sdk/wandb_run.py:Run.log"), "logging"),
        (running(1000, 9, ""), "work outside the model"),
    ] {
        assert!(only(&with_each_tenth(extra), FindingKind::Stalls, 9, 0.5).title.ends_with(cause));
    }
}

#[test]
fn evaluations_and_a_host_that_waits_for_its_gpu_now_and_then_are_no_stalls() {
    for extra in [running(1000, 9, EVALUATE), Stretch(1000, 9, "", GpuWait)] {
        assert_eq!(with_each_tenth(extra).summary().findings, []);
    }
}

#[test]
fn stalls_that_move_from_rank_to_rank_are_one_finding_that_blames_none() {
    let mut stream = RecordStream::new(true);
    stream.process(1, "torchrun").rank(10, 1, 0).rank(11, 1, 1);
    for (rank, mut training) in (0..).zip([10, 11].map(|pid| TrainingLoop::new(&stream, pid))) {
        training.add(Body::Collectives(
            Collectives { pid: Pid(10 + rank), count: 1, ..Default::default() }.into(),
        ));
        for step in 1..=200 {
            let is_own = step % 20 == 10 * rank;
            let extra = if is_own {
                Stretch(1000, 9, "", Collecting)
            } else {
                Stretch(1000, 3, BACKWARD, Asleep)
            };
            training
                .spends(&Vec::from_iter((step % 10 == 0).then_some(extra)), None)
                .step(&USUAL_STEP);
        }
        training.write_to(&mut stream);
    }
    let finding = only(&stream, FindingKind::Stalls, 9, 0.5);
    assert!(finding.rank().is_none() && finding.message.contains("no one rank is to blame"));
}

#[test]
fn a_slowdown_has_its_time_and_the_part_that_grew() {
    let stream = job(|training| {
        for step in 0..600 {
            training
                .spends(&Vec::from_iter((step >= 300).then_some(running(90, 9, ""))), None)
                .step(&USUAL_STEP);
        }
    });
    let finding = only(&stream, FindingKind::Slowdown, 9, 0.47);
    let since_ns = finding.metrics["since_ns"].as_u64().unwrap() - stream.records[0].timestamp_ns;
    assert!(since_ns.abs_diff(30_000_000_000) < 1_000_000_000, "{since_ns}");
}

#[test]
fn a_slow_stretch_that_ended_is_no_slowdown() {
    let stream = job(|training| {
        for step in 0..600 {
            training.step(&[running(
                if (200..300).contains(&step) { 190 } else { 100 },
                2,
                FORWARD,
            )]);
        }
    });
    assert_eq!(stream.summary().findings, []);
}

#[test]
fn recompilation_is_one_finding_with_its_memory_and_its_slow_steps() {
    let mut stream = with_each_tenth(running(1000, 2, COMPILE));
    stream.now_ns = stream.records[1].timestamp_ns;
    stream.during(0..40, |stream, seconds| {
        _ = stream.resident(1, (500.0 + 20.0 * seconds) as u64 * MIB)
    });
    stream.records.sort_by_key(|record| record.timestamp_ns);
    assert!(
        only(&stream, FindingKind::Recompilation, 2, 0.5).message.contains("host memory grows")
    );
}

#[test]
fn a_first_step_that_compiles_many_graphs_is_no_recompilation() {
    let stream = job(|training| {
        for _ in 0..20 {
            training.spends(&[running(1000, 2, COMPILE), running(20, 2, FORWARD)], None);
        }
        for _ in 0..20 {
            training.step(&USUAL_STEP);
        }
    });
    assert_eq!(stream.summary().findings, []);
}

#[test]
fn frequent_syncs_are_a_finding_only_while_the_gpu_is_idle() {
    for (busy_percent, expected) in [(20, 1), (95, 0)] {
        let mut job = PhasedJob::new(true);
        let mut training = TrainingLoop::new(&job.stream, 1);
        for _ in 0..100 {
            training.step(&[running(10, 2, FORWARD), running(90, 9, "")]);
        }
        let lines = vec![(python_frame("train.py", 9, "main"), 10)];
        let mut calls = Calls { pid: Pid(1), ..Calls::default() };
        (calls.launches.count, calls.syncs.stream.count) = (200_000, 100_000);
        job.does(10.0, feeding(0, Some(busy_percent)));
        training.write_to(&mut job.stream);
        job.stream
            .add(Body::SyncLines(SyncLines { pid: Pid(1), lines }))
            .add(Body::Calls(calls.into()));
        assert_eq!(job.stream.findings(FindingKind::FrequentSyncs).len(), expected);
        if expected == 1 {
            only(&job.stream, FindingKind::FrequentSyncs, 9, 0.8);
        }
    }
}
