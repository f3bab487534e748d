//! The host and the job's cgroups, whose figures include the neighbours'.

use std::collections::BTreeMap;

use observer_model::{CgroupSample, HostSample};

use super::{CumulativeCounters, POLL_NS};
use crate::state::phases::change::{ChangeKind, ChangeQueue, ChangeScope, TimeSpan};
use crate::state::phases::rank_group::RankGroups;
use crate::state::phases::tally::Quantity::*;
use crate::state::phases::tally::TallySubject;

#[derive(Clone, Debug, Default)]
pub(super) struct HostMeter {
    host: SampledCounters,
    disks: BTreeMap<u16, CumulativeCounters>,
    cgroups: BTreeMap<u16, SampledCounters>,
}

#[derive(Clone, Debug, Default)]
struct SampledCounters {
    at_ns: Option<u64>,
    counters: CumulativeCounters,
}

impl SampledCounters {
    /// Gives the time since the sample before.
    fn advance(&mut self, at_ns: u64) -> TimeSpan {
        let before_ns = self.at_ns.replace(at_ns).unwrap_or(at_ns);
        TimeSpan { least_ns: Some(0), ..TimeSpan::between(before_ns, at_ns) }
    }
}

impl HostMeter {
    pub fn host(&mut self, queue: &mut ChangeQueue, at_ns: u64, sample: &HostSample) {
        let everyone = ChangeScope::Lanes(RankGroups::ALL);
        let span = self.host.advance(at_ns);
        queue.topology.cpu_count = sample.cpu_count.or(queue.topology.cpu_count);
        let amounts = [
            self.host.counters.step(Busy, sample.cpu_busy_ns),
            self.host.counters.step(Refaults, sample.refault_bytes),
            (Measured, sample.cpu_busy_ns.map(|_| span.ns())),
            self.host.counters.step(Reclaimed, sample.reclaimed_bytes),
        ];
        queue.sums(everyone, span, TallySubject::Host, amounts);
        for disk in &sample.disks {
            let Some(id) = queue.topology.disk(&disk.name) else { continue };
            let known = &mut queue.topology.disks[usize::from(id)];
            (known.kind, known.backing_kind) = (disk.kind, disk.backing_kind);
            let readings = [
                (Read, disk.read_bytes),
                (Written, disk.written_bytes),
                (Count, disk.requests.count),
                (Time, disk.requests.total_ns),
            ];
            let counters = self.disks.entry(id).or_default();
            queue.sums(
                everyone,
                span,
                TallySubject::Disk(id),
                readings.map(|reading| counters.step(reading.0, reading.1)),
            );
        }
    }

    /// `groups` are those that are in it now.
    pub fn cgroup(
        &mut self,
        queue: &mut ChangeQueue,
        at_ns: u64,
        sample: &CgroupSample,
        groups: RankGroups,
    ) {
        let Some(id) = queue.topology.cgroup(&sample.path) else { return };
        let known = &mut queue.topology.cgroups[usize::from(id)];
        known.groups = known.groups.and(groups);
        known.ancestor = sample.ancestor;
        known.memory_limit_bytes =
            [sample.memory_limit_bytes, sample.memory_high_bytes].into_iter().flatten().min();
        known.cpu_quota_millicores = sample.cpu_quota_millicores;
        let scope = ChangeScope::Lanes(known.groups);

        let sampled = self.cgroups.entry(id).or_default();
        let (held, counters) = (sampled.advance(at_ns), &mut sampled.counters);
        let amounts = [
            (Refaults, sample.local_refault_bytes.or(sample.refault_bytes)),
            (LimitHits, sample.memory_limit_hits),
            (Periods, sample.cpu_periods),
            (ThrottledPeriods, sample.throttled_periods),
            (ThrottledTime, sample.throttled_ns),
            (MemoryStall, sample.pressure.and_then(|pressure| pressure.memory_full_ns)),
        ];
        // Its counters start again when the job comes back to it.
        if amounts
            .iter()
            .any(|&(quantity, now)| now.is_some_and(|reading| reading < counters.total(quantity)))
        {
            *counters = CumulativeCounters::default();
        }
        let span = TimeSpan::polled(held.from_ns, at_ns, POLL_NS.max(queue.interval_ns), 0);
        let subject = TallySubject::Cgroup(id);
        queue.sums(
            scope,
            span,
            subject,
            amounts.map(|reading| counters.step(reading.0, reading.1)),
        );
        if let Some(bytes) = sample.file_bytes {
            queue.put(scope, held, ChangeKind::Peak((subject, PageCache), bytes as f64));
        }
    }
}
