//! The counters of one process, or the sums of several.

use std::ops::Index;

use observer_model::{Calls, CollectiveOp, Collectives, Memory, Round};

use crate::process::ProcessState;
use crate::total;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Count {
    Allocations,
    Frees,
    FailedAllocations,
    Launches,
    Graphs,
    Copies,
    ToDeviceBytes,
    ToHostBytes,
    OnDeviceBytes,
    OnHostBytes,
    UndeterminedBytes,
    CopyNs,
    Syncs,
    SyncNs,
    UserNs,
    SystemNs,
    MinorFaults,
    MajorFaults,
    ReadBytes,
    WrittenBytes,
    RunQueueNs,
    UninterruptibleNs,
    ReclaimNs,
    Collectives,
    CollectiveBytes,
    RoundWorkNs,
    RoundWaitNs,
}

const COUNTS: usize = Count::RoundWaitNs as usize + 1;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts([Option<u64>; COUNTS]);

impl Index<Count> for Counts {
    type Output = Option<u64>;

    fn index(&self, count: Count) -> &Option<u64> {
        &self.0[count as usize]
    }
}

impl Counts {
    /// `is_watched` says that every GPU call would have been seen, so that no record means none.
    pub(crate) fn of(process: &ProcessState, is_watched: bool) -> Self {
        let mut counts = Self::default();
        let mut set = |count: Count, value: Option<u64>| counts.0[count as usize] = value;
        let (no_memory, no_calls) = (Memory::default(), Calls::default());
        let ProcessState { gpu, usage, collectives, .. } = process;

        let memory = gpu.memory.as_deref().or(is_watched.then_some(&no_memory)).map(|it| it.device);
        set(Count::Allocations, memory.map(|it| it.allocations));
        set(Count::Frees, memory.map(|it| it.frees));
        set(Count::FailedAllocations, memory.map(|it| it.failed));

        if let Some(calls) = gpu.calls.as_deref().or(is_watched.then_some(&no_calls)) {
            let Calls { launches, copies, syncs, .. } = calls;
            let waits = [syncs.stream, syncs.event, syncs.device];
            let finished_ns = total(waits.map(|it| it.total_ns));
            set(Count::Launches, Some(launches.count));
            set(Count::Graphs, Some(launches.graphs));
            set(Count::Copies, Some(copies.count));
            set(Count::ToDeviceBytes, Some(copies.to_device_bytes));
            set(Count::ToHostBytes, Some(copies.to_host_bytes));
            set(Count::OnDeviceBytes, Some(copies.on_device_bytes));
            set(Count::OnHostBytes, Some(copies.on_host_bytes));
            set(Count::UndeterminedBytes, Some(copies.undetermined_bytes));
            set(Count::CopyNs, copies.total_ns);
            set(Count::Syncs, Some(total(waits.map(|it| it.count))));
            set(Count::SyncNs, Some(total([finished_ns, syncs.unfinished_ns])));
        }

        set(Count::UserNs, usage.cpu.map(|it| it.user_ns));
        set(Count::SystemNs, usage.cpu.map(|it| it.system_ns));
        set(Count::MinorFaults, usage.faults.map(|it| it.minor));
        set(Count::MajorFaults, usage.faults.map(|it| it.major));
        set(Count::ReadBytes, usage.disk.map(|it| it.read_bytes));
        set(Count::WrittenBytes, usage.disk.map(|it| it.written_bytes));
        if let Some(waits) = usage.waits {
            set(Count::RunQueueNs, waits.run_queue.map(|it| it.total_ns));
            set(Count::UninterruptibleNs, waits.uninterruptible.map(|it| it.total_ns));
            set(Count::ReclaimNs, waits.reclaim.map(|it| it.total_ns));
        }

        set(Count::Collectives, collectives.calls.map(|(count, _)| count));
        set(Count::CollectiveBytes, collectives.calls.map(|(_, bytes)| bytes));
        set(Count::RoundWorkNs, collectives.rounds_ns.map(|(work, _)| work));
        set(Count::RoundWaitNs, collectives.rounds_ns.map(|(_, wait)| wait));
        counts
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, more)| add(sum, more));
    }

    /// Moves each up to `now`, and gives by how much. An estimate that was revised down so has to
    /// pass its old figure before it counts again.
    pub fn rise_to(&mut self, now: &Self) -> Self {
        Self(std::array::from_fn(|at| {
            let before = self.0[at];
            self.0[at] = before.max(now.0[at]);
            Some(self.0[at]? - before.unwrap_or(0))
        }))
    }

    /// What each is above `other`, where it is.
    pub fn beyond(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|at| {
            Some(self.0[at]?.saturating_sub(other.0[at].unwrap_or(0))).filter(|&it| it > 0)
        }))
    }
}

/// A sum over those that are known.
pub(super) fn add(sum: &mut Option<u64>, more: Option<u64>) {
    *sum = [*sum, more].into_iter().flatten().reduce(u64::saturating_add);
}

/// One process's collectives.
#[derive(Debug, Default)]
pub(crate) struct CollectiveState {
    /// How many, and their bytes.
    calls: Option<(u64, u64)>,
    /// The time before its rounds, and in them.
    rounds_ns: Option<(u64, u64)>,
}

impl CollectiveState {
    pub fn totals(&mut self, totals: &Collectives) {
        self.calls = Some((totals.count, totals.bytes));
    }

    pub fn round(&mut self, end_ns: u64, Round { call, away_ns, .. }: &Round) {
        // The stages of a pipeline wait for each other by design.
        let is_transfer = matches!(call.op, CollectiveOp::Send | CollectiveOp::Receive);
        if let Some(away_ns) = away_ns.filter(|_| !is_transfer) {
            let (work_ns, wait_ns) = self.rounds_ns.get_or_insert_default();
            *work_ns = work_ns.saturating_add(away_ns);
            *wait_ns = wait_ns.saturating_add(end_ns.saturating_sub(call.entered_ns));
        }
    }
}
