//! Which AMD GPUs there are.

use std::path::{Path, PathBuf};

use crate::record::{Device, Vendor};
use crate::source::text;

/// Above any NVML index, and known without waiting for NVML.
const FIRST_INDEX: u32 = 100;

#[derive(Clone)]
pub(super) struct Card {
    pub index: u32,
    /// `/sys/class/drm/cardN/device`.
    pub directory: PathBuf,
    pub pci_bus_id: String,
    /// What the compute driver calls it. A partitioned card has several.
    pub kfd_ids: Vec<u64>,
}

impl Card {
    /// In the order of the compute driver's nodes, which is the order of ROCm's ordinals.
    pub fn all(root: &Path) -> Vec<Self> {
        let drm = root.join("sys/class/drm");
        let nodes = kfd_nodes(root);
        let mut cards = Vec::new();
        for number in text::numbered(&drm, "card") {
            let directory = drm.join(format!("card{number}/device"));
            let uevent = text::read(directory.join("uevent"));
            let value = |key| uevent.lines().find_map(|line| line.strip_prefix(key));
            if let (Some("amdgpu"), Some(bus)) = (value("DRIVER="), value("PCI_SLOT_NAME=")) {
                let own = nodes.iter().filter(|(slot, _)| bus.starts_with(slot));
                let kfd_ids = own.map(|&(_, id)| id).collect();
                cards.push(Self { index: 0, directory, pci_bus_id: bus.into(), kfd_ids });
            }
        }
        cards.sort_by_key(|card| {
            nodes.iter().position(|(_, id)| card.kfd_ids.contains(id)).unwrap_or(usize::MAX)
        });
        cards.into_iter().zip(FIRST_INDEX..).map(|(card, index)| Self { index, ..card }).collect()
    }

    pub fn describe(&self, root: &Path) -> Device {
        let value = |file| text::value::<String>(self.directory.join(file));
        Device {
            index: self.index,
            vendor: Vendor::Amd,
            // The form that ROCR_VISIBLE_DEVICES takes.
            uuid: value("unique_id").map(|id| format!("GPU-{id}")),
            name: value("product_name").map(|name| text::printable(&name)),
            pci_bus_id: Some(self.pci_bus_id.clone()),
            driver_version: text::value(root.join("sys/module/amdgpu/version")),
            parent: None,
        }
    }

    /// Reading the sensors of a sleeping card fails, or on older kernels wakes it.
    pub fn is_asleep(&self) -> bool {
        text::read(self.directory.join("power/runtime_status")).trim() == "suspended"
    }
}

/// Each GPU node's PCI address, without the function that partitions differ in, and its id.
fn kfd_nodes(root: &Path) -> Vec<(String, u64)> {
    let nodes = root.join("sys/class/kfd/kfd/topology/nodes");
    let node = |number| {
        // CPUs are nodes too, with id 0.
        let id = text::value(nodes.join(format!("{number}/gpu_id"))).filter(|&id| id != 0)?;
        let properties = text::read(nodes.join(format!("{number}/properties")));
        let domain = text::field(&properties, "domain").unwrap_or(0);
        let location = text::field(&properties, "location_id")?;
        Some((
            format!("{domain:04x}:{:02x}:{:02x}.", location >> 8 & 0xff, location >> 3 & 0x1f),
            id,
        ))
    };
    text::numbered(&nodes, "").into_iter().filter_map(node).collect()
}
