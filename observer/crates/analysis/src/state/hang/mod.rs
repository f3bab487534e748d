//! Whether the job is making progress, and where it is stuck if it is not.
//!
//! The fold says when progress has stopped. A live session then reads the stacks, and writes what it
//! saw as a [`Stall`], from which the fold gives the answer.

mod episode;
pub(crate) mod members;
mod progress;

use std::collections::BTreeSet;

use observer_model::text::clipped;
use observer_model::{
    Activity, Api, Body, Collectives, CommunicatorRank, Pid, ProcessSample, Rank, Record,
    SECOND_NS, Stall, StalledProcess, Wait, WaitKind,
};

use self::episode::{StallEpisode, waits_for_work};
use self::progress::{ProgressSign, ProgressTracker, STALL_NS};
use super::table::per_process::{Attribution, PerProcess};
use crate::numbers::total;
use crate::summary::{Hang, HangOutcome, Summary};

/// As many processes as a capture reads the stacks of.
const PROCESSES: usize = 256;
/// Above the ranks of any host.
const RANKS: usize = 1024;
/// A rank that slept, and then uses a fifth of a core, has gone on.
const WOKEN_PARTS: u64 = 5;

/// What is known of a running process.
#[derive(Debug, Default)]
struct KnownProcess {
    /// Set for a rank.
    world_size: Option<u32>,
    parent: Option<Pid>,
    uses_framework: bool,
    has_gpu_probes: bool,
    is_in_sync: bool,
    collectives: Option<Box<Collectives>>,
    /// The time of its last sample, and its CPU time then.
    cpu: (u64, u64),
}

impl KnownProcess {
    fn matters(&self) -> bool {
        self.world_size.is_some() || self.uses_framework || self.collectives.is_some()
    }
}

/// Whether the job is making progress, and the latest stall that was recorded.
#[derive(Debug, Default)]
pub struct HangState {
    progress: ProgressTracker,
    processes: PerProcess<KnownProcess>,
    ranks: BTreeSet<u32>,
    episode: Option<StallEpisode>,
}

impl HangState {
    pub(crate) fn push(&mut self, record: &Record, attribution: &Attribution) {
        let at_ns = record.timestamp_ns;
        if let (Some(sign), Some(episode)) =
            (self.progress.push(record, attribution), &mut self.episode)
        {
            episode.note_progress(sign);
        }
        match &record.body {
            Body::Stall(stall) => self.stall(at_ns, stall),
            Body::Exit(exit) => {
                let is_rank = attribution
                    .running()
                    .and_then(|pid| self.processes.get(pid)?.world_size)
                    .is_some();
                if let Some(episode) = &mut self.episode {
                    episode.exit(at_ns, exit, is_rank);
                }
            }
            Body::ProcessSample(sample) if self.episode.is_some() => self.sample(at_ns, sample),
            body => _ = self.learn(body, attribution),
        }
        self.processes.remove_departed(attribution);
    }

    fn learn(&mut self, body: &Body, attribution: &Attribution) -> Option<()> {
        match body {
            Body::Process(process) => {
                self.processes.entry(attribution)?.parent = process.parent;
                let Rank { rank, world_size, .. } = process.rank?;
                self.note_rank(attribution, CommunicatorRank { rank, size: world_size });
            }
            Body::Library(library) => {
                let known = self.processes.entry(attribution)?;
                known.uses_framework = true;
                known.has_gpu_probes |= library.api != Api::Torch;
            }
            Body::DeviceProcess(_) => self.processes.entry(attribution)?.uses_framework = true,
            Body::Calls(calls) => {
                self.processes.entry(attribution)?.is_in_sync = calls.syncs.unfinished_ns > 0;
            }
            Body::Collectives(collectives) => {
                let known = self.processes.entry(attribution)?;
                known.collectives = Some(collectives.clone());
                let communicator_rank = collectives.seat.filter(|_| known.world_size.is_none())?;
                self.note_rank(attribution, communicator_rank);
            }
            _ => {}
        }
        Some(())
    }

