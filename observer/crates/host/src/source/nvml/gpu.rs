//! What the lanes of one GPU share.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use nvml_wrapper::Device;

use crate::source::hub::lock;

/// A whole GPU or a MIG instance: what has a [`Device`](observer_model::Device) record.
pub(super) struct Unit {
    pub index: u32,
    pub device: Device<'static>,
    /// For a MIG instance, the id of its slice of the GPU.
    pub gpu_instance_id: Option<u32>,
}

pub(super) struct Gpu {
    pub whole: Arc<Unit>,
    pub numa_node: Option<u32>,
    instances: Mutex<Vec<Arc<Unit>>>,
}

impl Gpu {
    pub fn new(whole: Unit, numa_node: Option<u32>) -> Self {
        Self { whole: Arc::new(whole), numa_node, instances: Mutex::default() }
    }

    pub fn instances(&self) -> Vec<Arc<Unit>> {
        lock(&self.instances).clone()
    }

    pub fn set_instances(&self, instances: Vec<Arc<Unit>>) {
        *lock(&self.instances) = instances;
    }

    /// The whole GPU, then its instances.
    pub fn units(&self) -> Vec<Arc<Unit>> {
        [self.whole.clone()].into_iter().chain(self.instances()).collect()
    }
}

/// A lane's own state for each unit.
#[derive(Default)]
pub(super) struct PerUnit<T>(BTreeMap<u32, T>);

impl<T: Default> PerUnit<T> {
    /// The state of `unit`.
    pub fn of(&mut self, unit: &Unit) -> &mut T {
        self.0.entry(unit.index).or_default()
    }

    /// Gives up the state of all but `units`, with each one's index.
    pub fn others(&mut self, units: &[Arc<Unit>]) -> Vec<(u32, T)> {
        self.0.extract_if(.., |&index, _| units.iter().all(|unit| unit.index != index)).collect()
    }
}
