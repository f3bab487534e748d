//! The lane for each process's use of one GPU.
//!
//! Only what the driver says of a process is given to it, never a figure of the device.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nvml_wrapper::Device;
use nvml_wrapper::error::NvmlError;
use observer_model::Pid;

use super::calls::Calls;
use super::gpu::{Gpu, PerUnit};
use super::raw::{
    List, {self},
};
use crate::source::health::Condition;
use crate::source::lane::{Next, Outcome, Poll, Source};
use crate::source::occupants;
use crate::source::occupants::{Occupants, Share, Shares};
use crate::source::pace::{Costly, Timer};

/// A list can hold a driver-wide lock for milliseconds, and those of graphics and MPS are empty on
/// most GPUs. While one is, it is asked only this often.
const EMPTY_LIST_PERIOD: Duration = Duration::from_secs(10);

pub(super) struct Processes {
    gpu: Arc<Gpu>,
    calls: Calls,
    has_begun: bool,
    tracked: PerUnit<(Costly, Tracked)>,
}

#[derive(Default)]
struct Tracked {
    occupants: Occupants,
    lists: BTreeMap<List, ListState>,
    last_sample_us: u64,
}

#[derive(Default)]
struct ListState {
    asked: Timer,
    /// In its last answer.
    had_entries: bool,
}

/// Whom a pid from the driver means. The same process can go by another pid in the next answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Who {
    Watched(Pid),
    Stranger(u32),
}

impl Processes {
    pub fn new(gpu: Arc<Gpu>, calls: Calls) -> Self {
        Self { gpu, calls, has_begun: false, tracked: PerUnit::default() }
    }
}

impl Source for Processes {
    const NAME: &'static str = super::NAME;
    const FOLLOWS_PROCESSES: bool = true;

    fn subject(&self) -> String {
        format!("the process list of GPU {}", self.gpu.whole.index)
    }

    fn poll(&mut self, poll: &Poll) -> Outcome {
        // Before the session has named its processes, they would pass for strangers.
        self.has_begun |= !poll.hub.watched.snapshot().is_empty();
        if !self.has_begun {
            return Outcome::new(None, Next::WhenNeeded);
        }
        // A process on an instance is not listed again on its GPU.
        let mut units = self.gpu.instances();
        if units.is_empty() {
            units.push(self.gpu.whole.clone());
        }
        for (index, (_, mut gone)) in self.tracked.others(&units) {
            gone.occupants.report(poll, index, Shares::new(), true);
        }
        for unit in units.iter().filter(|_| !poll.is_early) {
            let (reads, tracked) = self.tracked.of(unit);
            reads.run(poll, || {
                let (shares, is_whole) = tracked.read(poll, &mut self.calls, &unit.device);
                tracked.occupants.report(poll, unit.index, shares, is_whole);
            });
        }
        let condition = self.calls.trouble(poll).unwrap_or(Condition::HEALTHY);
        Outcome::new(condition, Next::Tick(poll.hub.slow_interval()))
    }
}

impl Tracked {
    /// Also returns whether nobody can be missing.
    fn read(&mut self, poll: &Poll, calls: &mut Calls, device: &Device) -> (Shares, bool) {
        let (mut used_bytes, mut is_whole) = (BTreeMap::new(), true);
        for (list, what) in [
            (List::Compute, "process list"),
            (List::Graphics, "graphics process list"),
            (List::Mps, "MPS process list"),
        ] {
            let state = self.lists.entry(list).or_default();
            let is_wanted = list == List::Compute || state.had_entries;
            if !state.asked.fire(poll.now, EMPTY_LIST_PERIOD) && !is_wanted {
                continue;
            }
            let entries = match raw::processes(device, list) {
                denied @ Err(NvmlError::NoPermission) if list == List::Compute => {
                    calls.demand(what, denied)
                }
                result => calls.ask(what, result),
            };
            match &entries {
                Some(entries) => state.had_entries = !entries.is_empty(),
                None => is_whole &= !state.had_entries,
            }
            // A process that both computes and draws is in two lists, with the same memory.
            for (who, bytes) in identify(poll, entries.unwrap_or_default()) {
                let known: &mut Option<u64> = used_bytes.entry(who).or_default();
                *known = bytes.max(*known);
            }
        }
        let percents =
            if used_bytes.is_empty() { None } else { self.percents(poll, calls, device) };
        (shares(&used_bytes, percents), is_whole)
    }

