//! Records from polling GPUs. Every reading is optional.

use serde::{Deserialize, Serialize};

use super::Pid;

/// A GPU or a MIG instance. Written before any record that uses its index, and again if more
/// becomes known of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Device {
    /// Unique in the session. For a whole NVIDIA GPU, its NVML index. AMD GPUs count from 100, in
    /// ROCm's order, and MIG instances from 1000.
    pub index: u32,
    pub vendor: Vendor,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub pci_bus_id: Option<String>,
    pub driver_version: Option<String>,
    /// For a MIG instance, the index of its GPU, whose figures include the instance's.
    pub parent: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Vendor {
    Nvidia,
    Amd,
}

/// The cheap readings, taken every interval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceSample {
    pub index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub utilization_percent: Option<u32>,
}

/// The costlier readings, taken about once a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceDetail {
    pub index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_mw: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_limit_mw: Option<u32>,
    /// Since observation began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub energy_mj: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature_c: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_temperature_c: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sm_clock_mhz: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_sm_clock_mhz: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_clock_mhz: Option<u32>,
    /// Why the clocks are held down. Empty when they are not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttle_reasons: Option<Vec<ThrottleReason>>,
    /// The share of time in which device memory was read or written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_busy_percent: Option<u32>,
    /// The share of multiprocessors that had work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sm_active_percent: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sm_occupancy_percent: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor_active_percent: Option<u32>,
    /// The share of the memory's bandwidth in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dram_active_percent: Option<u32>,
    /// The host's NUMA node that the device hangs on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub numa_node: Option<u32>,
    /// An idle link steps down to save power, so this is below the maximum without any fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_generation: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_pcie_generation: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_width: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_pcie_width: Option<u32>,
    /// From the device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_sent_bytes_per_second: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_received_bytes_per_second: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_replays: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pcie_errors: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvlinks: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_nvlinks: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvlink_sent_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvlink_received_bytes: Option<u64>,
    /// CRC errors, replays and recoveries, over all links.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nvlink_errors: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ecc_corrected: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ecc_uncorrected: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ThrottleReason {
    Idle,
    ApplicationClocks,
    /// Set on some idle GPUs too: believe it only when power is near its limit.
    PowerCap,
    HardwareSlowdown,
    SyncBoost,
    SoftwareThermal,
    HardwareThermal,
    PowerBrake,
    DisplayClocks,
}

/// One process's use of one device, as the driver sees it. Processes outside the session are
/// summed in one record without a pid. `used_bytes` is 0 once, when the process leaves the device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceProcess {
    pub index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<Pid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub utilization_percent: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceEvent {
    pub index: u32,
    pub kind: DeviceEventKind,
    /// The Xid number.
    pub code: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum DeviceEventKind {
    Xid,
    EccCorrected,
    EccUncorrected,
    Lost,
}
