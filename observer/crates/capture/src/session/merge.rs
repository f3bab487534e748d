//! The loop of a session that has its own probes and sources.

use std::io;
use std::os::fd::RawFd;
use std::process::Child;

use observer_model::{EndReason, Pid};

use super::signals::Received;
use super::{Session, Signals, Tick, Waiter};

/// Decides when a session is over.
pub(super) trait Lead {
    /// Called on each turn of the loop.
    fn turn(&mut self, session: &mut Session, is_time_up: bool) -> Option<EndReason>;

    fn signal(&mut self, signal: Received) -> Option<EndReason>;

    /// One that may be ended when it stalls.
    fn command(&self) -> Option<&Child> {
        None
    }

    /// Readable when it wants a turn.
    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    /// When it wants one in any case.
    fn due_ns(&self) -> u64 {
        u64::MAX
    }
}

impl Lead for Option<&Child> {
    fn turn(&mut self, session: &mut Session, is_time_up: bool) -> Option<EndReason> {
        let is_over = match self {
            Some(child) => !session.supply.contains(Pid(child.id())),
            None => session.supply.pids().next().is_none(),
        };
        is_over.then_some(EndReason::Exited).or(is_time_up.then_some(EndReason::Duration))
    }

    fn signal(&mut self, signal: Received) -> Option<EndReason> {
        (self.is_none() && signal.asks_to_stop()).then_some(EndReason::Signal)
    }

    fn command(&self) -> Option<&Child> {
        *self
    }
}

impl Session {
    /// Observes until the processes have gone, the duration is over, or a signal says to stop. With a
    /// `command` of ours, it is that command's exit that counts, and no signal.
    pub fn run(&mut self, signals: &Signals, mut command: Option<&Child>) -> io::Result<EndReason> {
        self.follow(signals, &mut command)
    }

    pub(super) fn follow(
        &mut self,
        signals: &Signals,
        lead: &mut dyn Lead,
    ) -> io::Result<EndReason> {
        let waiter = Waiter::new()?;
        waiter.watch(Some(signals.descriptor()), true)?;
        waiter.watch(self.supply.descriptor(), false)?;
        waiter.watch(self.marks.descriptor(), false)?;
        waiter.watch(lead.descriptor(), false)?;
        let began_ns = self.clock.now_ns();
        let end_ns = self
            .settings
            .duration
            .map_or(u64::MAX, |it| began_ns.saturating_add(it.as_nanos() as u64));
        let epoch_ns = self.supply.intake().map_or(began_ns, |it| it.epoch_ns());
        let (mut interval, mut second) = Tick::pair(epoch_ns, self.settings.interval, began_ns);
        loop {
            let has_more = self.drain();
            self.take_marks();
            let now_ns = self.clock.now_ns();
            if second.fire(now_ns) {
                self.each_second();
                self.watch_progress(lead.command());
            }
            if interval.fire(now_ns) {
                self.supply.intake().into_iter().for_each(|it| it.each_interval());
                self.profile(false);
            }
            let ending = lead.turn(self, now_ns >= end_ns);
            if Signals::take_stop_request() {
                self.note_stop_request();
            }
            self.flush();
            if let Some(reason) = ending {
                return Ok(reason);
            }

            let due_ns = self.supply.intake().map_or(u64::MAX, |it| it.due_ns()).min(lead.due_ns());
            let limit_ns = if now_ns < end_ns { end_ns } else { u64::MAX };
            let wake_ns = interval.due_ns.min(second.due_ns).min(limit_ns).min(due_ns);
            let pause_ns = if has_more { 0 } else { wake_ns.saturating_sub(self.clock.now_ns()) };
            if waiter.wait(Some(pause_ns))? {
                while let Some(signal) = signals.next() {
                    if let Some(reason) = lead.signal(signal) {
                        self.note_stop_request();
                        return Ok(reason);
                    }
                }
                self.look_for_exits();
            }
        }
    }
}