    /// The newest sample of each process that ran since the last call.
    fn percents(
        &mut self,
        poll: &Poll,
        calls: &mut Calls,
        device: &Device,
    ) -> Option<BTreeMap<Who, u32>> {
        let samples = match device.process_utilization_stats(self.last_sample_us) {
            Err(NvmlError::NotFound) => Ok(Vec::new()),
            result => result,
        };
        let mut samples = calls.ask("utilisation by process", samples)?;
        samples.retain(|sample| sample.pid != 0);
        samples.sort_by_key(|sample| sample.timestamp);
        self.last_sample_us = samples.last().map_or(self.last_sample_us, |last| last.timestamp);
        let percents = samples.iter().map(|sample| (sample.pid, sample.sm_util)).collect();
        Some(identify(poll, percents).collect())
    }
}

/// Identifies the pids of one answer.
fn identify<T>(poll: &Poll, entries: Vec<(u32, T)>) -> impl Iterator<Item = (Who, T)> {
    let (watched, listed) = (poll.hub.watched.snapshot(), entries.iter().map(|entry| entry.0));
    let known = occupants::identify(Path::new("/proc"), &watched, listed, "/dev/nvidia");
    entries.into_iter().map(move |(number, value)| {
        (known.get(&number).map_or(Who::Stranger(number), |&pid| Who::Watched(pid)), value)
    })
}

/// The driver has no sample of a process that was idle. So one without is at 0, unless there is a
/// sample of somebody unlisted, who could be the same process under another pid.
fn shares(used_bytes: &BTreeMap<Who, Option<u64>>, percents: Option<BTreeMap<Who, u32>>) -> Shares {
    let mut shares = Shares::new();
    for (who, &bytes) in used_bytes {
        let percent = percents.as_ref().and_then(|percents| {
            let idle = || percents.keys().all(|who| used_bytes.contains_key(who)).then_some(0);
            percents.get(who).copied().or_else(idle).filter(|&percent| percent <= 100)
        });
        let pid = if let Who::Watched(pid) = *who { Some(pid) } else { None };
        shares
            .entry(pid)
            .or_default()
            .add(Share { used_bytes: bytes, utilization_percent: percent });
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUSY: Who = Who::Watched(Pid(1));
    const IDLE: Who = Who::Watched(Pid(2));

    /// For the strangers, the busy process and the idle one.
    fn percents(samples: Option<&[(Who, u32)]>) -> Vec<Option<u32>> {
        let listed = [BUSY, IDLE, Who::Stranger(8), Who::Stranger(9)].map(|who| (who, Some(5)));
        let shares = shares(&listed.into(), samples.map(|all| all.iter().copied().collect()));
        assert_eq!(shares[&None].used_bytes, Some(10));
        shares.values().map(|share| share.utilization_percent).collect()
    }

    #[test]
    fn a_process_without_a_sample_is_idle() {
        let samples = [(BUSY, 70), (Who::Stranger(8), 20)];
        assert_eq!(percents(Some(&samples)), [Some(20), Some(70), Some(0)]);
    }

    #[test]
    fn utilisation_is_unknown_without_an_answer_or_when_a_sample_has_no_owner() {
        assert_eq!(percents(None), [None; 3]);
        assert_eq!(percents(Some(&[(BUSY, 70), (Who::Stranger(7), 20)])), [None, Some(70), None]);
    }
}
