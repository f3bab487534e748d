//! Ending the command that we started, and its descendants.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{
    PidfdFlags, Signal, pidfd_open, pidfd_send_signal, {self},
};

use super::Session;
use crate::companion::Companion;

/// For a job to save what it can. A launcher passes the signal on well within it.
const GRACE: Duration = Duration::from_secs(5);
/// After SIGKILL. A process that waits for a broken driver or disk may never go.
const LAST_WAIT: Duration = Duration::from_secs(5);
/// Enough to take a full ring of events.
const DRAIN_TIME: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(50);

pub(super) struct Ending {
    kill_at: Instant,
}

impl Session {
    pub fn set_companion(&mut self, companion: Arc<Companion>) {
        self.watchdog.companion = Some(companion);
    }

    pub(super) fn begin_ending(&mut self) {
        // To many programs a second SIGTERM means not to finish what they do about the first.
        let companion = self.watchdog.companion.as_ref();
        let has_had_it = companion.is_some_and(|it| it.has_received(libc::SIGTERM, GRACE));
        // A stopped process takes its signal only once it goes on.
        self.signal_family(&[Signal::TERM, Signal::CONT], has_had_it.then(process::getpgrp));
        self.watchdog.ending = Some(Ending { kill_at: Instant::now() + GRACE });
    }

    pub(super) fn press_ending(&mut self) {
        if self.watchdog.ending.as_ref().is_some_and(|it| Instant::now() >= it.kill_at) {
            self.signal_family(&[Signal::KILL], None);
        }
    }

    /// Returns once they have gone, or will not.
    pub(in crate::session) fn end_family(&mut self) {
        self.begin_ending();
        self.catch_up();
        self.finish_ending();
        self.watchdog.ending = None;
    }

    /// The command may have left descendants behind.
    pub(super) fn finish_ending(&mut self) {
        let Some(Ending { kill_at }) = self.watchdog.ending else { return };
        while self.supply.pids().next().is_some() && Instant::now() < kill_at + LAST_WAIT {
            self.each_second();
            self.press_ending();
            std::thread::sleep(POLL);
            self.catch_up();
            self.flush();
        }
    }

    fn signal_family(&mut self, signals: &[Signal], spared_group: Option<process::Pid>) {
        let open = |pid: u32| {
            let pid = process::Pid::from_raw(pid as i32)?;
            let is_spared = spared_group.is_some_and(|it| process::getpgid(Some(pid)) == Ok(it));
            if is_spared { None } else { pidfd_open(pid, PidfdFlags::empty()).ok() }
        };
        let handles: Vec<_> = self.supply.pids().filter_map(|it| Some((it, open(it.0)?))).collect();
        // A pid that had passed to a stranger before its handle was opened now leaves the family.
        self.catch_up();
        for (_, handle) in handles.iter().filter(|(pid, _)| self.supply.contains(*pid)) {
            // It may have exited.
            signals.iter().for_each(|&signal| _ = pidfd_send_signal(handle, signal));
        }
    }

    pub(in crate::session) fn catch_up(&mut self) {
        self.drain_backlog();
        self.look_for_exits();
    }

    /// Takes the events that are waiting. A job can make them faster than we take them.
    pub(super) fn drain_backlog(&mut self) {
        repeat_for(DRAIN_TIME, || {
            let has_more = self.drain();
            if has_more {
                self.flush();
            }
            has_more
        });
    }
}

/// Repeats the work while it says that there is more, and the time is not over.
fn repeat_for(time: Duration, mut work: impl FnMut() -> bool) {
    let start = Instant::now();
    while work() && start.elapsed() < time {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drain_ends_with_its_events_or_else_with_its_time() {
        let mut left = 3;
        repeat_for(Duration::MAX, || {
            left -= 1;
            left > 0
        });
        assert_eq!(left, 0);
        let start = Instant::now();
        repeat_for(Duration::from_millis(10), || {
            assert!(start.elapsed() < Duration::from_secs(30), "it never ends");
            true
        });
    }
}
