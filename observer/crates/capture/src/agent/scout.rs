//! Looking through `/proc` for GPU processes: those from before the agent, and any that the kernel
//! did not tell of. A read can wait on a process's locks, so this has a thread of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{
    Receiver, Sender, {self},
};
use std::time::Duration;

use observer_host::target::{all_pids, start_ticks};
use observer_model::Pid;

use super::candidate::uses_gpu;
use super::rules::Rules;
use crate::session::footprint;

/// In seconds: between two rounds, and at most between two looks at one process.
pub(super) type Pace = (u64, u64);
/// The kernel tells of nearly all, so this is only for a process that was moved or had to wait.
pub(super) const BESIDE_KERNEL: Pace = (3, 60);
pub(super) const ALONE: Pace = (1, 8);

pub(super) struct Round {
    pub rules: Arc<Rules>,
    pub observed: BTreeSet<Pid>,
    pub pace: Pace,
    /// Look at every process, whenever that was last done.
    pub is_full: bool,
}

pub(super) struct Scout {
    rounds: Sender<Round>,
    found: Receiver<Vec<Pid>>,
    /// Rounds that have not been answered.
    open: u32,
}

impl Scout {
    pub fn start() -> io::Result<Self> {
        let ((rounds, asked), (answer, found)) = (mpsc::channel(), mpsc::channel());
        std::thread::Builder::new().name("scout".into()).spawn(move || {
            footprint::step_back();
            let mut looks = Looks::default();
            asked.iter().try_for_each(|round| answer.send(looks.round(&round)))
        })?;
        Ok(Self { rounds, found, open: 0 })
    }

    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    pub fn ask(&mut self, round: Round) {
        self.open += u32::from(self.rounds.send(round).is_ok());
    }

    /// What has been found, waiting up to `patience` for each open round.
    pub fn take(&mut self, patience: Duration) -> Vec<Pid> {
        let mut all = Vec::new();
        while self.open > 0
            && let Ok(found) = self.found.recv_timeout(patience)
        {
            self.open -= 1;
            all.extend(found);
        }
        all
    }
}

/// For each process, the seconds until the next look and between the last two. Most load their
/// libraries early, so the pause doubles.
#[derive(Default)]
struct Looks(BTreeMap<Pid, (u64, u64)>);

impl Looks {
    fn round(&mut self, round: &Round) -> Vec<Pid> {
        let due = self.due(all_pids().filter(|it| !round.observed.contains(it)), round);
        oldest_first(due.into_iter().filter(|&pid| uses_gpu(pid, &round.rules)))
    }

    fn due(&mut self, pids: impl Iterator<Item = Pid>, round: &Round) -> Vec<Pid> {
        let (before, (period, longest)) = (std::mem::take(&mut self.0), round.pace);
        let mut due = Vec::new();
        for pid in pids {
            let (mut wait, mut pause) = before.get(&pid).copied().unwrap_or_default();
            wait = wait.saturating_sub(period);
            if wait == 0 || round.is_full {
                pause = (2 * pause).clamp(period, longest);
                wait = pause;
                due.push(pid);
            }
            self.0.insert(pid, (wait, pause));
        }
        due
    }
}

/// So that a launcher comes before its ranks.
pub(super) fn oldest_first(pids: impl Iterator<Item = Pid>) -> Vec<Pid> {
    let mut pids: Vec<_> = pids.collect();
    pids.sort_by_cached_key(|&pid| (start_ticks(pid), pid));
    pids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_at_one_process_grow_rare_but_a_full_round_has_them_all() {
        let (mut looks, rules) = (Looks::default(), Arc::new(Rules::default()));
        let mut is_due = |is_full| {
            let round = Round { rules: rules.clone(), observed: [].into(), pace: ALONE, is_full };
            !looks.due([Pid(7)].into_iter(), &round).is_empty()
        };
        assert_eq!(Vec::from_iter((0..32).filter(|_| is_due(false))), [0, 1, 3, 7, 15, 23, 31]);
        assert!(is_due(true));
    }
}
