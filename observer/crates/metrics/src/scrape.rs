//! From the snapshots of one moment to the text of `/metrics`.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use super::catalog::Metric::*;
use super::job::JobSnapshot;
use super::machine::MachineSnapshot;
use super::sheet::{
    SeriesSet, count, flag, seconds, {self},
};
use super::state::HostTotals;

/// Twice what 64 ranks need, as one job or as 64.
pub(super) const JOB_SERIES: usize = 10_000;
/// A series counts once more for each so many bytes of its job's labels, which bounds the text too.
const LABEL_BYTES: usize = 512;

pub(super) struct Scrape {
    pub now: Instant,
    pub start_ns: u64,
    pub is_healthy: bool,
    pub totals: HostTotals,
    pub machine: Option<Arc<MachineSnapshot>>,
    /// Each with whether it has gone silent.
    pub jobs: Vec<(Arc<JobSnapshot>, bool)>,
}

impl Scrape {
    pub fn text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text)
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scrape").finish_non_exhaustive()
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (mut sheets, dropped) = self.job_sheets();
        let kept: usize = sheets.iter().map(SeriesSet::size).sum();

        let mut node = SeriesSet::new(&[], !self.is_healthy);
        node.put(ObserverInfo, &[env!("CARGO_PKG_VERSION").into()], Some(1.0));
        node.put(ObserverStartTime, &[], seconds(self.start_ns));
        node.put(ObserverHealthy, &[], flag(self.is_healthy));
        node.put(ObserverSeries, &[], count(kept as u64));
        node.put(ObserverDroppedSeries, &[], count(dropped as u64));
        let HostTotals { gpu_ns, device_ooms, host_ooms, ref loss } = self.totals;
        node.each(HostOoms, &[], [("device", count(device_ooms)), ("host", count(host_ooms))]);
        node.put(HostGpuSeconds, &[], seconds(gpu_ns));
        if let Some(machine) = &self.machine {
            machine.write(&mut node, loss, self.now);
            sheets.extend(machine.gpu_sheets(self.now, !self.is_healthy));
        }
        sheets.push(node);
        sheet::encode(&sheets, encoder)
    }
}

impl Scrape {
    /// Also gives how many series did not fit.
    fn job_sheets(&self) -> (Vec<SeriesSet<'_>>, usize) {
        let mut sheets: Vec<_> =
            self.jobs.iter().map(|(job, is_stale)| job.sheet(*is_stale)).collect();
        let weight = |sheet: &SeriesSet| 1 + sheet.label_bytes() / LABEL_BYTES;
        // The modest are served first, and what they leave is shared among the rest.
        let mut queue: Vec<_> = sheets.iter_mut().collect();
        queue.sort_by_cached_key(|it| it.size() * weight(it));
        let (mut left, mut dropped) = (JOB_SERIES, 0);
        for (waiting, sheet) in (1..=queue.len()).rev().zip(queue) {
            let wanted = sheet.size();
            sheet.cut(left / waiting / weight(sheet));
            left -= sheet.size() * weight(sheet);
            dropped += wanted - sheet.size();
        }
        (sheets, dropped)
    }
}
