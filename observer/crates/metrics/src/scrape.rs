//! From the snapshots of one moment to the text of `/metrics`.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use observer_model::Loss;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;

use super::catalog::Metric::*;
use super::job_series::JobSnapshot;
use super::machine::MachineSnapshot;
use super::series::{
    SeriesSet, count, flag, seconds, {self},
};

/// Twice what 64 ranks need, as one job or as 64.
pub(super) const JOB_SERIES: usize = 10_000;
/// A series counts once more for each so many bytes of its job's labels, which bounds the text too.
const LABEL_BYTES: usize = 512;

/// Over all jobs, ended or not.
#[derive(Clone, Default)]
pub(super) struct HostTotals {
    pub gpu_ns: u64,
    pub device_ooms: u64,
    pub host_ooms: u64,
    /// Without lost events, which the probes count for all.
    pub loss: Loss,
}

impl HostTotals {
    /// Adds what one session has lost since it was at `told`, and moves that on.
    pub fn add_loss(&mut self, told: &mut Loss, now: &Loss) {
        let rise = |sum: &mut u64, told: &mut u64, now: u64| {
            *sum = sum.saturating_add(now.saturating_sub(*told));
            *told = now.max(*told);
        };
        rise(&mut self.loss.dropped_records, &mut told.dropped_records, now.dropped_records);
        for (cause, &now) in &now.causes {
            let [sum, told] =
                [&mut self.loss, &mut *told].map(|loss| loss.causes.entry(cause.clone()));
            rise(sum.or_default(), told.or_default(), now);
        }
    }
}

pub(super) struct ScrapeSnapshot {
    pub now: Instant,
    pub start_ns: u64,
    pub is_healthy: bool,
    pub totals: HostTotals,
    pub machine: Option<Arc<MachineSnapshot>>,
    /// Each with whether it has gone silent.
    pub jobs: Vec<(Arc<JobSnapshot>, bool)>,
}

impl ScrapeSnapshot {
    pub fn text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry)?;
        Ok(text)
    }
}

impl fmt::Debug for ScrapeSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScrapeSnapshot").finish_non_exhaustive()
    }
}

impl Collector for ScrapeSnapshot {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (mut sets, dropped) = self.job_sets();
        let kept: usize = sets.iter().map(SeriesSet::size).sum();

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
            sets.extend(machine.gpu_sets(self.now, !self.is_healthy));
        }
        sets.push(node);
        series::encode(&sets, encoder)
    }
}

impl ScrapeSnapshot {
    /// Also gives how many series did not fit.
    fn job_sets(&self) -> (Vec<SeriesSet<'_>>, usize) {
        let mut sets: Vec<_> =
            self.jobs.iter().map(|(job, is_stale)| job.series(*is_stale)).collect();
        let weight = |set: &SeriesSet| 1 + set.label_bytes() / LABEL_BYTES;
        // The modest are served first, and what they leave is shared among the rest.
        let mut queue: Vec<_> = sets.iter_mut().collect();
        queue.sort_by_cached_key(|set| set.size() * weight(set));
        let (mut left, mut dropped) = (JOB_SERIES, 0);
        for (waiting, set) in (1..=queue.len()).rev().zip(queue) {
            let wanted = set.size();
            set.cut(left / waiting / weight(set));
            left -= set.size() * weight(set);
            dropped += wanted - set.size();
        }
        (sets, dropped)
    }
}
