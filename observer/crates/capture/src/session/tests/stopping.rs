//! What ends a session.

use super::*;

#[test]
fn run_ends_with_its_command_and_an_attached_session_with_the_last_process() {
    let new_test = || {
        let test = SessionTest::new();
        test.script.record(10, process(WORKER));
        test.script.record(1234, exit(COMMAND)).record(2345, exit(WORKER));
        test
    };
    assert_eq!(new_test().run_command().end(), (1234, EndReason::Exited));
    assert_eq!(new_test().attach().end(), (2345, EndReason::Exited));
}

#[test]
fn the_duration_ends_a_session_on_time_and_leaves_the_job_running() {
    for observe in [SessionTest::run_command, SessionTest::attach] {
        let mut test = SessionTest::new();
        test.settings.duration = Some(Duration::from_millis(1234));
        assert_eq!(observe(&test).end(), (1234, EndReason::Duration));
        assert_eq!(test.script.log().signals, []);
    }
}

#[test]
fn only_a_signal_that_asks_to_stop_ends_an_attached_session() {
    let test = SessionTest::new();
    test.script.at(250, ScriptEvent::Signal(libc::SIGUSR1));
    test.script.at(750, ScriptEvent::Signal(libc::SIGINT));
    let written = test.attach();
    assert_eq!(written.end(), (750, EndReason::Signal));
    assert_eq!(written.end_record().stop_asked_ns, Some(test.script.to_ns(750)));
    assert_eq!(test.script.log().signals, []);
}

#[test]
fn under_run_a_signal_is_noted_and_the_session_waits_for_the_command() {
    let test = SessionTest::new();
    test.script.at(750, ScriptEvent::Signal(libc::SIGINT)).record(2000, exit(COMMAND));
    let written = test.run_command();
    assert_eq!(written.end(), (2000, EndReason::Exited));
    assert_eq!(written.end_record().stop_asked_ns, Some(test.script.to_ns(750)));
}

/// Like a load, it wants a turn of its own, and needs a while to wind down once its time is up.
struct SlowToStop {
    due_ns: u64,
}

impl StopCondition for SlowToStop {
    fn check(&mut self, session: &mut Session, is_time_up: bool) -> Option<EndReason> {
        (is_time_up && session.clock.now_ns() >= self.due_ns).then_some(EndReason::Duration)
    }

    fn due_ns(&self) -> Option<u64> {
        Some(self.due_ns)
    }
}

#[test]
fn a_condition_that_outlasts_the_duration_gets_its_turn_and_the_loop_does_not_spin() {
    let mut test = SessionTest::new();
    test.settings.duration = Some(Duration::from_millis(150));
    let written = test.run_until(&mut SlowToStop { due_ns: test.script.to_ns(333) });
    assert_eq!(written.end(), (333, EndReason::Duration));
    assert_eq!(test.script.log().wakes, [100, 150, 200, 300, 333]);
}
