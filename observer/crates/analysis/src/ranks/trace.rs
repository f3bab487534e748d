//! The fold: what is kept of each rank.

use std::collections::{BTreeMap, HashMap};

use observer_model::{
    Body, Calls, Collective, CollectiveOp, DeviceDetail, HostSample, Numa, Pid, Record, SECOND_NS,
    Seat,
};

use super::CollectiveTotals;
use super::memory::RankMemoryCurves;
use crate::subject::ProcessView;
use crate::total;

/// More than any host has.
const RANKS: usize = 128;
const DEVICES: usize = 256;
/// Ranks and their data loaders.
const PROCESSES: usize = 4096;
/// Of each rank. Past this, only the first [`ROUNDS_A_SLOT`] of each slot of about 8.6 s stay, and
/// then only every second slot, and so on. All ranks so keep the same rounds.
const ROUNDS: usize = 4096;
const SLOT_SHIFT: u32 = 33;
const ROUNDS_A_SLOT: usize = 64;

#[derive(Debug, Default)]
pub struct RankState {
    traces: BTreeMap<u32, RankTrace>,
    processes: HashMap<Pid, RankProcess>,
    links: BTreeMap<u32, GpuLinks>,
    network: NetworkTotals,
}

#[derive(Debug)]
struct RankProcess {
    seat: Seat,
    load: RankLoad,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct RankTrace {
    pub rank: u32,
    pub world_size: u32,
    /// The process that made its collectives.
    pub pid: Option<Pid>,
    pub collectives: Option<CollectiveTotals>,
    pub last_call: Option<Collective>,
    /// In the order of their ends.
    pub rounds: Vec<TracedRound>,
    /// Only slots whose number has this many trailing zeros are kept.
    thinned: u32,
    /// Of all its processes, from its first round or graph launch until the reading after its last.
    pub load: RankLoad,
    pub load_span: Option<(u64, u64)>,
    /// The same until now, which counts only if the rank goes on.
    later_load: RankLoad,
    active_ns: u64,
    /// The first and the last reading since it launched something, and the ranks first met.
    pub waits: Option<(GpuWaits, GpuWaits)>,
    pub numa: BTreeMap<Pid, Numa>,
    // The rest is filled in for a summary.
    pub memory: RankMemoryCurves,
    pub links: BTreeMap<u32, GpuLinks>,
    pub network: NetworkTotals,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TracedRound {
    pub call: Collective,
    pub end_ns: u64,
    pub enqueued: bool,
    pub away_ns: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct RankLoad {
    pub run_queue_ns: u64,
    pub io_wait_ns: u64,
    pub reclaim_ns: u64,
    pub major_faults: u64,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub cpu_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct GpuWaits {
    pub pid: Pid,
    pub at_ns: u64,
    pub waited_ns: u64,
    /// Syncs and copies.
    pub calls: u64,
    pub graphs: u64,
}

/// A device's connections, at their best: an idle link steps down.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct GpuLinks {
    pub numa_node: Option<u32>,
    pub pcie_width: Option<u32>,
    pub max_pcie_width: Option<u32>,
    pub active_nvlinks: Option<u32>,
    pub errors: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct NetworkTotals {
    pub sent_segments: u64,
    pub retransmits: u64,
    /// On InfiniBand, with the times that a link went down.
    pub errors: u64,
}

impl RankState {
    pub fn push(&mut self, record: &Record) {
        match &record.body {
            Body::Process(process) => {
                let inherited = || Some(self.processes.get(&process.parent?)?.seat);
                process
                    .rank
                    .map(Seat::from)
                    .or_else(inherited)
                    .inspect(|&it| self.track(process.pid, it));
            }
            Body::Collectives(totals) => {
                let known = self.processes.get(&totals.pid).map_or(0, |it| it.seat.size);
                totals.seat.filter(|it| it.size > known).inspect(|&it| self.track(totals.pid, it));
            }
            Body::Exit(exit) => _ = self.processes.remove(&exit.pid),
            Body::DeviceDetail(detail) => self.link(detail),
            Body::HostSample(sample) => self.network = NetworkTotals::of(sample),
            _ => {}
        }
        if let Some(process) = record.body.pid().and_then(|pid| self.processes.get_mut(&pid))
            && let Some(trace) = self.traces.get_mut(&process.seat.rank)
            && trace.world_size == process.seat.size
        {
            trace.push(record, &mut process.load);
        }
    }

    fn track(&mut self, pid: Pid, seat: Seat) {
        let has_room = self.traces.len() < RANKS || self.traces.contains_key(&seat.rank);
        if has_room && self.processes.len() < PROCESSES {
            self.processes
                .entry(pid)
                .or_insert(RankProcess { seat, load: RankLoad::default() })
                .seat = seat;
            let trace = self.traces.entry(seat.rank).or_default();
            if seat.size > trace.world_size {
                // What there is so far was a launcher's, or its workers' before they knew their ranks.
                *trace =
                    RankTrace { rank: seat.rank, world_size: seat.size, ..RankTrace::default() };
            }
        }
    }

    fn link(&mut self, detail: &DeviceDetail) {
        if self.links.len() < DEVICES || self.links.contains_key(&detail.index) {
            let link = self.links.entry(detail.index).or_default();
            let errors = [detail.pcie_replays, detail.pcie_errors, detail.nvlink_errors];
            *link = GpuLinks {
                numa_node: detail.numa_node.or(link.numa_node),
                pcie_width: detail.pcie_width.max(link.pcie_width),
                max_pcie_width: detail.max_pcie_width.max(link.max_pcie_width),
                active_nvlinks: detail.active_nvlinks.or(link.active_nvlinks),
                errors: total(errors.into_iter().flatten()).max(link.errors),
            };
        }
    }

    /// Each rank with the process that does its work.
    pub(super) fn traces(&self, subjects: &[ProcessView]) -> Vec<RankTrace> {
        let complete = |trace: &RankTrace| {
            let own = subjects.iter().rev().filter(|it| it.process.rank == Some(trace.rank));
            let worker = own.max_by_key(|ProcessView { process, .. }| {
                let cpu_ns = process.host.cpu.map(|it| it.user_ns);
                (Some(process.pid) == trace.pid, process.gpu.active, process.leads_rank, cpu_ns)
            })?;
            let indices = worker.process.gpu.devices.iter().filter_map(|it| it.index);
            Some(RankTrace {
                pid: Some(worker.process.pid),
                memory: RankMemoryCurves::of(worker),
                links: indices.filter_map(|it| Some((it, *self.links.get(&it)?))).collect(),
                network: self.network,
                ..trace.clone()
            })
        };
        self.traces.values().filter_map(complete).collect()
    }
}

impl RankTrace {
    /// `before` is the process's load as of its last records.
    fn push(&mut self, record: &Record, before: &mut RankLoad) {
        let at_ns = record.timestamp_ns;
        let mut now = *before;
        match &record.body {
            Body::Collectives(it) => {
                let (count, bytes, blocked_ns) = (it.count, it.bytes, it.blocked_ns);
                let (exact, covered) = (it.sampling.exact, it.sampling.covered);
                self.collectives =
                    Some(CollectiveTotals { count, bytes, blocked_ns, exact, covered });
                (self.pid, self.active_ns, self.last_call) = (Some(it.pid), at_ns, it.last);
            }
            // The stages of a pipeline wait for each other by design.
            Body::Round(it) if matches!(it.call.op, CollectiveOp::Send | CollectiveOp::Receive) => {
            }
            Body::Round(it) if it.call.entered_ns <= at_ns => {
                let (call, enqueued, away_ns) = (it.call, it.enqueued, it.away_ns);
                self.add_round(TracedRound { call, end_ns: at_ns, enqueued, away_ns });
                self.load_span.get_or_insert((at_ns, at_ns));
                self.active_ns = at_ns;
            }
            Body::Calls(calls) => self.add_waits(at_ns, calls),
            Body::Numa(numa) if self.numa.len() < 4 || self.pid == Some(numa.pid) => {
                self.numa.retain(|&pid, _| self.pid.is_none_or(|it| it == pid));
                self.numa.insert(numa.pid, numa.clone());
            }
            Body::Usage(usage) => {
                let [run_queue_ns, io_wait_ns, reclaim_ns] =
                    [usage.run_queue, usage.uninterruptible, usage.reclaim]
                        .map(|it| it.map_or(0, |it| it.total_ns));
                now = RankLoad {
                    run_queue_ns,
                    io_wait_ns,
                    reclaim_ns,
                    major_faults: usage.major_faults,
                    read_bytes: usage.read_bytes,
                    written_bytes: usage.written_bytes,
                    cpu_ns: now.cpu_ns,
                };
            }
            Body::ProcessSample(sample) if sample.cpu_user_ns.is_some() => {
                now.cpu_ns =
                    total([sample.cpu_user_ns, sample.cpu_system_ns].into_iter().flatten());
            }
            _ => {}
        }
        if let Some((_, end_ns)) = &mut self.load_span {
            let rises = now.figures().into_iter().zip(before.figures());
            for (sum, (now, before)) in self.later_load.figures().into_iter().zip(rises) {
                *sum = sum.saturating_add(now.saturating_sub(*before));
            }
            if at_ns <= self.active_ns + SECOND_NS {
                (self.load, *end_ns) = (self.later_load, at_ns.max(*end_ns));
            }
        }
        *before = now;
    }

    fn add_waits(&mut self, at_ns: u64, Calls { pid, launches, copies, syncs, .. }: &Calls) {
        if launches.count == 0 && launches.graphs == 0 {
            return;
        }
        let waits = [syncs.stream, syncs.event, syncs.device];
        let waited = waits.iter().map(|it| it.total_ns).chain(copies.total_ns);
        let now = GpuWaits {
            pid: *pid,
            at_ns,
            waited_ns: total(waited.chain([syncs.unfinished_ns])),
            calls: total(waits.iter().map(|it| it.count).chain([copies.count])),
            graphs: launches.graphs,
        };
        if now.graphs > self.waits.map_or(0, |(_, last)| last.graphs) {
            self.active_ns = at_ns;
            self.load_span.get_or_insert((at_ns, at_ns));
        }
        // Ranks start at their own pace, and replay begins after a warm-up.
        let met_ns = self.load_span.map_or(0, |it| it.0);
        let goes_on = |first: &GpuWaits| {
            first.pid == *pid && first.at_ns >= met_ns && (first.graphs > 0 || now.graphs == 0)
        };
        match &mut self.waits {
            Some((first, last)) if goes_on(first) => *last = now,
            waits => *waits = Some((now, now)),
        }
    }

    fn add_round(&mut self, round: TracedRound) {
        let slot = |round: &TracedRound| round.end_ns >> SLOT_SHIFT;
        if self.rounds.len() >= ROUNDS {
            let slots = self.rounds.chunk_by(|a, b| slot(a) == slot(b));
            self.rounds = slots.flat_map(|it| it.iter().take(ROUNDS_A_SLOT)).copied().collect();
            // Times that go back and forth could keep every round in one slot.
            self.rounds.truncate(ROUNDS - 1);
            if self.rounds.len() > ROUNDS * 3 / 4 {
                self.thinned += 1;
                self.rounds.retain(|it| slot(it).trailing_zeros() >= self.thinned);
            }
        }
        if slot(&round).trailing_zeros() >= self.thinned {
            self.rounds.push(round);
        }
    }
}

impl RankLoad {
    fn figures(&mut self) -> [&mut u64; 7] {
        let Self {
            run_queue_ns,
            io_wait_ns,
            reclaim_ns,
            major_faults,
            read_bytes,
            written_bytes,
            cpu_ns,
        } = self;
        [run_queue_ns, io_wait_ns, reclaim_ns, major_faults, read_bytes, written_bytes, cpu_ns]
    }
}

impl NetworkTotals {
    fn of(sample: &HostSample) -> Self {
        let errors = sample.infiniband.iter().flat_map(|it| [it.errors, it.link_downs]);
        Self {
            sent_segments: sample.tcp_sent_segments.unwrap_or(0),
            retransmits: sample.tcp_retransmits.unwrap_or(0),
            errors: total(errors.flatten()),
        }
    }
}
