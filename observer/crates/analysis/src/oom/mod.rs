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

use self::failures::Failures;
use self::kills::Kills;
use super::Finding;
use super::coverage::CoverageState;
use super::devices::Devices;
use super::layers::{Level, Place};
use super::live::OomCounts;
use super::processes::Processes;

/// A live session takes them after each batch, so this many are all the ranks of a host at once.
const ALARMS: usize = 16;

/// An OOM that has just become known, for those who must act before the session ends.
#[derive(Clone, Debug)]
pub struct Alarm {
    pub at_ns: u64,
    pub process: Process,
    pub witness: Witness,
    /// `None` for the host's memory.
    pub place: Option<Place>,
    pub is_hip: bool,
    pub total_bytes: Option<u64>,
    /// Without what the driver reserves.
    pub usable_bytes: Option<u64>,
    pub level: Level,
    /// The seconds before, oldest first.
    pub history: Vec<(u64, Level)>,
    pub finding: Finding,
}

/// Who said that memory had run out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Witness {
    Torch,
    Driver,
    Kernel,
}

/// The rest of the analysis, which has already seen the record at hand.
pub(super) struct Known<'a> {
    processes: &'a Processes,
    devices: &'a Devices,
    start_ns: u64,
    interval_ns: u64,
    /// Whether the kernel would tell us of each OOM kill.
    sees_kills: bool,
    /// Whether what a process does after a failure is recorded, as it is not by Stormlog.
    sees_work: bool,
}

impl<'a> Known<'a> {
    pub fn new(
        start: Option<&SessionStart>,
        start_ns: Option<u64>,
        coverage: &CoverageState,
        processes: &'a Processes,
        devices: &'a Devices,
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
pub(super) struct Ooms {
    failures: Failures,
    kills: Kills,
    alarms: Alarms,
}

#[derive(Debug, Default)]
struct Alarms(Vec<Alarm>, OomCounts);

impl Alarms {
    fn raise(&mut self, at_ns: u64, place: Option<Place>, alarm: impl FnOnce() -> Alarm) {
        let count = if place.is_some() { &mut self.1.device } else { &mut self.1.host };
        (count.count, count.last_ns) = (count.count + 1, count.last_ns.max(Some(at_ns)));
        if self.0.len() < ALARMS {
            self.0.push(alarm());
        }
    }
}

impl Ooms {
    /// Takes an allocation or a free.
    pub fn detail(&mut self, record: &Record) {
        self.failures.detail(record);
    }

    pub fn push(&mut self, record: &Record, known: &Known) {
        self.failures.push(record, known, &mut self.alarms);
        self.kills.push(record, known, &mut self.alarms);
    }

    pub fn take_alarms(&mut self) -> Vec<Alarm> {
        std::mem::take(&mut self.alarms.0)
    }

    /// Of the alarms so far, taken or not.
    pub fn counts(&self) -> OomCounts {
        self.alarms.1
    }

    /// `is_over` says that no more records will come.
    pub fn findings(&self, known: &Known, is_over: bool) -> Vec<Finding> {
        let mut findings = self.failures.findings(known.start_ns, is_over);
        findings.extend(self.kills.findings(known));
        findings
    }

    pub fn is_cut(&self) -> bool {
        self.failures.is_cut() || self.kills.is_cut()
    }
}
