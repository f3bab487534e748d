//! The calls that `nvml-wrapper` lacks, or makes only under a name that some drivers lack.
//!
//! A device's handle is valid for as long as the library is loaded, which is for ever.

use std::mem::size_of;

use nvml_wrapper::enum_wrappers::device::TemperatureSensor;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, EventSet, Nvml};
use nvml_wrapper_sys::bindings::*;

type Result<T> = std::result::Result<T, NvmlError>;

/// Room for a first try. With it, one call is enough where the wrapper makes two.
const USUAL_PROCESSES: u32 = 64;

/// Far more contexts than a GPU can hold.
const MAX_PROCESSES: u32 = 1 << 14;

/// Whether this library lacks the function, or this version of it.
pub(super) fn is_missing(error: &NvmlError) -> bool {
    const WRONG_VERSION: u32 = nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, UnexpectedVariant};
    matches!(error, FailedToLoadSymbol(_) | FunctionNotFound | UnexpectedVariant(WRONG_VERSION))
}

trait Fallback<T> {
    fn if_missing(self, other: impl FnOnce() -> Result<T>) -> Result<T>;
}

impl<T> Fallback<T> for Result<T> {
    fn if_missing(self, other: impl FnOnce() -> Result<T>) -> Result<T> {
        self.or_else(|error| if is_missing(&error) { other() } else { Err(error) })
    }
}

/// The signature of the many functions that say one thing about a device.
type Getter<T> = unsafe extern "C" fn(nvmlDevice_t, *mut T) -> nvmlReturn_t;

fn get<T>(device: &Device, getter: &Getter<T>, mut value: T) -> Result<T> {
    // SAFETY: the handle is valid, and the function writes no more than one `T`.
    nvml_try(unsafe { getter(device.handle(), &mut value) })?;
    Ok(value)
}

/// Before driver 510, `used` includes what the driver keeps for itself.
pub(super) fn memory(device: &Device) -> Result<nvmlMemory_t> {
    let memory = device.memory_info();
    memory.map(|v2| nvmlMemory_t { total: v2.total, free: v2.free, used: v2.used }).if_missing(
        || {
            let getter = nvml_sym(device.nvml().lib().nvmlDeviceGetMemoryInfo.as_ref())?;
            get(device, getter, nvmlMemory_t { total: 0, free: 0, used: 0 })
        },
    )
}

/// As sysfs spells it.
pub(super) fn pci_bus_id(device: &Device) -> Result<String> {
    let lib = device.nvml().lib();
    let getter = nvml_sym(lib.nvmlDeviceGetPciInfo_v3.as_ref())
        .if_missing(|| nvml_sym(lib.nvmlDeviceGetPciInfo_v2.as_ref()))?;
    // SAFETY: it holds only integers. Both versions begin alike, and this is the longer.
    let pci = get(device, getter, unsafe { std::mem::zeroed::<nvmlPciInfo_t>() })?;
    Ok(format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device))
}

pub(super) fn gpu_instance_id(device: &Device) -> Result<u32> {
    get(device, nvml_sym(device.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref())?, 0)
}

pub(super) fn throttle_bits(device: &Device) -> Result<u64> {
    let lib = device.nvml().lib();
    let getter = nvml_sym(lib.nvmlDeviceGetCurrentClocksEventReasons.as_ref())
        .if_missing(|| nvml_sym(lib.nvmlDeviceGetCurrentClocksThrottleReasons.as_ref()))?;
    get(device, getter, 0)
}

