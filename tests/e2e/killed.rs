//! The observer gets SIGKILL.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::*;
use crate::libraries::has_patched_code;

/// What a killed observer may lose.
const RECENT: Duration = Duration::from_secs(2);

/// One thread keeps the budget attaching and detaching, and is mostly inside a probed call. The
/// other allocates when told to.
fn busy_job() -> Vec<String> {
    let hot = ["thread", "repeat", "launch 2000", "sync", "end", "end"];
    let stepped = ["repeat 2000", "ready", "alloc a 4K", "end", "tally", "exit 7"];
    script(&[&["device 0"], &hot[..], &stepped].concat())
}

fn bed() -> TestBed {
    TestBed::new().with("SIMGPU_SYNC_US", "2000")
}

/// Gives how many objects it had in the kernel.
fn kill(observer: Running, target: Running) -> usize {
    observer.stop();
    let objects = observer.kernel_objects();
    drop(observer);
    eventually("nothing of it is in the kernel", || {
        !objects.iter().any(|object| object.is_in_kernel())
    });
    eventually("the breakpoints are gone", || !has_patched_code(&target));
    let output = target.finish();
    assert_eq!(
        (output.code, number(&output.json()["device_memory"]["allocations"])),
        (Some(7), 2000)
    );
    objects.len()
}

#[test]
fn killed_at_work_it_leaves_the_job_whole_the_kernel_clean_and_all_but_two_seconds() {
    let mut random = fastrand::Rng::with_seed(9);
    for _ in 0..2 {
        let bed = bed();
        let mut target = bed.start(&busy_job());
        let observer = bed.attach(&target, "");
        assert!(has_patched_code(&target));
        assert!(observer.kernel_objects().iter().any(KernelObject::is_in_kernel));
        let mut made = Vec::new();
        let moment = RECENT + Duration::from_millis(random.u64(100..1000));
        while made.first().is_none_or(|first: &Instant| first.elapsed() < moment) {
            target.step();
            made.push(Instant::now());
            std::thread::sleep(Duration::from_millis(10));
        }
        let old = made.iter().filter(|time| time.elapsed() > RECENT).count();
        kill(observer, target);

        assert!(old > 0 && bed.records("allocation").len() >= old, "killed after {moment:?}");
        let payload = bed.payload();
        assert_eq!(payload["status"], "interrupted");
        assert!(number(&payload["processes"][0]["device_memory"]["allocations"]) >= old as u64);
    }
}

#[test]
fn killed_while_it_starts_it_leaves_the_job_whole_and_the_kernel_clean() {
    let mut random = fastrand::Rng::with_seed(9);
    // Moments are counted in objects loaded, so that they fall alike on a slow machine.
    let all = {
        let bed = bed();
        let target = bed.start(&busy_job());
        kill(bed.attach(&target, "--budget off"), target)
    };
    for _ in 0..6 {
        let (bed, moment) = (bed(), random.usize(..all * 3 / 4));
        let target = bed.start(&busy_job());
        let options = format!("--pid {} --budget off", target.pid());
        let observer = Running::spawn(&mut bed.observer(&options));
        eventually("the moment comes", || observer.kernel_objects().len() >= moment);
        kill(observer, target);

        let output = RunOutput::of(&mut bed.observer("analyze --json"));
        match output.code {
            Some(0) => assert_eq!(output.json()["payload"]["status"], "interrupted"),
            code => assert_eq!((code, output.stderr.lines().count()), (Some(5), 1), "{output:?}"),
        }
    }
}

#[test]
fn a_command_outlives_the_observer_that_started_it() {
    let bed = bed();
    let observer = Running::until("ready", &mut bed.runner("", &busy_job()));
    observer.signal(Signal::KILL);
    observer.wait_for_state('Z');
    // The command has the observer's pipes.
    assert_eq!(observer.finish().json()["device_memory"]["allocations"], 2000);
    assert_eq!(bed.payload()["status"], "interrupted");
}
