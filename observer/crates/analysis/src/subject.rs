//! One process as a detector sees it.

use observer_model::gpu_name;
use observer_model::units::duration;

use super::finding::who;
use super::history::MemoryHistory;
use super::summary::{DeviceSummary, ProcessSummary};
use super::{Confidence, Finding, Severity, Summary};

#[derive(Clone, Copy)]
pub(super) struct ProcessView<'a> {
    pub summary: &'a Summary,
    pub process: &'a ProcessSummary,
    pub history: &'a MemoryHistory,
    /// The session's sampling interval.
    pub interval_ns: u64,
}

impl<'a> ProcessView<'a> {
    /// When it exited, or else how far the session has got.
    pub fn end_ns(&self) -> u64 {
        self.process.end_ns.or(self.summary.session.end_ns).unwrap_or(0).max(self.process.start_ns)
    }

    pub fn span(&self) -> (u64, u64) {
        (self.process.start_ns, self.end_ns())
    }

    pub fn life_ns(&self) -> u64 {
        self.end_ns() - self.process.start_ns
    }

    /// Whether Stormlog recorded it.
    pub fn is_imported(&self) -> bool {
        self.summary.session.collector.is_some()
    }

    pub fn who(&self) -> String {
        who(self.process.pid, self.process.rank)
    }

    /// A moment, as the time into the session.
    pub fn when(&self, at_ns: u64) -> String {
        let since_start_ns = at_ns.saturating_sub(self.summary.session.start_ns.unwrap_or(0));
        duration((since_start_ns + 50_000_000) / 100_000_000 * 100_000_000)
    }

    pub fn note(&self, kind: &'static str, confidence: Confidence, title: String) -> Finding {
        Finding::new(kind, Severity::Info, confidence, title)
            .about(self.process.pid, self.process.rank)
    }

    pub fn device(&self, index: u32) -> Option<&'a DeviceSummary> {
        self.summary.devices.iter().find(|device| device.index == index)
    }

    /// The index of the device that it calls `ordinal`. One that is seen to use a single device
    /// needs no mapping.
    pub fn index_of(&self, ordinal: Option<u32>) -> Option<u32> {
        let devices = &self.process.gpu.devices;
        let mapped = devices.iter().find(|device| ordinal.is_some() && device.ordinal == ordinal);
        mapped.and_then(|device| device.index).or_else(|| {
            let mut known = devices.iter().filter_map(|device| device.index);
            known.next().filter(|&first| known.all(|index| index == first))
        })
    }
}

/// `GPU 3`, or `the GPU` when it is not known which.
pub(super) fn gpu(index: Option<u32>) -> String {
    index.map_or_else(|| "the GPU".into(), gpu_name)
}
