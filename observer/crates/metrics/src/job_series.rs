//! One job's series, in the order in which the cap spares them.

use std::collections::BTreeMap;

use observer_analysis::live::{CounterKind, LiveJob, MarkTotals, STEP_BUCKETS};

use super::catalog::Metric::{
    *, {self},
};
use super::job::JobSnapshot;
use super::sheet::{LabelValue, SeriesSet, count, flag, seconds, shown};

/// Turns a count into a metric's unit.
type UnitConversion = fn(Option<u64>) -> Option<f64>;

/// A count, with the value of its metric's second label if that has one.
type LabelledCounter = (&'static str, CounterKind);

/// Each rank has these.
const COUNTERS: &[(Metric, UnitConversion, &[LabelledCounter])] = &[
    (JobRoundWorkSeconds, seconds, &[("", CounterKind::RoundWorkNs)]),
    (JobRoundWaitSeconds, seconds, &[("", CounterKind::RoundWaitNs)]),
    (JobLaunches, count, &[("kernel", CounterKind::Launches), ("graph", CounterKind::Graphs)]),
    (JobSyncSeconds, seconds, &[("", CounterKind::SyncNs)]),
    (JobCpuSeconds, seconds, &[("user", CounterKind::UserNs), ("system", CounterKind::SystemNs)]),
    (
        JobDiskBytes,
        count,
        &[("read", CounterKind::ReadBytes), ("written", CounterKind::WrittenBytes)],
    ),
    (
        JobPageFaults,
        count,
        &[("minor", CounterKind::MinorFaults), ("major", CounterKind::MajorFaults)],
    ),
    (
        JobWaitSeconds,
        seconds,
        &[
            ("cpu", CounterKind::RunQueueNs),
            ("io", CounterKind::UninterruptibleNs),
            ("reclaim", CounterKind::ReclaimNs),
        ],
    ),
    (JobCollectives, count, &[("", CounterKind::Collectives)]),
    (JobCollectiveBytes, count, &[("", CounterKind::CollectiveBytes)]),
    (JobAllocationFailures, count, &[("", CounterKind::FailedAllocations)]),
    (JobAllocations, count, &[("", CounterKind::Allocations)]),
    (JobFrees, count, &[("", CounterKind::Frees)]),
    (JobSyncs, count, &[("", CounterKind::Syncs)]),
    (JobCopies, count, &[("", CounterKind::Copies)]),
    (JobCopySeconds, seconds, &[("", CounterKind::CopyNs)]),
    (
        JobCopyBytes,
        count,
        &[
            ("to_device", CounterKind::ToDeviceBytes),
            ("to_host", CounterKind::ToHostBytes),
            ("on_device", CounterKind::OnDeviceBytes),
            ("on_host", CounterKind::OnHostBytes),
            ("undetermined", CounterKind::UndeterminedBytes),
        ],
    ),
];

impl JobSnapshot {
    pub fn sheet(&self, is_stale: bool) -> SeriesSet<'_> {
        let (mut sheet, live) = (SeriesSet::new(&self.names.common, is_stale), &self.live);
        sheet.put(JobInfo, &self.names.info.each_ref().map(|it| it.as_str().into()), Some(1.0));
        sheet.put(JobRunning, &[], flag(self.is_running));
        for (memory, ooms) in [("device", live.ooms.device), ("host", live.ooms.host)] {
            sheet.put(JobLastOomTime, &[memory.into()], seconds(ooms.last_ns));
            sheet.put(JobOoms, &[memory.into()], count(ooms.count));
        }
        self.findings.write_counts(&mut sheet);
        if !self.is_running {
            return sheet;
        }
        sheet.put(JobStartTime, &[], seconds(live.start_ns));
        sheet.put(JobLastProgressTime, &[], seconds(live.progress_ns));
        let [latest_ns, before_ns] = live.said.checkpoints_ns;
        sheet.put(JobLastCheckpointTime, &[], seconds(latest_ns));
        let between_ns = latest_ns.zip(before_ns).map(|(latest, before)| latest - before);
        sheet.put(JobCheckpointIntervalSeconds, &[], seconds(between_ns));
        for (&gpu, time) in &self.times {
            sheet.put(JobGpuSeconds, &[gpu.into()], seconds(time.held_ns));
            sheet.put(JobGpuIdleSeconds, &[gpu.into()], seconds(time.idle_ns));
            sheet.put(JobGpuBusySeconds, &[gpu.into()], seconds(time.busy_ns));
        }
        self.findings.write_figures(&mut sheet, live.at_ns);
        sheet.put(JobCgroupMemoryBytes, &[], count(live.cgroup.memory_bytes));
        sheet.put(JobCgroupMemoryLimitBytes, &[], count(live.cgroup.limit_bytes));
        sheet.put(JobCpuThrottledSeconds, &[], seconds(live.cgroup.throttled_ns));
        sheet.pressure(JobPressureSeconds, live.cgroup.stalls_ns);
        holdings(&mut sheet, live);
        steps(&mut sheet, &live.said);
        live.served.iter().for_each(|it| super::served::write(&mut sheet, it, live.at_ns));
        lanes(&mut sheet, live);
        own_names(&mut sheet, live);
        sheet
    }
}

