//! What the analysis gives. Field names are the JSON keys, which `docs/reference/summary.md` explains and
//! users script against. `None` is "not measured".

use std::collections::BTreeMap;

use observer_model::{
    Api, DeviceEventKind, EndReason, Frame, HealthState, NamedBy, Pid, Pool, ThrottleReason,
    Vendor, Waits,
};
use serde::Serialize;

use super::Finding;
use super::context::ContextSummary;
use super::hang::Hang;
use super::phases::PhaseSummary;
use super::profile::ProfileSummary;
use super::ranks::Ranks;
use super::serving::{CaseSummary, ServingSummary};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    pub status: String,
    pub session: SessionSummary,
    pub coverage: Coverage,
    /// Roots first, then by start.
    pub processes: Vec<ProcessSummary>,
    pub other_processes: OtherProcesses,
    /// The most host memory that the job's processes had at one time.
    pub peak_host_bytes: Option<u64>,
    pub devices: Vec<DeviceSummary>,
    pub host: Option<HostSummary>,
    pub cgroups: Vec<CgroupSummary>,
    pub overhead: Option<OverheadSummary>,
    pub context: Option<ContextSummary>,
    pub phases: Option<Vec<PhaseSummary>>,
    pub profile: Option<ProfileSummary>,
    pub ranks: Option<Ranks>,
    pub hang: Option<Hang>,
    pub serving: Option<ServingSummary>,
    pub cases: Option<Vec<CaseSummary>>,
    /// The other sessions of the job, when they were joined to this one.
    pub other_hosts: Vec<Summary>,
    /// A report has these beside its payload.
    #[serde(skip)]
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct SessionSummary {
    pub id: Option<String>,
    pub host: Option<String>,
    pub kernel: Option<String>,
    pub observer_version: Option<String>,
    /// Which of Stormlog's trackers recorded it, if we did not.
    pub collector: Option<String>,
    pub start_ns: Option<u64>,
    /// The time of the last record.
    pub end_ns: Option<u64>,
    pub end_reason: Option<EndReason>,
    pub job_id: Option<String>,
    pub run_id: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub identity: observer_model::Identity,
}

