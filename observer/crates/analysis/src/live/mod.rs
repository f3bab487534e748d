//! A running job as it is now: what `--listen` serves.
//!
//! A [`Follower`] reads the fold about once a second, at a small part of what a summary costs. It
//! adds up each process's rises, so that no counter falls when a process exits, changes its rank or
//! is pruned. A session that has no follower pays for none of that.

mod cgroup;
mod counts;
mod marks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use observer_model::{Device, Loss, Pid, SECOND_NS, SessionStart};

pub use self::cgroup::{LiveCgroup, STALLS, stalls_ns};
pub(super) use self::counts::CollectiveState;
use self::counts::add;
pub use self::counts::{CounterKind, ProcessCounters};
pub(super) use self::marks::MarkState;
pub use self::marks::{MarkTotals, STEP_BUCKETS};
use super::hang::HangOutcome;
pub use super::layers::GpuHolding;
use super::layers::OrdinalMap;
use super::process::ProcessState;
use super::{Analysis, Finding};

/// More than any host has. Further ones count as having no rank.
const RANKS: usize = 128;
/// Sources repeat an unchanged reading every 5 s, and a costly one may rest as long again.
const STALE_NS: u64 = 15 * SECOND_NS;
/// A reading is also fresh for this many sampling intervals.
const STALE_INTERVALS: u64 = 3;
/// Below this, a job's own utilisation is a heartbeat and not work.
const IDLE_PERCENT: u64 = 5;
/// Where the driver gives no utilisation, a process without a launch or a copy for this long is idle.
const IDLE_NS: u64 = 5 * SECOND_NS;

#[derive(Clone, Debug, Default)]
pub struct LiveJob {
    pub at_ns: u64,
    pub start_ns: Option<u64>,
    pub progress_ns: u64,
    /// By rank.
    pub lanes: BTreeMap<Option<u32>, LiveRank>,
    /// The GPUs that it is on, by index, and how it uses each.
    pub gpus: BTreeMap<Option<u32>, GpuOccupancy>,
    pub said: MarkTotals,
    pub served: Option<super::serving::RequestTotals>,
    /// By phase. It never falls, though a marker may turn out to be older than its reading.
    pub phase_ns: BTreeMap<Arc<str>, u64>,
    pub cgroup: LiveCgroup,
    pub ooms: OomCounts,
}

