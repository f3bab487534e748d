//! Reads every thread's stack when progress stops, and ends a command that stays stalled.

mod ending;
mod pace;

use std::io::{
    Write, {self},
};
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use observer_host::threads;
use observer_model::units::duration;
use observer_model::{Body, SECOND_NS, Stall};

use self::ending::Ending;
use self::pace::Pace;
use super::stacks::{
    Look, {self},
};
use super::{Session, Supply};
use crate::companion::Companion;

/// Between the two readings. A look begins this much before a stall is due, to be done by then.
const PAUSE: Duration = Duration::from_millis(800);
/// For one look. Naming the frames in PyTorch's libraries can take seconds.
const PATIENCE: Duration = Duration::from_secs(20);
/// At the end of a session that was not asked for stacks.
const SHORT_PATIENCE: Duration = Duration::from_secs(3);
/// If we are not called for this long, we were stopped, and most likely the job with us.
const ABSENCE_NS: u64 = 5 * SECOND_NS;
/// The first processes of a job are those that print.
const MAX_WRITERS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Stall,
    Timeout,
    /// Its stacks are recorded whatever they show.
    Diagnosis,
}

#[derive(Default)]
pub(super) struct Watchdog {
    timeout_ns: Option<u64>,
    look: Option<(Look, Purpose)>,
    /// One that hangs with the target. Until it returns, only a timeout gets another.
    overdue: Option<Look>,
    looks: u32,
    pace: Pace,
    ending: Option<Ending>,
    /// That of the command, if it is ours.
    companion: Option<Arc<Companion>>,
    called_ns: u64,
    /// The timeout counts from no earlier than this.
    excused_ns: u64,
    written_bytes: u64,
}

impl Watchdog {
    pub fn new(stall_timeout: Option<Duration>) -> Self {
        let timeout_ns = stall_timeout.map(|it| it.as_nanos().try_into().unwrap_or(u64::MAX));
        Self { timeout_ns, ..Self::default() }
    }
}

impl Session {
    /// For `diagnose`: reads every stack now, and again after `pause`.
    pub fn read_stacks(&mut self, pause: Duration) -> io::Result<()> {
        self.flush();
        self.watchdog.look = Some((self.look(pause)?, Purpose::Diagnosis));
        Ok(())
    }

    /// Waits for the stacks that [`Self::read_stacks`] began.
    pub fn await_stacks(&mut self) {
        self.finish_look(PATIENCE);
    }

    /// Once a second.
    pub(super) fn watch_progress(&mut self, command: Option<&Child>) {
        if self.watchdog.ending.is_some() {
            return self.press_ending();
        }
        let now_ns = self.clock.now_ns();
        if command.is_some() && self.watchdog.timeout_ns.is_some() {
            self.find_excuses(now_ns);
        }
        if let Some((look, _)) = &mut self.watchdog.look {
            let is_late = now_ns.saturating_sub(look.began_ns) >= PATIENCE.as_nanos() as u64;
            if look.collect(Duration::ZERO) || is_late {
                self.conclude();
            }
        } else if self.due_look(now_ns, command).is_some() {
            // The counters of this second are not yet in the fold.
            self.flush();
            let Some(purpose) = self.due_look(now_ns, command) else { return };
            self.watchdog.pace.note_look(&self.analysis.hangs, now_ns);
            match self.look(PAUSE) {
                Ok(look) => self.watchdog.look = Some((look, purpose)),
                Err(error) => log::warn!("cannot read stacks: {error}"),
            }
        }
    }

    /// Before the session ends.
    pub(super) fn finish_watching(&mut self) {
        if let Some((_, purpose @ Purpose::Timeout)) = &mut self.watchdog.look {
            *purpose = Purpose::Stall;
        }
        let is_alive = self.supply.pids().next().is_some();
        self.finish_look(if is_alive { SHORT_PATIENCE } else { Duration::ZERO });
        self.finish_ending();
    }

    fn due_look(&mut self, now_ns: u64, command: Option<&Child>) -> Option<Purpose> {
        let (watchdog, hangs) = (&mut self.watchdog, &self.analysis.hangs);
        let done_ns = now_ns + SECOND_NS;
        let quiet_ns = done_ns.saturating_sub(hangs.alive_ns().max(watchdog.excused_ns));
        if command.is_some()
            && watchdog.timeout_ns.is_some_and(|it| quiet_ns >= it.max(2 * SECOND_NS))
        {
            return Some(Purpose::Timeout);
        }
        watchdog.overdue.take_if(|it| it.collect(Duration::ZERO));
        let is_due = hangs.is_stalled(done_ns) && watchdog.pace.allows(hangs, now_ns);
        let is_alone = matches!(self.supply, Supply::Own(_));
        let is_due = is_due && (is_alone || stacks::has_shared_time(hangs.has_open_call()));
        (is_due && watchdog.overdue.is_none()).then_some(Purpose::Stall)
    }

    /// Reasons to let the command live that no record shows.
    fn find_excuses(&mut self, now_ns: u64) {
        let called_ns = std::mem::replace(&mut self.watchdog.called_ns, now_ns);
        let mut is_excused = now_ns.saturating_sub(called_ns) >= ABSENCE_NS;
        if !self.analysis.hangs.has_shown_work() {
            let writers = self.supply.pids().take(MAX_WRITERS).filter_map(threads::moved_bytes);
            let written = writers.fold(0, |sum: u64, (_, written)| sum.wrapping_add(written));
            is_excused |= std::mem::replace(&mut self.watchdog.written_bytes, written) != written;
        }
        if is_excused {
            self.watchdog.excused_ns = now_ns;
        }
    }

    fn finish_look(&mut self, patience: Duration) {
        if let Some((look, _)) = &mut self.watchdog.look {
            look.hurry();
            look.collect(patience);
            // Whatever the job did meanwhile must be known, or it would pass for stalled.
            self.drain_backlog();
            self.each_second();
            self.conclude();
        }
    }

    fn conclude(&mut self) {
        let Some((mut look, purpose)) = self.watchdog.look.take() else { return };
        self.flush();
        let (watchdog, hangs) = (&mut self.watchdog, &self.analysis.hangs);
        let alive_ns = hangs.alive_ns().max(watchdog.excused_ns);
        let is_timeout = purpose == Purpose::Timeout && alive_ns < look.began_ns;
        let stall = Stall {
            since_ns: hangs.progress_ns(),
            timeout_ns: watchdog.timeout_ns.filter(|_| is_timeout),
            processes: look.processes(),
        };
        let is_news = stall.since_ns < look.began_ns && (is_timeout || hangs.is_telling(&stall));
        if is_news {
            watchdog.pace.look_again(stall.since_ns, self.clock.now_ns());
            self.emit(Body::Stall(stall.into()));
        }
        if is_news || purpose == Purpose::Diagnosis {
            self.watchdog.looks += 1;
            self.record_stacks(&mut look, self.watchdog.looks);
        }
        self.watchdog.overdue = Some(look.spent());
        if is_timeout {
            self.begin_ending();
            let quiet = duration(self.clock.now_ns().saturating_sub(alive_ns));
            let _ = writeln!(
                io::stderr(),
                "no progress for {quiet}: the stacks are recorded, and --stall-timeout ends the command"
            );
        }
    }
}