fn holdings(sheet: &mut SeriesSet, live: &LiveJob) {
    for (&rank, lane) in &live.lanes {
        for (&gpu, it) in &lane.holdings {
            let labels = [rank.into(), gpu.into()];
            sheet.put(JobGpuMemoryBytes, &labels, count(it.held_bytes));
            let ratio = count(it.utilization_percent).map(|it| it / 100.0);
            sheet.put(JobGpuUtilizationRatio, &labels, ratio);
            let layers = [
                ("driver", it.driver_bytes),
                ("traced", it.traced_bytes),
                ("reserved", it.reserved_bytes),
                ("allocated", it.allocated_bytes),
            ];
            sheet.each(JobGpuMemoryLayerBytes, &labels, layers.map(|it| (it.0, count(it.1))));
        }
    }
}

fn steps(sheet: &mut SeriesSet, said: &MarkTotals) {
    for (&rank, report) in &said.reports {
        let rank = &[rank.into()];
        // A job may report only figures or tokens.
        sheet.put(JobSteps, rank, count(report.step.map(|_| report.steps)));
        sheet.put(JobStepSeconds, rank, report.step_ns.map(|it| it / 1e9));
        sheet.put(JobLastStep, rank, count(report.step));
        sheet.put(JobTokens, rank, count(report.tokens));
    }
    if let Some(ns) = said.reports.values().filter_map(|it| it.step_ns).reduce(|a, b| a + b) {
        // Rounding the running sum, and not each bucket, keeps the count that of the steps.
        let (mut sum, mut given) = (0.0, 0);
        let counts = said.step_counts.iter().map(|count| {
            sum += count;
            let before = std::mem::replace(&mut given, sum.round() as u64);
            given - before
        });
        let bounds = STEP_BUCKETS.into_iter().chain([f64::INFINITY]);
        sheet.histogram(JobStepDurationSeconds, ns / 1e9, bounds.zip(counts).collect());
    }
}

/// Metric by metric, so that a cut leaves the ranks comparable.
fn lanes(sheet: &mut SeriesSet, live: &LiveJob) {
    for (&rank, lane) in &live.lanes {
        sheet.put(JobProcesses, &[rank.into()], count(lane.processes));
        sheet.put(JobCallsEstimated, &[rank.into()], flag(lane.is_estimated));
    }
    for (at, kind) in ["anonymous", "file", "shared", "swap", "pinned"].into_iter().enumerate() {
        for (&rank, lane) in &live.lanes {
            sheet.put(JobHostMemoryBytes, &[rank.into(), kind.into()], count(lane.host_bytes[at]));
        }
    }
    for &(metric, unit, parts) in COUNTERS {
        for (&rank, lane) in &live.lanes {
            for &(name, part) in parts {
                let labels = [rank.into(), name.into()];
                sheet.put(metric, &labels[..metric.spec().labels.len()], unit(lane.counts[part]));
            }
        }
    }
}

/// Two names can read the same once they are escaped, and must not make the same series twice.
fn own_names(sheet: &mut SeriesSet, live: &LiveJob) {
    let mut phases = BTreeMap::<_, (bool, u64)>::new();
    for ((name, watch), &ns) in live.said.phases.iter().zip(live.phase_ns.values()) {
        let (is_open, sum_ns) = phases.entry(shown(Some(name))).or_default();
        (*is_open, *sum_ns) = (*is_open || watch.is_open(), sum_ns.saturating_add(ns));
    }
    for (name, (is_open, ns)) in phases {
        let labels = [LabelValue::Text(name.into())];
        sheet.put(JobPhaseActive, &labels, flag(is_open));
        sheet.put(JobPhaseSeconds, &labels, seconds(ns));
    }
    for (&rank, report) in &live.said.reports {
        let figures = report.figures.iter().map(|(name, value)| (shown(Some(name)), *value));
        for (name, value) in figures.collect::<BTreeMap<_, _>>() {
            sheet.put(JobFigure, &[rank.into(), LabelValue::Text(name.into())], Some(value));
        }
    }
}
