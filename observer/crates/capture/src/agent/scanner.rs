//! Looking through `/proc` for GPU processes: those from before the agent, and any that the kernel
//! did not tell of. A read can wait on a process's locks, so this has a thread of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use observer_host::target::{all_pids, start_ticks};
use observer_model::Pid;

use super::candidate::uses_gpu;
use super::rules::AgentRules;
use crate::footprint;

#[derive(Clone, Copy)]
pub(super) struct ScanPace {
    /// Between two scans.
    pub period_seconds: u64,
    /// The longest time between two checks of one process.
    pub longest_seconds: u64,
}

/// The kernel reports nearly every GPU process, so scans find only those that were moved into the
/// cgroup or had to wait for room.
pub(super) const WITH_LOAD_PROBES: ScanPace = ScanPace { period_seconds: 3, longest_seconds: 60 };
pub(super) const WITHOUT_LOAD_PROBES: ScanPace = ScanPace { period_seconds: 1, longest_seconds: 8 };

pub(super) struct ScanRequest {
    pub rules: Arc<AgentRules>,
    pub observed: BTreeSet<Pid>,
    pub pace: ScanPace,
    /// Check every process, whenever that was last done.
    pub is_full: bool,
}

pub(super) struct ProcessScanner {
    requests: Sender<ScanRequest>,
    found: Receiver<Vec<Pid>>,
    /// Requests that have not been answered.
    open: u32,
}

impl ProcessScanner {
    pub fn start() -> io::Result<Self> {
        let ((requests, asked), (answer, found)) = (mpsc::channel(), mpsc::channel());
        std::thread::Builder::new().name("scanner".into()).spawn(move || {
            footprint::reset_priority();
            let mut schedule = ScanSchedule::default();
            asked.iter().try_for_each(|request| answer.send(schedule.scan(&request)))
        })?;
        Ok(Self { requests, found, open: 0 })
    }

    pub fn is_idle(&self) -> bool {
        self.open == 0
    }

    pub fn ask(&mut self, request: ScanRequest) {
        self.open += u32::from(self.requests.send(request).is_ok());
    }

    /// What has been found, waiting up to `timeout` for each open request.
    pub fn take(&mut self, timeout: Duration) -> Vec<Pid> {
        let mut all = Vec::new();
        while self.open > 0
            && let Ok(found) = self.found.recv_timeout(timeout)
        {
            self.open -= 1;
            all.extend(found);
        }
        all
    }
}

/// For each process, the seconds until the next check and between the last two. Most load their
/// libraries early, so the pause doubles.
#[derive(Default)]
struct ScanSchedule(BTreeMap<Pid, (u64, u64)>);

impl ScanSchedule {
    fn scan(&mut self, request: &ScanRequest) -> Vec<Pid> {
        let due = self.due(all_pids().filter(|pid| !request.observed.contains(pid)), request);
        oldest_first(due.into_iter().filter(|&pid| uses_gpu(pid, &request.rules)))
    }

    fn due(&mut self, pids: impl Iterator<Item = Pid>, request: &ScanRequest) -> Vec<Pid> {
        let before = std::mem::take(&mut self.0);
        let ScanPace { period_seconds: period, longest_seconds: longest } = request.pace;
        let mut due = Vec::new();
        for pid in pids {
            let (mut wait, mut pause) = before.get(&pid).copied().unwrap_or_default();
            wait = wait.saturating_sub(period);
            if wait == 0 || request.is_full {
                pause = (2 * pause).clamp(period, longest);
                wait = pause;
                due.push(pid);
            }
            self.0.insert(pid, (wait, pause));
        }
        due
    }
}

/// Sorts by start time, so that a launcher comes before its ranks.
pub(super) fn oldest_first(pids: impl Iterator<Item = Pid>) -> Vec<Pid> {
    let mut pids: Vec<_> = pids.collect();
    pids.sort_by_cached_key(|&pid| (start_ticks(pid), pid));
    pids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_of_one_process_grow_rare_but_a_full_scan_has_them_all() {
        let (mut schedule, rules) = (ScanSchedule::default(), Arc::new(AgentRules::default()));
        let mut is_due = |is_full| {
            let request = ScanRequest {
                rules: rules.clone(),
                observed: [].into(),
                pace: WITHOUT_LOAD_PROBES,
                is_full,
            };
            !schedule.due([Pid(7)].into_iter(), &request).is_empty()
        };
        assert_eq!(Vec::from_iter((0..32).filter(|_| is_due(false))), [0, 1, 3, 7, 15, 23, 31]);
        assert!(is_due(true));
    }
}
