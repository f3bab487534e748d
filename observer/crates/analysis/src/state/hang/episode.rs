//! One recorded stall, and what became of it.

use std::collections::BTreeMap;

use observer_model::{Collectives, Exit, Pid, SECOND_NS, Stall, StalledProcess, WaitKind};

use super::progress::ProgressSign;
use crate::summary::HangOutcome;

/// A job that dies lets its calls return, but within a reading or two.
const DYING_NS: u64 = 2 * SECOND_NS;
/// One that lives this long after a call has returned did not die of the wait.
const SURVIVED_NS: u64 = 30 * SECOND_NS;
/// Two uncertain signs of progress this far apart are real.
const SECOND_RISE_NS: u64 = SECOND_NS / 2;
/// A job that was still stuck this long after an uncertain sign of progress would have had a new
/// stall recorded.
const DOUBT_NS: u64 = 600 * SECOND_NS;

/// One recorded stall, and what became of it.
#[derive(Debug)]
pub(super) struct StallEpisode {
    pub at_ns: u64,
    /// With only the waits that are sure to have lasted.
    pub stall: Stall,
    /// As they were then.
    pub collectives: BTreeMap<Pid, Collectives>,
    /// By the process that waits for each.
    pub stuck_workers: BTreeMap<Pid, StalledProcess>,
    pub world_size: Option<u32>,
    /// The first progress since, and whether it was real.
    resumed: Option<(u64, bool)>,
    /// The first and the last work since.
    worked_ns: Option<(u64, u64)>,
    died_ns: Option<u64>,
}

impl StallEpisode {
    pub fn new(
        at_ns: u64,
        stall: Stall,
        collectives: BTreeMap<Pid, Collectives>,
        stuck_workers: BTreeMap<Pid, StalledProcess>,
        world_size: Option<u32>,
    ) -> Self {
        Self {
            at_ns,
            stall,
            collectives,
            stuck_workers,
            world_size,
            resumed: None,
            worked_ns: None,
            died_ns: None,
        }
    }

    pub fn note_progress(&mut self, ProgressSign { at_ns, is_work, is_certain }: ProgressSign) {
        if at_ns <= self.at_ns {
            return;
        }
        let (first_ns, is_real) = self.resumed.get_or_insert((at_ns, false));
        *is_real |= is_certain || at_ns.saturating_sub(*first_ns) >= SECOND_RISE_NS;
        if is_work {
            self.worked_ns.get_or_insert((at_ns, at_ns)).1 = at_ns;
        }
    }

    pub fn exit(&mut self, at_ns: u64, exit: &Exit, is_rank: bool) {
        let is_concerned = match self.waiters().next() {
            Some(_) => self.waiters().any(|waiter| waiter.pid == exit.pid),
            None => is_rank,
        };
        if at_ns <= self.at_ns || !is_concerned {
            return;
        }
        let is_unknown = exit.code.or(exit.signal).is_none();
        let has_survived = self
            .worked_ns
            .is_some_and(|(first_ns, _)| at_ns.saturating_sub(first_ns) > SURVIVED_NS);
        if exit.code == Some(0) || has_survived || is_unknown && self.resumed.is_some() {
            self.note_progress(ProgressSign { at_ns, is_work: false, is_certain: true });
        } else if !self.has_worked() {
            self.died_ns.get_or_insert(at_ns);
        }
    }

    pub fn waiters(&self) -> impl Iterator<Item = &StalledProcess> {
        self.stall.processes.iter().filter(|process| waits_for_work(process))
    }

    fn has_worked(&self) -> bool {
        self.worked_ns
            .is_some_and(|(first_ns, last_ns)| last_ns.saturating_sub(first_ns) > DYING_NS)
    }

    /// Ranks that died of a hang must not be taken for its cause by a later stack snapshot.
    pub fn is_final(&self) -> bool {
        self.died_ns.is_some() && !self.has_worked()
    }

    /// And when the stall ended, or else `last_ns`.
    pub fn outcome(&self, last_ns: u64) -> (HangOutcome, u64) {
        match (self.died_ns, self.resumed) {
            _ if self.stall.timeout_ns.is_some() => {
                (HangOutcome::TimedOut, self.died_ns.unwrap_or(self.at_ns))
            }
            (Some(died_ns), _) => (HangOutcome::Died, died_ns),
            (_, Some((at_ns, is_real))) if is_real || last_ns.saturating_sub(at_ns) > DOUBT_NS => {
                (HangOutcome::Resumed, at_ns)
            }
            _ => (HangOutcome::Ongoing, last_ns),
        }
    }
}

/// Whether it waits for other ranks, a GPU or a worker.
pub(super) fn waits_for_work(process: &StalledProcess) -> bool {
    process.wait.as_ref().is_some_and(|wait| wait.kind != WaitKind::Input)
}