    fn note_rank(
        &mut self,
        attribution: &Attribution,
        CommunicatorRank { rank, size }: CommunicatorRank,
    ) {
        if self.ranks.len() < RANKS {
            self.ranks.insert(rank);
        }
        if let Some(known) = self.processes.entry(attribution) {
            known.world_size = Some(size);
        }
    }

    /// Of the ranks that run: an earlier job of the same script may have had more.
    fn world_size(&self) -> Option<u32> {
        self.processes.values().filter_map(|process| process.world_size).max()
    }

    /// Where no probe could show that a waiting rank has gone on, its CPU time can.
    fn sample(&mut self, at_ns: u64, sample: &ProcessSample) {
        let (Some(episode), Some(known)) = (&mut self.episode, self.processes.get_mut(sample.pid))
        else {
            return;
        };
        let (then_ns, before_ns) = known.cpu;
        let elapsed_ns = at_ns.saturating_sub(then_ns);
        if known.has_gpu_probes || known.collectives.is_some() || elapsed_ns < SECOND_NS / 2 {
            return;
        }
        let cpu_ns = total([sample.cpu_user_ns, sample.cpu_system_ns].into_iter().flatten());
        known.cpu = (at_ns, cpu_ns);
        let is_busy = cpu_ns.saturating_sub(before_ns) > elapsed_ns / WOKEN_PARTS;
        if is_busy
            && then_ns > episode.at_ns
            && episode.waiters().any(|waiter| waiter.pid == sample.pid)
        {
            episode.note_progress(ProgressSign { at_ns, is_work: true, is_certain: false });
        }
    }

    fn stall(&mut self, at_ns: u64, stall: &Stall) {
        match &mut self.episode {
            Some(episode) if at_ns <= episode.at_ns => {}
            Some(episode) if episode.is_final() => {
                episode.stall.timeout_ns = episode.stall.timeout_ns.or(stall.timeout_ns);
            }
            _ => {
                let processes = stall.processes.iter().take(PROCESSES);
                let processes: Vec<_> =
                    processes.map(|process| self.confirmed(process, stall)).collect();
                let workers = processes.iter().filter_map(|process| {
                    Some((process.pid, self.confirmed(self.stuck_worker(process, stall)?, stall)))
                });
                let workers = workers.collect();
                let watched =
                    processes.iter().filter(|process| !self.progress.is_blind_to(process.pid));
                let collectives = watched.filter_map(|process| {
                    Some((process.pid, *self.processes.get(process.pid)?.collectives.clone()?))
                });
                let collectives = collectives.collect();
                self.episode = Some(StallEpisode::new(
                    at_ns,
                    Stall { processes, ..*stall },
                    collectives,
                    workers,
                    self.world_size(),
                ));
            }
        }
    }

    /// Two stack snapshots can find a healthy rank in the same call. It was one call only if the
    /// thread never woke, as in gloo, or if the GPU's probes would have counted another.
    fn confirmed(&self, process: &StalledProcess, stall: &Stall) -> StalledProcess {
        let is_on_gpu = process.has_nccl
            || process.wait.as_ref().is_some_and(|wait| wait.kind == WaitKind::Gpu);
        let is_probed = is_on_gpu
            && !self.progress.is_blind_to(process.pid)
            && self.processes.get(process.pid).is_some_and(|known| known.has_gpu_probes);
        let place = process.place.as_deref().map(clipped);
        let wait =
            process.wait.as_ref().map(|wait| Wait { function: clipped(&wait.function), ..*wait });
        let (wait, activity) = match process.activity {
            Activity::Stopped => (None, Activity::Stopped),
            activity if self.stuck_worker(process, stall).is_some() => (wait, activity),
            // Its workers are only slow.
            _ if waits_for_worker(process) => (None, Activity::Working),
            activity @ (Activity::Sleeping | Activity::DiskSleep) => (wait, activity),
            activity if is_probed || !waits_for_work(process) => (wait, activity),
            _ => (None, Activity::Working),
        };
        StalledProcess { place, wait, activity, ..*process }
    }

