//! What the analysis gives. Field names are the JSON keys, which `docs/reference/summary.md` explains and
//! users script against. `None` is "not measured".

use std::collections::BTreeMap;

use observer_model::{
    Api, DeviceEventKind, EndReason, Frame, HealthState, NamedBy, Pid, Pool, ThrottleReason,
    Vendor, Waits,
};
use serde::Serialize;

use super::Finding;
use super::context::Context;
use super::hang::Hang;
use super::phases::Phase;
use super::profile::Profile;
use super::ranks::Ranks;
use super::serving::{Case, Serving};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    pub status: String,
    pub session: Session,
    pub coverage: Coverage,
    /// Roots first, then by start.
    pub processes: Vec<Process>,
    pub other_processes: OtherProcesses,
    /// The most host memory that the job's processes had at one time.
    pub peak_host_bytes: Option<u64>,
    pub devices: Vec<Device>,
    pub host: Option<Host>,
    pub cgroups: Vec<Cgroup>,
    pub overhead: Option<Overhead>,
    pub context: Option<Context>,
    pub phases: Option<Vec<Phase>>,
    pub profile: Option<Profile>,
    pub ranks: Option<Ranks>,
    pub hang: Option<Hang>,
    pub serving: Option<Serving>,
    pub cases: Option<Vec<Case>>,
    /// The other sessions of the job, when they were joined to this one.
    pub other_hosts: Vec<Summary>,
    /// A report has these beside its payload.
    #[serde(skip)]
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Session {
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

impl Session {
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
    pub gaps: Vec<Gap>,
    pub sources: Vec<Source>,
    /// The session's lists that reached their limit.
    pub truncated: Vec<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Gap {
    pub signal: String,
    pub pid: Option<Pid>,
    pub start_ns: u64,
    pub end_ns: u64,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Source {
    pub name: String,
    pub state: HealthState,
    /// Stays after the source has recovered.
    pub last_problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Process {
    pub pid: Pid,
    pub parent: Option<Pid>,
    pub root: bool,
    pub rank: Option<u32>,
    pub job_id: Option<String>,
    pub command: Option<String>,
    pub start_ns: u64,
    pub end_ns: Option<u64>,
    pub exit: Option<Exit>,
    #[serde(flatten)]
    pub gpu: GpuUse,
    #[serde(flatten)]
    pub memory: MemoryUse,
    #[serde(flatten)]
    pub host: HostUse,
    pub threads: Option<Vec<Thread>>,
    /// This process's lists that reached their limit.
    pub truncated: Vec<&'static str>,
    /// Whether it is a rank itself, and not a child that inherited a rank's variables.
    #[serde(skip)]
    pub leads_rank: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Exit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    pub oom_killed: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GpuUse {
    pub device_memory: Option<Memory>,
    pub pinned_memory: Option<Memory>,
    pub untracked_frees: Option<u64>,
    pub devices: Vec<ProcessDevice>,
    pub failed_calls: Option<Vec<FailedCall>>,
    pub launches: Option<Launches>,
    pub kernels: Option<Vec<Kernel>>,
    pub kernels_named_share: Option<f64>,
    pub copies: Option<Copies>,
    pub syncs: Option<Syncs>,
    pub libraries: Option<Vec<Library>>,
    /// Whether it did anything with a GPU. Mapping a library is not enough.
    #[serde(skip)]
    pub active: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Memory {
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
    pub layers: Vec<Layers>,
    pub allocator: Option<Vec<Allocator>>,
    pub sites: Option<Vec<Site>>,
    pub python: Option<Python>,
    pub pool_note: Option<String>,
}

/// One process on one device, at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Layers {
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
pub struct Allocator {
    pub ordinal: Option<u32>,
    pub allocated_bytes: u64,
    pub reserved_bytes: Option<u64>,
    pub peak_allocated_bytes: u64,
    pub peak_reserved_bytes: Option<u64>,
    pub largest_bytes: Option<u64>,
    pub exact: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Site {
    pub pool: Pool,
    pub place: String,
    pub live_bytes: u64,
    pub live_count: u64,
    pub exact: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Python {
    pub version: Option<String>,
    pub note: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Thread {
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
pub struct Launches {
    pub count: u64,
    pub graphs: u64,
    pub exact: bool,
    pub covered: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Kernel {
    pub name: String,
    pub launches: u64,
    pub named_by: NamedBy,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Copies {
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
pub struct Syncs {
    pub stream: Waits,
    pub event: Waits,
    pub device: Waits,
    pub exact: bool,
    pub covered: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Library {
    pub api: Api,
    pub path: String,
    pub functions: u32,
    pub single_stepped: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HostUse {
    pub cpu: Option<Cpu>,
    pub host_memory: Option<HostMemory>,
    pub faults: Option<Faults>,
    pub fault_files: Option<Vec<FaultFile>>,
    pub disk: Option<Disk>,
    pub disks: Option<Vec<DiskIo>>,
    pub waits: Option<SchedulerWaits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Cpu {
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
pub struct Disk {
    pub read_bytes: u64,
    pub written_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DiskIo {
    pub name: String,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub requests: u64,
    pub latency_ns: Option<Latency>,
}

/// The percentiles are upper bounds, at most twice the true figure.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Latency {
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
pub struct Device {
    pub index: u32,
    pub vendor: Option<Vendor>,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub parent: Option<u32>,
    pub driver_version: Option<String>,
    pub total_bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub outside_peak_bytes: Option<u64>,
    pub utilization_percent: Option<Level>,
    pub power_watts: Option<Level>,
    pub power_limit_watts: Option<f64>,
    pub energy_joules: Option<f64>,
    pub peak_temperature_c: Option<u32>,
    /// The share of time in which each reason held the clocks down.
    pub throttled: Option<BTreeMap<ThrottleReason, f64>>,
    pub events: Vec<DeviceEvent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Level {
    pub mean: f64,
    pub peak: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct DeviceEvent {
    pub kind: DeviceEventKind,
    pub code: Option<u64>,
    pub count: u64,
    pub first_ns: u64,
    pub last_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Host {
    pub cpu_count: Option<u32>,
    pub cpu_busy_share: Option<f64>,
    pub memory_total_bytes: Option<u64>,
    pub least_available_bytes: Option<u64>,
    pub swapped_in_bytes: Option<u64>,
    pub swapped_out_bytes: Option<u64>,
    pub oom_kills: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Cgroup {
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
pub struct Overhead {
    pub budget: Option<f64>,
    pub hits: Option<u64>,
    pub hit_cost_ns: Option<u64>,
    pub target_added_ns: Option<u64>,
    pub observer_cpu_ns: u64,
    pub observer_peak_rss_bytes: u64,
}
