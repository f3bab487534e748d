//! The lane that says what one GPU is and how it is partitioned, and starts its other lanes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use observer_model::{Body, Device, INDICES_PER_GPU, Vendor};

use super::calls::Calls;
use super::detail::Detail;
use super::events::Events;
use super::gpu::{Gpu, Unit};
use super::memory::Memory;
use super::processes::Processes;
use super::raw;
use crate::source::health::Condition;
use crate::source::lane::{Next, Outcome, Poll, Source};
use crate::source::{lane, text};

/// A GPU is partitioned between jobs, not during one.
const PERIOD: Duration = Duration::from_secs(10);

/// No GPU has more than 7.
const MAX_INSTANCES: u32 = 64;

pub(super) struct Inventory {
    nvml: &'static Nvml,
    calls: Calls,
    gpu: Option<Arc<Gpu>>,
    /// As last told.
    record: Device,
    /// Every instance so far, by UUID, or by slot if it gave none.
    instance_indices: BTreeMap<String, u32>,
}

impl Inventory {
    pub fn new(nvml: &'static Nvml, index: u32) -> Self {
        let (uuid, name, pci_bus_id, driver_version, parent) = Default::default();
        let vendor = Vendor::Nvidia;
        let record = Device { index, vendor, uuid, name, pci_bus_id, driver_version, parent };
        let instance_indices = BTreeMap::new();
        Self { nvml, calls: Calls::new(index), gpu: None, record, instance_indices }
    }

    fn open(&mut self, poll: &Poll) -> Result<(), NvmlError> {
        let index = self.record.index;
        let device = self.nvml.device_by_index(index)?;
        self.describe(&device);
        poll.hub.emit(Body::Device(Box::new(self.record.clone())));
        let bus = self.record.pci_bus_id.as_ref();
        let node = bus.and_then(|bus| text::value(format!("/sys/bus/pci/devices/{bus}/numa_node")));
        let gpu = Arc::new(Gpu::new(Unit { index, device, gpu_instance_id: None }, node));
        self.find_instances(poll, &gpu);
        lane::spawn(poll.hub, Memory::new(gpu.clone(), self.calls.sibling()));
        lane::spawn(poll.hub, Detail::new(gpu.clone(), self.calls.sibling()));
        lane::spawn(poll.hub, Processes::new(gpu.clone(), self.calls.sibling()));
        lane::spawn(poll.hub, Events::new(gpu.clone(), self.calls.sibling()));
        self.gpu = Some(gpu);
        Ok(())
    }

    /// Fills in what is still unknown, and returns whether there was any.
    fn describe(&mut self, device: &nvml_wrapper::Device) -> bool {
        let mut has_learned = false;
        let mut learn = |field: &mut Option<String>, read: &dyn Fn() -> Result<String, _>| {
            if field.is_none() {
                *field = read().ok().map(|value: String| text::printable(&value));
                has_learned |= field.is_some();
            }
        };
        learn(&mut self.record.uuid, &|| device.uuid());
        learn(&mut self.record.name, &|| device.name());
        learn(&mut self.record.pci_bus_id, &|| raw::pci_bus_id(device));
        learn(&mut self.record.driver_version, &|| self.nvml.sys_driver_version());
        has_learned
    }

    /// After a failure, the instances stay as they were.
    fn find_instances(&mut self, poll: &Poll, gpu: &Gpu) -> Option<()> {
        let whole = &gpu.whole.device;
        let is_partitioned = whole.mig_mode().ok()?.current != 0;
        let slots = if is_partitioned { whole.mig_device_count().ok()? } else { 0 };
        let mut instances = Vec::new();
        for slot in 0..slots.min(MAX_INSTANCES) {
            let device = match whole.mig_device_by_index(slot) {
                Err(NvmlError::NotFound | NvmlError::NoPermission) => continue,
                result => result.ok()?,
            };
            if let Some(index) = self.index_of(poll, slot, &device) {
                let gpu_instance_id = raw::gpu_instance_id(&device).ok();
                instances.push(Arc::new(Unit { index, device, gpu_instance_id }));
            }
        }
        gpu.set_instances(instances);
        Some(())
    }

    /// Tells the session of an instance that is new.
    fn index_of(&mut self, poll: &Poll, slot: u32, device: &nvml_wrapper::Device) -> Option<u32> {
        let uuid = device.uuid().ok().map(|uuid| text::printable(&uuid));
        let key = uuid.clone().unwrap_or_else(|| slot.to_string());
        if let Some(&index) = self.instance_indices.get(&key) {
            return Some(index);
        }
        let seen = Some(self.instance_indices.len() as u32).filter(|&n| n < INDICES_PER_GPU)?;
        let index = (self.record.index + 1) * INDICES_PER_GPU + seen;
        self.instance_indices.insert(key, index);
        let name = device.name().ok().map(|name| text::printable(&name));
        let parent = Some(self.record.index);
        let record = Device { index, uuid, name, parent, ..self.record.clone() };
        poll.hub.emit(Body::Device(Box::new(record)));
        Some(index)
    }
}

impl Source for Inventory {
    const NAME: &'static str = super::NAME;
    /// The first call may have to wake the GPU.
    const PATIENCE: Duration = Duration::from_secs(15);

    fn subject(&self) -> String {
        format!("GPU {}", self.record.index)
    }

    fn poll(&mut self, poll: &Poll) -> Outcome {
        match self.gpu.clone() {
            Some(_) if poll.is_last => {}
            Some(gpu) => {
                if self.describe(&gpu.whole.device) {
                    poll.hub.emit(Body::Device(Box::new(self.record.clone())));
                }
                self.find_instances(poll, &gpu);
            }
            None => {
                if let Err(error) = self.open(poll) {
                    let cause = format!("cannot open GPU {}: {error}", self.record.index);
                    let next = Next::Tick(poll.hub.slow_interval());
                    return Outcome::new(Condition::failed(cause), next);
                }
            }
        }
        Outcome::new(None, Next::Tick(PERIOD.max(poll.hub.interval)))
    }
}