impl SessionSummary {
    pub fn duration_ns(&self) -> Option<u64> {
        Some(self.end_ns?.saturating_sub(self.start_ns?))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Coverage {
    pub ebpf: bool,
    pub lost_events: u64,
    pub dropped_records: u64,
    pub loss_causes: BTreeMap<String, u64>,
    pub gaps: Vec<GapSummary>,
    pub sources: Vec<SourceSummary>,
    /// The session's lists that reached their limit.
    pub truncated: Vec<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GapSummary {
    pub signal: String,
    pub pid: Option<Pid>,
    pub start_ns: u64,
    pub end_ns: u64,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SourceSummary {
    pub name: String,
    pub state: HealthState,
    /// Stays after the source has recovered.
    pub last_problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProcessSummary {
    pub pid: Pid,
    pub parent: Option<Pid>,
    pub root: bool,
    pub rank: Option<u32>,
    pub job_id: Option<String>,
    pub command: Option<String>,
    pub start_ns: u64,
    pub end_ns: Option<u64>,
    pub exit: Option<ExitSummary>,
    #[serde(flatten)]
    pub gpu: GpuUse,
    #[serde(flatten)]
    pub memory: MemoryUse,
    #[serde(flatten)]
    pub host: HostUse,
    pub threads: Option<Vec<ThreadSummary>>,
    /// This process's lists that reached their limit.
    pub truncated: Vec<&'static str>,
    /// Whether it is a rank itself, and not a child that inherited a rank's variables.
    #[serde(skip)]
    pub leads_rank: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct ExitSummary {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub oom_killed: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GpuUse {
    pub device_memory: Option<AllocationSummary>,
    pub pinned_memory: Option<AllocationSummary>,
    pub untracked_frees: Option<u64>,
    pub devices: Vec<ProcessDevice>,
    pub failed_calls: Option<Vec<FailedCall>>,
    pub launches: Option<LaunchSummary>,
    pub kernels: Option<Vec<KernelSummary>>,
    pub kernels_named_share: Option<f64>,
    pub copies: Option<CopySummary>,
    pub syncs: Option<SyncSummary>,
    pub libraries: Option<Vec<LibrarySummary>>,
    /// Whether it did anything with a GPU. Mapping a library is not enough.
    #[serde(skip)]
    pub active: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct AllocationSummary {
    pub allocations: u64,
    pub frees: u64,
    pub failed: u64,
    pub live_bytes: u64,
    pub peak_bytes: u64,
    pub exact: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProcessDevice {
    pub ordinal: Option<u32>,
    pub index: Option<u32>,
    pub uuid: Option<String>,
    pub live_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub driver_peak_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MemoryUse {
    pub layers: Vec<MemoryLayers>,
    pub allocator: Option<Vec<AllocatorSummary>>,
    pub sites: Option<Vec<SiteSummary>>,
    pub python: Option<PythonSummary>,
    pub pool_note: Option<String>,
}

/// One process on one device, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct MemoryLayers {
    pub ordinal: Option<u32>,
    pub index: Option<u32>,
    pub at_ns: u64,
    pub device_used_bytes: Option<u64>,
    /// The sum of the next three.
    pub process_bytes: Option<u64>,
    pub traced_bytes: Option<u64>,
    pub before_attach_bytes: Option<u64>,
    pub unexplained_bytes: Option<i64>,
    pub reserved_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct AllocatorSummary {
    pub ordinal: Option<u32>,
    pub allocated_bytes: u64,
    pub reserved_bytes: Option<u64>,
    pub peak_allocated_bytes: u64,
    pub peak_reserved_bytes: Option<u64>,
    pub largest_bytes: Option<u64>,
    pub exact: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SiteSummary {
    pub pool: Pool,
    pub place: String,
    pub live_bytes: u64,
    pub live_count: u64,
    pub exact: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PythonSummary {
    pub version: Option<String>,
    pub note: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ThreadSummary {
    pub tid: Option<u32>,
    pub name: Option<String>,
    pub state: Option<String>,
    pub wchan: Option<String>,
    pub python_stack: Option<Vec<Frame>>,
    pub native_stack: Option<Vec<Frame>>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FailedCall {
    pub function: String,
    pub code: u32,
    pub error: Option<&'static str>,
    /// A lower bound: a flood of failures is recorded only in part.
    pub recorded: u64,
    /// Of the last one.
    pub requested_bytes: Option<u64>,
    pub first_ns: u64,
    pub last_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct LaunchSummary {
    pub count: u64,
    pub graphs: u64,
    pub exact: bool,
    pub covered: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct KernelSummary {
    pub name: String,
    pub launches: u64,
    pub named_by: NamedBy,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CopySummary {
    pub count: u64,
    pub to_device_bytes: u64,
    pub to_host_bytes: u64,
    pub on_device_bytes: u64,
    pub on_host_bytes: u64,
    pub undetermined_bytes: u64,
    pub exact: bool,
    pub covered: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct SyncSummary {
    pub stream: Waits,
    pub event: Waits,
    pub device: Waits,
    pub exact: bool,
    pub covered: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LibrarySummary {
    pub api: Api,
    pub path: String,
    pub functions: u32,
    pub single_stepped: u32,
}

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

/// The sum of the processes that are not listed. Each figure is over those that had it measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct OtherProcesses {
    pub count: u64,
    /// Those that ended with a signal or a code other than 0.
    pub failed: u64,
    /// Those that were still running when they were summed, and whose later work is missing.
    pub unfinished: u64,
    pub gpu_users: u64,
    pub launches: Option<u64>,
    pub cpu_ns: Option<u64>,
    pub minor_faults: Option<u64>,
    pub major_faults: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct DeviceSummary {
    pub index: u32,
    pub vendor: Option<Vendor>,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub parent: Option<u32>,
    pub driver_version: Option<String>,
    pub total_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub outside_peak_bytes: Option<u64>,
    pub utilization_percent: Option<MeanAndPeak>,
    pub power_watts: Option<MeanAndPeak>,
    pub power_limit_watts: Option<f64>,
    pub energy_joules: Option<f64>,
    pub peak_temperature_c: Option<u32>,
    /// The share of time in which each reason held the clocks down.
    pub throttled: Option<BTreeMap<ThrottleReason, f64>>,
    pub events: Vec<DeviceEventSummary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct MeanAndPeak {
    pub mean: f64,
    pub peak: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct DeviceEventSummary {
    pub kind: DeviceEventKind,
    pub code: Option<u64>,
    pub count: u64,
    pub first_ns: u64,
    pub last_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct HostSummary {
    pub cpu_count: Option<u32>,
    pub cpu_busy_share: Option<f64>,
    pub memory_total_bytes: Option<u64>,
    pub least_available_bytes: Option<u64>,
    pub swapped_in_bytes: Option<u64>,
    pub swapped_out_bytes: Option<u64>,
    pub oom_kills: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct CgroupSummary {
    pub path: String,
    pub memory_peak_bytes: Option<u64>,
    pub memory_limit_bytes: Option<u64>,
    pub memory_limit_hits: Option<u64>,
    pub refault_bytes: Option<u64>,
    pub oom_kills: Option<u64>,
    pub cpu_quota_millicores: Option<u64>,
    pub throttled_ns: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct OverheadSummary {
    pub budget: Option<f64>,
    pub hits: Option<u64>,
    pub hit_cost_ns: Option<u64>,
    pub target_added_ns: Option<u64>,
    pub observer_cpu_ns: u64,
    pub observer_peak_rss_bytes: u64,
}
