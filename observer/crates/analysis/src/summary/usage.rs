//! What one process took from the host: CPU time, memory, faults, IO and waits.

use observer_model::Waits;
use serde::Serialize;

use crate::numbers::total;

/// What a fault and a byte of IO cost, very roughly, so that processes can be ranked by one figure.
const MINOR_FAULT_NS: u64 = 1_000;
const MAJOR_FAULT_NS: u64 = 100_000;
const DISK_BYTE_NS: u64 = 1;

/// What one process took from the host.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HostUse {
    pub cpu: Option<CpuTime>,
    pub host_memory: Option<HostMemory>,
    pub faults: Option<Faults>,
    pub fault_files: Option<Vec<FaultFile>>,
    pub disk: Option<DiskBytes>,
    pub disks: Option<Vec<DiskSummary>>,
    pub waits: Option<SchedulerWaits>,
}

impl HostUse {
    /// About how much of the machine's time the process took.
    pub fn weight_ns(&self) -> u64 {
        weight_ns(self.cpu, self.faults, self.disk)
    }
}

pub(crate) fn weight_ns(
    cpu: Option<CpuTime>,
    faults: Option<Faults>,
    disk: Option<DiskBytes>,
) -> u64 {
    let costs = [
        cpu.map(|cpu| total([cpu.user_ns, cpu.system_ns])),
        faults.map(|faults| faults.minor.saturating_mul(MINOR_FAULT_NS)),
        faults.map(|faults| faults.major.saturating_mul(MAJOR_FAULT_NS)),
        disk.map(|disk| total([disk.read_bytes, disk.written_bytes]).saturating_mul(DISK_BYTE_NS)),
    ];
    total(costs.into_iter().flatten())
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CpuTime {
    pub user_ns: u64,
    pub system_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct HostMemory {
    pub peak_bytes: u64,
    /// With the pages that are counted under older processes.
    pub peak_rss_bytes: u64,
    pub peak_anonymous_bytes: u64,
    pub peak_swap_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Faults {
    pub minor: u64,
    pub major: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FaultFile {
    pub path: String,
    pub major_faults: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct DiskBytes {
    pub read_bytes: u64,
    pub written_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DiskSummary {
    pub name: String,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub requests: u64,
    pub latency_ns: Option<DiskLatency>,
}

/// The percentiles are upper bounds, at most twice the true figure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct DiskLatency {
    pub mean: u64,
    pub p50: u64,
    pub p95: u64,
    pub p99: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct SchedulerWaits {
    pub run_queue: Option<Waits>,
    pub off_cpu: Option<Waits>,
    pub uninterruptible: Option<Waits>,
    pub reclaim: Option<Waits>,
}
