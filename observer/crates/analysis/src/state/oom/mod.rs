//! Follows failed allocations and the kernel's OOM kills.
//!
//! `failures` tells an OOM from a retry by the `work` that follows it, and `snapshot` notes who held
//! what at that moment. `kills` does both for the kernel's OOM killer.

pub(crate) mod failures;
pub(crate) mod kills;
pub(crate) mod snapshot;
mod work;

use observer_model::{Record, SessionStart};

use self::failures::{AllocationFailure, AllocationFailures};
use self::kills::{OomKills, OomVictim};
use super::coverage::CoverageState;
use super::devices::DeviceTable;
use super::process::layers::GpuRef;
use super::table::ProcessTable;

/// A live session takes them after each batch, so this many are all the ranks of a host at once.
const ALARMS: usize = 16;

/// Who said that memory had run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OomSource {
    Torch,
    Driver,
    Kernel,
}

/// The rest of the analysis, which has already seen the record at hand.
pub(crate) struct OomContext<'a> {
    processes: &'a ProcessTable,
    devices: &'a DeviceTable,

    interval_ns: u64,
    /// Whether the kernel would tell us of each OOM kill.
    sees_kills: bool,
    /// Whether what a process does after a failure is recorded, as it is not by Stormlog.
    sees_work: bool,
}

impl<'a> OomContext<'a> {
    pub fn new(
        start: Option<&SessionStart>,

        coverage: &CoverageState,
        processes: &'a ProcessTable,
        devices: &'a DeviceTable,
    ) -> Self {
        Self {
            processes,
            devices,

            interval_ns: start.map_or(0, |start| start.interval_ms.saturating_mul(1_000_000)),
            sees_kills: start.is_some_and(|start| start.ebpf) && !coverage.lacks("oom_kills"),
            sees_work: start.is_none_or(|start| start.collector.is_none()),
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct OomState {
    pub failures: AllocationFailures,
    pub kills: OomKills,
    alarms: AlarmQueue,
}

/// An OOM as it was when it became known.
#[derive(Debug)]
pub(crate) enum OomEvent {
    Allocation(Box<AllocationFailure>),
    Kill(Box<OomVictim>),
}

#[derive(Debug, Default)]
struct AlarmQueue {
    events: Vec<OomEvent>,
    counts: OomCounts,
}

impl AlarmQueue {
    /// `place` is `None` for the host's memory.
    fn raise(&mut self, at_ns: u64, place: Option<GpuRef>, event: impl FnOnce() -> OomEvent) {
        let count = if place.is_some() { &mut self.counts.device } else { &mut self.counts.host };
        (count.count, count.last_ns) = (count.count + 1, count.last_ns.max(Some(at_ns)));
        if self.events.len() < ALARMS {
            self.events.push(event());
        }
    }
}

impl OomState {
    /// Takes an allocation or a free.
    pub fn detail(&mut self, record: &Record) {
        self.failures.detail(record);
    }

    pub fn push(&mut self, record: &Record, context: &OomContext) {
        self.failures.push(record, context, &mut self.alarms);
        self.kills.push(record, context, &mut self.alarms);
    }

    pub fn take_events(&mut self) -> Vec<OomEvent> {
        std::mem::take(&mut self.alarms.events)
    }

    /// Of the alarms so far, taken or not.
    pub fn counts(&self) -> OomCounts {
        self.alarms.counts
    }

    pub fn is_cut(&self) -> bool {
        self.failures.is_cut() || self.kills.is_cut()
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