    /// One of the workers that a process waits for, which did not wake in the middle of its task.
    fn stuck_worker<'a>(
        &self,
        waiter: &StalledProcess,
        stall: &'a Stall,
    ) -> Option<&'a StalledProcess> {
        let parent_of = |pid| self.processes.get(pid)?.parent;
        stall.processes.iter().take(PROCESSES).filter(|_| waits_for_worker(waiter)).find(|worker| {
            // A fork server stands between a process and its workers.
            let parents = [parent_of(worker.pid), parent_of(worker.pid).and_then(parent_of)];
            let is_asleep = matches!(worker.activity, Activity::Sleeping | Activity::DiskSleep);
            parents.contains(&Some(waiter.pid))
                && (is_asleep && worker.has_task || worker.activity == Activity::Stopped)
        })
    }

    pub(crate) fn summary(&self, summary: &Summary) -> Option<Hang> {
        let episode = self.episode.as_ref()?;
        let Stall { since_ns, timeout_ns, .. } = episode.stall;
        let (outcome, end_ns) = episode.outcome(summary.session.end_ns?);
        Some(Hang {
            outcome,
            since_ns,
            duration_ns: end_ns.saturating_sub(since_ns),
            seen_ns: episode.at_ns,
            timeout_ns,
            world_size: episode.world_size,
            ranks: members::of(episode, summary),
        })
    }
}

fn waits_for_worker(process: &StalledProcess) -> bool {
    process.wait.as_ref().is_some_and(|wait| wait.kind == WaitKind::Worker)
}

/// What a live session asks.
impl HangState {
    /// The last progress, or else the start.
    pub fn progress_ns(&self) -> u64 {
        self.progress.progress_ns
    }

    /// When the latest stall was recorded, and what has become of it by `last_ns`.
    pub(crate) fn latest(&self, last_ns: u64) -> Option<(u64, HangOutcome)> {
        self.episode.as_ref().map(|episode| (episode.at_ns, episode.outcome(last_ns).0))
    }

    /// From when `--stall-timeout` counts.
    pub fn alive_ns(&self) -> u64 {
        self.progress.alive_ns()
    }

    /// Whether it has made a step, a collective or a GPU call, so that their absence says something.
    pub fn has_shown_work(&self) -> bool {
        self.progress.has_shown_work
    }

    /// Never for a job that has neither ranks nor a GPU or PyTorch.
    pub fn is_stalled(&self, now_ns: u64) -> bool {
        let quiet_ns = now_ns.saturating_sub(self.progress.progress_ns);
        quiet_ns >= STALL_NS
            && self.processes.values().any(KnownProcess::matters)
            && quiet_ns >= self.progress.threshold_ns()
    }

    /// Whether this process is a rank, or uses a GPU or PyTorch.
    pub fn matters(&self, pid: Pid) -> bool {
        self.processes.get(pid).is_some_and(KnownProcess::matters)
    }

    /// Whether the probes know of a sync or a collective that has not returned.
    pub fn has_open_call(&self) -> bool {
        let is_open = |process: &KnownProcess| {
            process.collectives.as_ref().and_then(|collectives| collectives.is_open) == Some(true)
        };
        self.processes.values().any(|process| process.is_in_sync || is_open(process))
    }

    /// Whether a stall is worth recording. An idle job's is not. Ranks on other hosts may wait
    /// for ours, and a second stack snapshot at a stall may clear it.
    pub fn is_telling(&self, stall: &Stall) -> bool {
        let is_in_gloo = |process: &StalledProcess| {
            let collectives =
                self.processes.get(process.pid).and_then(|known| known.collectives.as_ref());
            !self.progress.is_blind_to(process.pid)
                && collectives.is_some_and(|collectives| members::blocks(collectives))
        };
        stall
            .processes
            .iter()
            .any(|process| waits_for_work(&self.confirmed(process, stall)) || is_in_gloo(process))
            || self.world_size().is_some_and(|size| size as usize > self.ranks.len())
            || self.episode.as_ref().is_some_and(|episode| episode.stall.since_ns == stall.since_ns)
    }
}
