//! One entry of `payload.phases`. Field names are the JSON keys, which `docs/reference/phases.md` explains.

use std::collections::BTreeMap;

use observer_model::DiskKind;
use serde::Serialize;

use super::Limit;
use crate::Confidence;
use crate::summary::{Disk, FaultFile};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Phase {
    pub name: String,
    pub limit: Limit,
    pub confidence: Confidence,
    pub why: String,
    pub inferred: bool,
    pub rank: Option<u32>,
    pub parent: Option<String>,
    pub depth: u32,
    pub count: u64,
    pub start_ns: u64,
    pub end_ns: u64,
    pub duration_ns: u64,
    pub memory: Memory,
    pub cpu: Option<Cpu>,
    pub disk: Option<Disk>,
    pub disks: Option<Vec<DiskUse>>,
    pub major_faults: Option<u64>,
    pub fault_files: Option<Vec<FaultFile>>,
    pub page_cache_bytes: Option<u64>,
    pub refault_bytes: Option<u64>,
    pub copies: Option<Copies>,
    pub gpus: Vec<Gpu>,
    pub energy_joules: Option<f64>,
    pub launches: Option<Launches>,
    pub kernels: Option<Vec<Kernel>>,
    pub calls: Option<CallTimes>,
    pub steps: Option<Steps>,
    pub tokens: Option<u64>,
    pub figures: BTreeMap<String, FirstAndLast>,
    pub truncated: Vec<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Memory {
    pub device: Option<Layer>,
    pub driver: Option<Layer>,
    pub allocator: Option<Layer>,
    pub host: Option<Layer>,
    pub swap: Option<Layer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Layer {
    pub change_bytes: i64,
    pub peak_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Cpu {
    pub user_ns: u64,
    pub system_ns: u64,
    pub run_queue_ns: Option<u64>,
    pub uninterruptible_ns: Option<u64>,
    pub reclaim_ns: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DiskUse {
    pub name: String,
    pub kind: Option<DiskKind>,
    #[serde(flatten)]
    pub bytes: Disk,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Copies {
    pub to_device_bytes: u64,
    pub to_host_bytes: u64,
    pub on_device_bytes: u64,
    pub pageable_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Gpu {
    pub index: u32,
    pub utilization_percent: Option<f64>,
    pub shared: bool,
    pub energy_joules: Option<f64>,
    pub pcie_sent_bytes: Option<u64>,
    pub pcie_received_bytes: Option<u64>,
    pub nvlink_sent_bytes: Option<u64>,
    pub nvlink_received_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Launches {
    pub count: u64,
    pub graphs: u64,
    pub estimated: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Kernel {
    pub name: String,
    pub launches: u64,
    pub per_step: Option<f64>,
    pub per_token: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CallTimes {
    pub stream_sync_ns: u64,
    pub event_sync_ns: u64,
    pub device_sync_ns: u64,
    pub copy_ns: Option<u64>,
    pub allocation_ns: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Steps {
    pub count: u64,
    pub mean_ns: u64,
    pub p95_ns: Option<u64>,
    pub compute_ns: Option<u64>,
    pub gpu_wait_ns: Option<u64>,
    pub data_wait_ns: Option<u64>,
    pub collective_ns: Option<u64>,
    pub checkpoint_ns: Option<u64>,
    pub checkpoint_bytes: Option<u64>,
    pub other_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct FirstAndLast {
    /// `None`, as can be the last, for NaN or an infinity.
    pub first: Option<f64>,
    pub last: Option<f64>,
}
