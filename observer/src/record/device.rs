//! Records from polling GPUs. Every reading is optional.

use serde::{Deserialize, Serialize};

use super::Pid;

/// A GPU or a MIG instance. Written before any record that uses its index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Device {
    /// Unique in the session. For a whole NVIDIA GPU, its NVML index.
    pub index: u32,
    pub vendor: Vendor,
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub pci_bus_id: Option<String>,
    pub driver_version: Option<String>,
    /// For a MIG instance, the index of its GPU.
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
    pub used_bytes: Option<u64>,
    pub free_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    pub utilization_percent: Option<u32>,
}

/// The costlier readings, taken about once a second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceDetail {
    pub index: u32,
    pub power_mw: Option<u32>,
    /// Since observation began.
    pub energy_mj: Option<u64>,
    pub temperature_c: Option<u32>,
}

/// One process's use of one device, as the driver sees it. Processes outside the session are
/// summed in one record without a pid.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct DeviceProcess {
    pub index: u32,
    pub pid: Option<Pid>,
    pub used_bytes: Option<u64>,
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
