//! Running out of memory: on a GPU, by PyTorch's word or the driver's, and on the host.
//!
//! `failures` tells an OOM from a retry by the `work` that follows, `scene` notes who held what at
//! that moment, and `explain` puts it in words.
//! `kills` does all three for the kernel's OOM killer.

mod explain;
mod failures;
mod kills;
mod scene;
#[cfg(test)]
mod tests;
mod work;

use observer_model::{Process, Record, SessionStart};

use self::failures::AllocationFailures;
use self::kills::OomKills;
use super::Finding;
use super::coverage::CoverageState;
use super::devices::DeviceTable;
use super::layers::{GpuRef, MemoryLevel};
use super::live::OomCounts;
use super::processes::ProcessTable;

/// A live session takes them after each batch, so this many are all the ranks of a host at once.
const ALARMS: usize = 16;

/// An OOM that has just become known, for those who must act before the session ends.
#[derive(Clone, Debug)]
pub struct OomAlarm {
    pub at_ns: u64,
    pub process: Process,
    pub witness: OomSource,
    /// `None` for the host's memory.
    pub place: Option<GpuRef>,
    pub is_hip: bool,
    pub total_bytes: Option<u64>,
    /// Without what the driver reserves.
    pub usable_bytes: Option<u64>,
    pub level: MemoryLevel,
    /// The seconds before, oldest first.
    pub history: Vec<(u64, MemoryLevel)>,
    pub finding: Finding,
}

/// Who said that memory had run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OomSource {
    Torch,
    Driver,
    Kernel,
}

/// The rest of the analysis, which has already seen the record at hand.
pub(super) struct OomContext<'a> {
    processes: &'a ProcessTable,
    devices: &'a DeviceTable,
    start_ns: u64,
    interval_ns: u64,
    /// Whether the kernel would tell us of each OOM kill.
    sees_kills: bool,
    /// Whether what a process does after a failure is recorded, as it is not by Stormlog.
    sees_work: bool,
}

impl<'a> OomContext<'a> {
    pub fn new(
        start: Option<&SessionStart>,
        start_ns: Option<u64>,
        coverage: &CoverageState,
        processes: &'a ProcessTable,
        devices: &'a DeviceTable,
    ) -> Self {
        Self {
            processes,
            devices,
            start_ns: start_ns.unwrap_or(0),
            interval_ns: start.map_or(0, |start| start.interval_ms.saturating_mul(1_000_000)),
            sees_kills: start.is_some_and(|start| start.ebpf) && !coverage.lacks("oom_kills"),
            sees_work: start.is_none_or(|start| start.collector.is_none()),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct OomState {
    failures: AllocationFailures,
    kills: OomKills,
    alarms: AlarmQueue,
}

#[derive(Debug, Default)]
struct AlarmQueue(Vec<OomAlarm>, OomCounts);

impl AlarmQueue {
    fn raise(&mut self, at_ns: u64, place: Option<GpuRef>, alarm: impl FnOnce() -> OomAlarm) {
        let count = if place.is_some() { &mut self.1.device } else { &mut self.1.host };
        (count.count, count.last_ns) = (count.count + 1, count.last_ns.max(Some(at_ns)));
        if self.0.len() < ALARMS {
            self.0.push(alarm());
        }
    }
}

impl OomState {
    /// Takes an allocation or a free.
    pub fn detail(&mut self, record: &Record) {
        self.failures.detail(record);
    }

    pub fn push(&mut self, record: &Record, known: &OomContext) {
        self.failures.push(record, known, &mut self.alarms);
        self.kills.push(record, known, &mut self.alarms);
    }

    pub fn take_alarms(&mut self) -> Vec<OomAlarm> {
        std::mem::take(&mut self.alarms.0)
    }

    /// Of the alarms so far, taken or not.
    pub fn counts(&self) -> OomCounts {
        self.alarms.1
    }

    /// `is_over` says that no more records will come.
    pub fn findings(&self, known: &OomContext, is_over: bool) -> Vec<Finding> {
        let mut findings = self.failures.findings(known.start_ns, is_over);
        findings.extend(self.kills.findings(known));
        findings
    }

    pub fn is_cut(&self) -> bool {
        self.failures.is_cut() || self.kills.is_cut()
    }
}
