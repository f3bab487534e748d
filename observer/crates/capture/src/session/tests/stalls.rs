//! `--stall-timeout`, and ending the job.

use observer_model::{Api, Library};
use rustix::process::Signal;

use super::*;

/// A job that makes progress for 3 s, under a timeout of 10 s. The work of each second is done at
/// 100 ms past it, so the timeout is seen at 13,100 ms.
fn stalling_job() -> SessionTest {
    let mut test = SessionTest::new();
    test.settings.stall_timeout = Some(Duration::from_secs(10));
    // Only a process that uses a GPU or a framework can stall.
    let (api, path) = (Api::Torch, "libc10.so".into());
    let library = Library { pid: COMMAND, api, path, functions: 1, single_stepped: 0 };
    test.script.record(500, Body::Library(library.into()));
    for second in 1..=3 {
        test.script.record(second * 1000, launches(second));
    }
    test
}

fn timeouts(written: &WrittenSession) -> Vec<u64> {
    written.times_of(|body| matches!(body, Body::Stall(stall) if stall.timeout_ns.is_some()))
}

#[test]
fn the_timeout_records_the_stall_and_then_ends_the_command() {
    let test = stalling_job();
    let written = test.run_command();
    let log = test.script.log();
    assert_eq!(log.snapshots.last(), Some(&12_100));
    assert_eq!(timeouts(&written), [13_100]);
    assert_eq!(log.signals, [(13_100, COMMAND, Signal::TERM)]);
    assert_eq!(written.end(), (13_100, EndReason::Exited));
}

#[test]
fn a_command_that_ignores_sigterm_is_killed_after_the_grace() {
    for (grace, kill_ms) in [(DEFAULT_KILL_GRACE, 18_100), (Duration::from_secs(2), 15_100)] {
        let mut test = stalling_job();
        test.settings.kill_grace = grace;
        test.script.survives(COMMAND, &[Signal::TERM]);
        assert_eq!(test.run_command().end(), (kill_ms, EndReason::Exited));
        assert_eq!(
            test.script.log().signals,
            [(13_100, COMMAND, Signal::TERM), (kill_ms, COMMAND, Signal::KILL)]
        );
    }
}

#[test]
fn a_descendant_that_outlives_the_command_is_killed_before_the_session_ends() {
    let test = stalling_job();
    test.script.record(10, process(WORKER)).survives(WORKER, &[Signal::TERM]);
    let written = test.run_command();
    assert_eq!(test.script.log().signals.last(), Some(&(18_100, WORKER, Signal::KILL)));
    assert_eq!(written.times_of(|body| matches!(body, Body::Exit(_))), [13_100, 18_100]);
}

#[test]
fn a_descendant_that_even_sigkill_does_not_end_is_given_up_on() {
    let test = stalling_job();
    test.script.record(10, process(WORKER)).survives(WORKER, &[Signal::TERM, Signal::KILL]);
    assert_eq!(test.run_command().end(), (23_100, EndReason::Exited));
}

#[test]
fn a_flood_of_events_delays_the_signal_by_half_a_second_at_most() {
    let test = stalling_job();
    test.script.at(13_000, ScriptEvent::Flood);
    test.run_command();
    assert_eq!(test.script.log().signals, [(13_600, COMMAND, Signal::TERM)]);
}

#[test]
fn progress_while_the_stacks_are_read_starts_the_timeout_anew() {
    let test = stalling_job();
    test.script.record(13_000, launches(4));
    assert_eq!(timeouts(&test.run_command()), [23_100]);
}

#[test]
fn the_time_for_which_we_were_suspended_does_not_count() {
    let test = stalling_job();
    test.script.at(4050, ScriptEvent::Suspend(60_000));
    assert_eq!(timeouts(&test.run_command()), [74_100]);
}

#[test]
fn stacks_that_cannot_be_read_are_a_gap_and_the_command_is_still_ended() {
    let mut test = stalling_job();
    test.settings.stall_timeout = Some(Duration::from_secs(3));
    test.script.hang_stacks();
    let written = test.run_command();
    let gaps = written.times_of(|body| matches!(body, Body::Gap(gap) if gap.signal == "stacks"));
    assert_eq!((test.script.log().snapshots, gaps), (vec![5100], vec![25_100]));
    assert_eq!(test.script.log().signals, [(25_100, COMMAND, Signal::TERM)]);
}

#[test]
fn a_stalled_job_that_we_attached_to_has_its_stacks_read_and_is_never_signalled() {
    let test = stalling_job();
    test.script.record(60_000, exit(COMMAND));
    assert_eq!(timeouts(&test.attach()), [0; 0]);
    let log = test.script.log();
    assert_eq!((log.snapshots.first(), log.signals), (Some(&7100), vec![]));
}
