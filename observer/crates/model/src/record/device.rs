//! Records from polling GPUs. Every reading is optional.

use serde::{Deserialize, Serialize};

use super::Pid;

/// On a host that has NVIDIA GPUs too, AMD's count from here.
pub const SECOND_VENDOR_INDEX: u32 = 100;
/// The MIG instances of GPU n count from n + 1 times this, in the order first seen.
pub const INDICES_PER_GPU: u32 = 1000;

/// A device by the number that its vendor's tools give it, such as `GPU 3`.
pub fn gpu_name(index: u32) -> String {
    match index {
        ..SECOND_VENDOR_INDEX => format!("GPU {index}"),
        SECOND_VENDOR_INDEX..INDICES_PER_GPU => format!("AMD GPU {}", index - SECOND_VENDOR_INDEX),
        _ => format!("GPU {} MIG {}", index / INDICES_PER_GPU - 1, index % INDICES_PER_GPU),
    }
}

/// A GPU or a MIG instance. Written before any record that uses its index, and again if more
/// becomes known of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// Unique in the session. For a whole GPU, its number in NVML or ROCm, but see
    /// [`SECOND_VENDOR_INDEX`] and [`INDICES_PER_GPU`]. Users are shown its [`gpu_name`].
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
pub enum Vendor {
    Nvidia,
    Amd,
}

/// The cheap readings, taken every interval.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceSample {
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

impl DeviceSample {
    /// The driver reserves some memory for itself, which is neither used nor free.
    pub fn usable_bytes(&self) -> Option<u64> {
        let usable = self.used_bytes?.saturating_add(self.free_bytes.or(self.total_bytes)?);
        Some(usable.min(self.total_bytes.unwrap_or(u64::MAX)))
    }
}

/// The costlier readings, taken about once a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceDetail {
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
pub enum ThrottleReason {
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
pub struct DeviceProcess {
    pub index: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<Pid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub used_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub utilization_percent: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceEvent {
    pub index: u32,
    pub kind: DeviceEventKind,
    /// The Xid number.
    pub code: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceEventKind {
    Xid,
    EccCorrected,
    EccUncorrected,
    Lost,
}

/// The Xids that a faulty or killed program causes on a healthy GPU, such as an illegal address.
/// NVIDIA's Kubernetes device plugin ignores the same ones in its health check.
const PROGRAM_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];

impl DeviceEventKind {
    /// Whether an event of this kind and Xid `code` is the program's error and not the GPU's.
    pub fn is_program_error(self, code: Option<u64>) -> bool {
        self == Self::Xid && code.is_some_and(|code| PROGRAM_XIDS.contains(&code))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_named_by_its_vendors_number() {
        let names = ["GPU 3", "AMD GPU 0", "AMD GPU 7", "GPU 0 MIG 0", "GPU 1 MIG 2"];
        assert_eq!([3, 100, 107, 1000, 2002].map(gpu_name), names);
    }
}
