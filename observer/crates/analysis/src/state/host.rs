//! The machine, and the cgroups that hold the job.

use observer_model::text::clipped;
use observer_model::{CgroupSample, HostSample, Pressure};

use crate::bounded::TopMap;
use crate::numbers::{share, total};
use crate::summary::{CgroupSummary, HostSummary};

/// Those with the most memory are kept. A job has one for each rank at most, and their ancestors.
const CGROUPS: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct HostState {
    host: Option<HostSummary>,
    cgroups: TopMap<String, (CgroupSummary, CgroupReading), CGROUPS>,
}

/// From a cgroup's latest sample.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CgroupReading {
    pub at_ns: u64,
    pub is_ancestor: bool,
    pub memory_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub throttled_ns: Option<u64>,
    pub pressure: Option<Pressure>,
}

impl HostState {
    pub fn sample(&mut self, sample: &HostSample) {
        let host = self.host.unwrap_or_default();
        let cpu_ns =
            [sample.cpu_busy_ns, sample.cpu_idle_ns, sample.cpu_iowait_ns, sample.cpu_steal_ns];
        let busy_share = (sample.cpu_busy_ns.zip(sample.cpu_idle_ns))
            .and_then(|(busy_ns, _)| share(busy_ns, total(cpu_ns.into_iter().flatten())));
        let available = [host.least_available_bytes, sample.memory_available_bytes];
        self.host = Some(HostSummary {
            cpu_count: sample.cpu_count.or(host.cpu_count),
            cpu_busy_share: busy_share.or(host.cpu_busy_share),
            memory_total_bytes: sample.memory_total_bytes.or(host.memory_total_bytes),
            least_available_bytes: available.into_iter().flatten().min(),
            swapped_in_bytes: sample.swapped_in_bytes.max(host.swapped_in_bytes),
            swapped_out_bytes: sample.swapped_out_bytes.max(host.swapped_out_bytes),
            oom_kills: sample.oom_kills.max(host.oom_kills),
        });
    }

    pub fn cgroup(&mut self, at_ns: u64, sample: &CgroupSample) {
        let path = clipped(&sample.path);
        let (earlier, _) = self.cgroups.take(&path).unwrap_or_default();
        let cgroup = CgroupSummary {
            path: path.clone(),
            memory_peak_bytes: sample.memory_bytes.max(earlier.memory_peak_bytes),
            memory_limit_bytes: sample.memory_limit_bytes.or(earlier.memory_limit_bytes),
            memory_limit_hits: sample.memory_limit_hits.max(earlier.memory_limit_hits),
            refault_bytes: sample.refault_bytes.max(earlier.refault_bytes),
            oom_kills: sample.oom_kills.max(earlier.oom_kills),
            cpu_quota_millicores: sample.cpu_quota_millicores.or(earlier.cpu_quota_millicores),
            throttled_ns: sample.throttled_ns.max(earlier.throttled_ns),
        };
        let reading = CgroupReading {
            at_ns,
            is_ancestor: sample.ancestor,
            memory_bytes: sample.memory_bytes,
            limit_bytes: sample.memory_limit_bytes,
            throttled_ns: sample.throttled_ns,
            pressure: sample.pressure,
        };
        self.cgroups.put(path, cgroup.memory_peak_bytes.unwrap_or(0), (cgroup, reading));
    }

    pub fn readings(&self) -> impl Iterator<Item = &CgroupReading> {
        self.cgroups.values().map(|(_, reading)| reading)
    }

    pub fn summary(&self) -> Option<HostSummary> {
        self.host
    }

    pub fn cgroups(&self) -> Vec<CgroupSummary> {
        self.cgroups.values().map(|(cgroup, _)| cgroup.clone()).collect()
    }

    pub fn is_cut(&self) -> bool {
        self.cgroups.is_cut()
    }
}
