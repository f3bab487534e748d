//! Which AMD GPUs there are.

use std::path::{Path, PathBuf};

use observer_model::{Device, SECOND_VENDOR_INDEX, Vendor};

use crate::text;

const NVIDIA_PCI_VENDOR: &str = "0x10de";
/// How the PCI classes of display and 3D controllers start.
const GPU_PCI_CLASS: &str = "0x03";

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
        let first = if !cards.is_empty() && has_nvidia_gpu(root) { SECOND_VENDOR_INDEX } else { 0 };
        cards.into_iter().zip(first..).map(|(card, index)| Self { index, ..card }).collect()
    }

    pub fn describe(&self, root: &Path) -> Device {
        let value = |file| text::value::<String>(self.directory.join(file));
        Device {
            index: self.index,
            vendor: Vendor::Amd,
            // The form that ROCR_VISIBLE_DEVICES takes.
            uuid: value("unique_id").map(|id| format!("GPU-{id}")),
            name: value("product_name").map(|name| text::replace_controls(&name)),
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

/// The bus is asked first, since it answers at once, and also before the driver is loaded.
fn has_nvidia_gpu(root: &Path) -> bool {
    let mut bus =
        std::fs::read_dir(root.join("sys/bus/pci/devices")).into_iter().flatten().flatten();
    let is_on_bus = bus.any(|device| {
        text::read(device.path().join("vendor")).trim() == NVIDIA_PCI_VENDOR
            && text::read(device.path().join("class")).starts_with(GPU_PCI_CLASS)
    });
    is_on_bus || nvml_wrapper::Nvml::init().is_ok()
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