/// The processes of one rank, or those that have none.
#[derive(Clone, Debug, Default)]
pub struct LiveRank {
    pub counts: ProcessCounters,
    pub is_estimated: Option<bool>,
    /// The rest is of those that run.
    pub processes: u64,
    /// Anonymous, file, shared, swapped and pinned.
    pub host_bytes: [Option<u64>; 5],
    pub holdings: BTreeMap<Option<u32>, GpuHolding>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuOccupancy {
    pub utilization_percent: Option<u64>,
    /// Whether a process on it has lately launched or copied anything.
    has_calls: Option<bool>,
}

impl GpuOccupancy {
    pub fn is_idle(self) -> Option<bool> {
        self.utilization_percent.map(|it| it < IDLE_PERCENT).or(self.has_calls.map(|it| !it))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OomCounts {
    pub device: OomCount,
    pub host: OomCount,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OomCount {
    pub count: u64,
    pub last_ns: Option<u64>,
}

/// Changes when [`Analysis::urgent_findings`] has news that cannot wait.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UrgentSigns(OomCounts, Option<(u64, HangOutcome)>);

/// The kinds that [`Analysis::urgent_findings`] gives.
pub const URGENT_KINDS: [&str; 4] = ["oom", "oom_retry", "host_oom_kill", "hang"];

impl Analysis {
    pub fn start(&self) -> Option<&SessionStart> {
        self.start.as_ref()
    }

    /// As in the summary.
    pub fn job_id(&self) -> Option<String> {
        self.start.as_ref().and_then(|it| it.job_id.clone()).or_else(|| self.processes.job_id())
    }

    pub fn loss(&self) -> &Loss {
        &self.coverage.loss
    }

    pub fn urgency(&self) -> UrgentSigns {
        UrgentSigns(self.ooms.counts(), self.hangs.latest(self.last_ns.unwrap_or(0)))
    }

    /// Those of a running session's findings that need no search through its past.
    pub fn urgent_findings(&self) -> Vec<Finding> {
        let mut findings = self.oom_findings(false);
        if self.urgency().1.is_some() {
            let mut summary = self.outline("running");
            summary.hang = self.hangs.summary(&summary);
            findings.extend(self.hangs.findings(&summary));
        }
        findings
    }
}

#[derive(Debug, Default)]
pub struct LiveTracker {
    pub live: LiveJob,
    /// The name of the first GPU that it was seen on.
    pub gpu_model: Option<String>,
    /// By pid, and by what tells the holders of one pid apart.
    seen: HashMap<(Pid, u64), CountedProcess>,
    /// The counters of the processes that the fold has pruned, as of the last look.
    retired: ProcessCounters,
    looks: u64,
}

#[derive(Debug, Default)]
struct CountedProcess {
    counts: ProcessCounters,
    calls: u64,
    called_ns: u64,
    look: u64,
}

/// What is the same for each process of one look.
struct UpdateContext<'a> {
    analysis: &'a Analysis,
    devices: &'a [Device],
    now_ns: u64,
    fresh_ns: u64,
}

impl LiveTracker {
    pub fn follow(&mut self, analysis: &Analysis, now_ns: u64) {
        let interval_ns = analysis.start().map_or(0, |it| it.interval_ms.saturating_mul(1_000_000));
        let stale_ns = STALE_NS.max(interval_ns.saturating_mul(STALE_INTERVALS));
        let devices = &analysis.devices.identities();
        let look =
            UpdateContext { analysis, devices, now_ns, fresh_ns: now_ns.saturating_sub(stale_ns) };

        self.looks += 1;
        self.live.gpus.clear();
        for lane in self.live.lanes.values_mut() {
            *lane = LiveRank { counts: lane.counts, ..LiveRank::default() };
        }
        analysis.processes.all().for_each(|process| self.process(process, &look));
        self.pruned(&analysis.processes.retired);
        if self.gpu_model.is_none() {
            let used = devices.iter().find(|it| self.live.gpus.contains_key(&Some(it.index)));
            self.gpu_model = used.and_then(|it| it.name.clone());
        }

        let live = &mut self.live;
        (live.at_ns, live.start_ns) = (now_ns, analysis.first_ns);
        (live.progress_ns, live.ooms) = (analysis.hangs.progress_ns(), analysis.ooms.counts());
        live.served.clone_from(&analysis.serving.served);
        live.said.clone_from(&analysis.marks.said);
        for (name, watch) in &live.said.phases {
            let ns = live.phase_ns.entry(name.clone()).or_default();
            *ns = watch.reading_ns(now_ns).max(*ns);
        }
        live.cgroup.follow(&analysis.host, look.fresh_ns);
    }

    fn process(&mut self, process: &ProcessState, look: &UpdateContext) {
        let UpdateContext { analysis, devices, now_ns, fresh_ns } = *look;
        let LiveJob { lanes, gpus, .. } = &mut self.live;
        let has_room = |rank: &u32| {
            lanes.len() - usize::from(lanes.contains_key(&None)) < RANKS
                || lanes.contains_key(&Some(*rank))
        };
        let rank = analysis.processes.rank_of(process).filter(has_room);
        let lane = lanes.entry(rank).or_default();

        let is_probed = process.gpu.is_probed();
        let has_gaps = analysis.coverage.gaps.hide_gpu_calls() || process.gaps.hide_gpu_calls();
        let seen = (self.seen.entry((process.pid, process.not_before_ns)))
            .or_insert_with(|| CountedProcess { called_ns: now_ns, ..CountedProcess::default() });
        seen.look = self.looks;
        lane.counts
            .add(&seen.counts.rise_to(&ProcessCounters::of(process, is_probed && !has_gaps)));
        if let Some(calls) = &process.gpu.calls {
            let samplings = [calls.launches.sampling, calls.copies.sampling, calls.syncs.sampling];
            lane.is_estimated = lane.is_estimated.max(Some(samplings.iter().any(|it| !it.exact)));
        }
        if process.end_ns.is_some() {
            return;
        }

        lane.processes += 1;
        let pinned = process.gpu.memory.as_ref().map(|it| it.pinned.live_bytes);
        let host_bytes = process.usage.resident.into_iter().chain([pinned]);
        lane.host_bytes.iter_mut().zip(host_bytes).for_each(|(sum, bytes)| add(sum, bytes));

        if std::mem::replace(&mut seen.calls, process.gpu_calls()) < seen.calls {
            seen.called_ns = now_ns;
        }
        let has_calls = is_probed.then_some(now_ns.saturating_sub(seen.called_ns) < IDLE_NS);
        let map = OrdinalMap { variables: process.variables(), devices };
        for (index, holding) in process.layers.holdings(&map, &analysis.devices, fresh_ns) {
            lane.holdings.entry(index).or_default().add(&holding);
            if holding.is_held {
                let tenancy = gpus.entry(index).or_default();
                add_percent(&mut tenancy.utilization_percent, holding.utilization_percent);
                tenancy.has_calls = tenancy.has_calls.max(has_calls);
            }
        }
    }

    /// What pruned processes did after the last look, or without ever being seen, goes to no rank.
    fn pruned(&mut self, retired: &ProcessCounters) {
        let mut counted = ProcessCounters::default();
        let gone = self.seen.extract_if(|_, seen| seen.look != self.looks);
        gone.for_each(|(_, seen)| counted.add(&seen.counts));
        let missed = self.retired.rise_to(retired).beyond(&counted);
        if missed != ProcessCounters::default() {
            self.live.lanes.entry(None).or_default().counts.add(&missed);
        }
    }
}

impl GpuHolding {
    fn add(&mut self, other: &Self) {
        self.is_held |= other.is_held;
        add(&mut self.held_bytes, other.held_bytes);
        add(&mut self.driver_bytes, other.driver_bytes);
        add(&mut self.traced_bytes, other.traced_bytes);
        add(&mut self.reserved_bytes, other.reserved_bytes);
        add(&mut self.allocated_bytes, other.allocated_bytes);
        add_percent(&mut self.utilization_percent, other.utilization_percent);
    }
}

fn add_percent(sum: &mut Option<u64>, more: Option<u64>) {
    add(sum, more);
    *sum = sum.map(|it| it.min(100));
}