/// The wrapper's function is deprecated since CUDA 13.
pub(super) fn temperature_c(device: &Device) -> Result<u32> {
    device.temperature(TemperatureSensor::Gpu).if_missing(|| {
        let getter = nvml_sym(device.nvml().lib().nvmlDeviceGetTemperatureV.as_ref())?;
        let request = nvmlTemperature_v1_t {
            version: size_of::<nvmlTemperature_v1_t>() as u32 | 1 << 24,
            sensorType: TemperatureSensor::Gpu.as_c(),
            temperature: 0,
        };
        get(device, getter, request)?.temperature.try_into().map_err(|_| NvmlError::NoData)
    })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ProcessList {
    Compute,
    Graphics,
    Mps,
}

/// Each process's pid, and its memory if the driver knows it.
pub(super) fn processes(device: &Device, list: ProcessList) -> Result<Vec<(u32, Option<u64>)>> {
    let lib = device.nvml().lib();
    let (v3, v2, v1) = match list {
        ProcessList::Compute => (
            &lib.nvmlDeviceGetComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetComputeRunningProcesses,
        ),
        ProcessList::Graphics => (
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v3,
            &lib.nvmlDeviceGetGraphicsRunningProcesses_v2,
            &lib.nvmlDeviceGetGraphicsRunningProcesses,
        ),
        ProcessList::Mps => (
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses_v2,
            &lib.nvmlDeviceGetMPSComputeRunningProcesses,
        ),
    };
    let entry = |pid, bytes| (pid, Some(bytes).filter(|&bytes| bytes != u64::MAX));
    let with_instances = |lister: &std::result::Result<_, _>| {
        let blank = nvmlProcessInfo_v2_t {
            pid: 0,
            usedGpuMemory: 0,
            gpuInstanceId: 0,
            computeInstanceId: 0,
        };
        let all = list_all(device, nvml_sym(lister.as_ref())?, blank)?;
        Ok(all.iter().map(|process| entry(process.pid, process.usedGpuMemory)).collect())
    };
    with_instances(v3).if_missing(|| with_instances(v2)).if_missing(|| {
        let blank = nvmlProcessInfo_v1_t { pid: 0, usedGpuMemory: 0 };
        let all = list_all(device, nvml_sym(v1.as_ref())?, blank)?;
        Ok(all.iter().map(|process| entry(process.pid, process.usedGpuMemory)).collect())
    })
}

type Lister<T> = unsafe extern "C" fn(nvmlDevice_t, *mut u32, *mut T) -> nvmlReturn_t;

fn list_all<T: Copy>(device: &Device, lister: &Lister<T>, blank: T) -> Result<Vec<T>> {
    let mut room = USUAL_PROCESSES;
    loop {
        let (mut entries, mut count) = (vec![blank; room as usize], room);
        // SAFETY: the handle is valid, and the function writes no more than `count` entries.
        match nvml_try(unsafe { lister(device.handle(), &mut count, entries.as_mut_ptr()) }) {
            Err(NvmlError::InsufficientSize(_)) if room < MAX_PROCESSES => {
                room = count.max(room).saturating_mul(2).min(MAX_PROCESSES);
            }
            result => {
                entries.truncate(count as usize);
                return result.map(|()| entries);
            }
        }
    }
}

/// One of NVML's numbered figures. The wrapper cannot give a scope, which chooses the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NvmlField {
    /// Below 251: those above were renumbered in driver 580.
    pub id: u32,
    pub scope: u32,
}

impl NvmlField {
    pub fn of(id: u32) -> Self {
        Self { id, scope: 0 }
    }
}

pub(super) fn field(device: &Device, id: u32) -> Result<u64> {
    fields(device, &[NvmlField::of(id)])?.pop().unwrap_or(Err(NvmlError::NoData))
}

/// One result for each of `fields`.
pub(super) fn fields(device: &Device, fields: &[NvmlField]) -> Result<Vec<Result<u64>>> {
    let getter = nvml_sym(device.nvml().lib().nvmlDeviceGetFieldValues.as_ref())?;
    let request = |field: &NvmlField| nvmlFieldValue_t {
        fieldId: field.id,
        scopeId: field.scope,
        timestamp: 0,
        latencyUsec: 0,
        valueType: 0,
        nvmlReturn: nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED,
        value: nvmlValue_t { ullVal: 0 },
    };
    let mut values: Vec<_> = fields.iter().map(request).collect();
    // SAFETY: the handle is valid, and the count is that of the array.
    nvml_try(unsafe { getter(device.handle(), values.len() as i32, values.as_mut_ptr()) })?;
    let number = |value: &nvmlFieldValue_t| {
        nvml_try(value.nvmlReturn)?;
        // SAFETY: all eight bytes of the union were set above, and any bits are an integer.
        let (narrow, wide) = unsafe { (value.value.uiVal, value.value.ullVal) };
        const UINT: u32 = nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT;
        const ULONG: u32 = nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG;
        const ULONG_LONG: u32 = nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        match value.valueType {
            UINT => Ok(narrow.into()),
            ULONG | ULONG_LONG => Ok(wide),
            _ => Err(NvmlError::NoData),
        }
    };
    Ok(values.iter().map(number).collect())
}

/// The next event in `set`, without waiting for one.
pub(super) fn next_event(nvml: &Nvml, set: &EventSet) -> Result<Option<nvmlEventData_t>> {
    let wait = nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())
        .if_missing(|| nvml_sym(nvml.lib().nvmlEventSetWait.as_ref()))?;
    // SAFETY: it holds integers and a raw pointer. Both versions begin alike, and this is the longer.
    let mut event = unsafe { std::mem::zeroed::<nvmlEventData_t>() };
    // SAFETY: the set is alive, and the function writes no more than one event.
    match nvml_try(unsafe { wait(set.handle(), &mut event, 0) }) {
        Err(NvmlError::Timeout) => Ok(None),
        result => result.map(|()| Some(event)),
    }
}
