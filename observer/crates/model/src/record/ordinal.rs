//! From a process's own number for a GPU to the device that it means.
//!
//! Its variables give a first answer. They can be wrong: the process may have changed them, and
//! whoever started it may have hidden devices from it. So the driver's list of processes overrules them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Api, Body, Device, MemoryKind, Vendor};

type Variables = BTreeMap<String, String>;

/// Eight GPUs in seven MIG instances each.
const MAX_DEVICES: usize = 64;

/// What one process's records say about its ordinals.
#[derive(Clone, Debug, Default)]
pub struct Ordinals {
    /// Whose library it calls.
    vendor: Option<Vendor>,
    used: BTreeMap<u32, OrdinalUse>,
    /// The devices on which the driver has listed it, by index.
    listed: BTreeMap<u32, DriverListing>,
}

#[derive(Clone, Copy, Debug)]
struct OrdinalUse {
    first_ns: u64,
    has_tensors: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct DriverListing {
    last_ns: u64,
    peak_bytes: Option<u64>,
}

impl Ordinals {
    /// Takes any record of the process.
    pub fn push(&mut self, at_ns: u64, body: &Body) {
        match body {
            Body::Library(library) if library.api.is_gpu() => {
                self.vendor =
                    Some(if library.api == Api::Hip { Vendor::Amd } else { Vendor::Nvidia });
            }
            Body::Allocation(allocation) if allocation.kind != MemoryKind::Pinned => {
                self.note_use(at_ns, allocation.ordinal, false);
            }
            // Any other failed call may have left it with no context, which the driver would not list.
            Body::CallFailed(call) if call.requested_bytes.is_some() => {
                self.note_use(at_ns, call.ordinal, false);
            }
            Body::Memory(memory) => {
                for device in &memory.by_device {
                    self.note_use(at_ns, device.ordinal, false);
                }
            }
            Body::Allocator(allocator) => self.note_use(at_ns, allocator.ordinal, true),
            Body::DeviceProcess(process)
                if self.listed.len() < MAX_DEVICES || self.listed.contains_key(&process.index) =>
            {
                let listing = self.listed.entry(process.index).or_default();
                listing.last_ns = listing.last_ns.max(at_ns);
                listing.peak_bytes = listing.peak_bytes.max(process.used_bytes);
            }
            _ => {}
        }
    }

    fn note_use(&mut self, first_ns: u64, ordinal: Option<u32>, has_tensors: bool) {
        if let Some(ordinal) = ordinal.filter(|_| self.used.len() < MAX_DEVICES) {
            self.used.entry(ordinal).or_insert(OrdinalUse { first_ns, has_tensors }).has_tensors |=
                has_tensors;
        }
    }

    /// Those on which it has asked for memory.
    pub fn used(&self) -> impl Iterator<Item = u32> {
        self.used.keys().copied()
    }

    /// Known once its library is.
    pub fn vendor(&self) -> Option<Vendor> {
        self.vendor
    }

    /// The index of the device that the process calls `ordinal`. With no ordinal, that of the only
    /// device that it can mean. `None` when it cannot be known: a wrong device is worse than none.
    pub fn index(
        &self,
        ordinal: Option<u32>,
        variables: &Variables,
        devices: &[Device],
    ) -> Option<u32> {
        let (visible, listed) = (self.visible(variables, devices), self.listed(devices));
        let Some(ordinal) = self.ordinal(ordinal) else {
            let candidates = if listed.is_empty() { &visible } else { &listed };
            return only(candidates.iter().copied()).filter(|_| self.used.len() <= 1);
        };
        if !self.is_overruled(&visible, &listed) {
            return visible.get(ordinal as usize).copied();
        }
        // Where it holds the least, it has only a context. Launchers keep the order of the rest.
        let mut fullest = listed;
        fullest.sort_by_key(|index| Reverse(self.listed[index].peak_bytes));
        let fullest = fullest.get_mut(..self.used.len())?;
        fullest.sort_unstable();
        self.used
            .keys()
            .zip(fullest)
            .find(|ordinal_and_index| *ordinal_and_index.0 == ordinal)
            .map(|ordinal_and_index| *ordinal_and_index.1)
    }

    /// A context that is older than the attach has no ordinal, unless PyTorch uses just one.
    pub fn ordinal(&self, given: Option<u32>) -> Option<u32> {
        given.or_else(|| {
            only(self.used.iter().filter(|ordinal_and_use| ordinal_and_use.1.has_tensors))
                .map(|ordinal_and_use| *ordinal_and_use.0)
        })
    }

    /// The indices behind ordinals 0, 1, 2 and on, by the variables. Empty where they do not tell.
    pub fn visible(&self, variables: &Variables, devices: &[Device]) -> Vec<u32> {
        let visible = match self.vendor {
            Some(Vendor::Nvidia) => cuda_devices(variables, devices),
            None if devices.iter().any(|device| device.vendor == Vendor::Nvidia) => {
                cuda_devices(variables, devices)
            }
            _ => hip_devices(variables, devices),
        };
        // The driver lists a process on its MIG instance, and not on the whole GPU.
        let instance = |gpu: &Device| {
            let instances = devices.iter().filter(|device| device.parent == Some(gpu.index));
            only(instances.filter(|instance| self.listed.contains_key(&instance.index)))
                .map(|instance| instance.index)
        };
        visible.into_iter().map(|gpu| instance(gpu).unwrap_or(gpu.index)).collect()
    }

    /// Without another vendor's devices, on which it may draw.
    fn listed(&self, devices: &[Device]) -> Vec<u32> {
        let is_foreign = |index| {
            let is_other =
                |device: &Device| self.vendor.is_some_and(|vendor| vendor != device.vendor);
            devices.iter().any(|device| device.index == index && is_other(device))
        };
        self.listed.keys().copied().filter(|&index| !is_foreign(index)).collect()
    }

    /// Whether the driver misses the process where the variables put it, and has it elsewhere.
    fn is_overruled(&self, visible: &[u32], listed: &[u32]) -> bool {
        let by_variables = |ordinal: u32| visible.get(ordinal as usize);
        let mut unexplained = (listed.iter())
            .filter(|&index| self.used.keys().all(|&ordinal| by_variables(ordinal) != Some(index)));
        unexplained.any(|index| {
            self.used.iter().any(|(&ordinal, used)| {
                let is_missed =
                    by_variables(ordinal).is_none_or(|expected| !listed.contains(expected));
                // Many processes have a context on their first GPU before they turn to their own.
                let may_be_stray =
                    visible.first() == Some(index) && self.listed[index].last_ns < used.first_ns;
                is_missed && !may_be_stray
            })
        })
    }
}

fn cuda_devices<'a>(variables: &Variables, devices: &'a [Device]) -> Vec<&'a Device> {
    let numbered = cuda_order(variables, devices).unwrap_or_default();
    let instances = |gpu: &Device| {
        let parent = Some(gpu.index);
        devices.iter().filter(move |device| device.parent == parent)
    };
    let visible = match variables.get("CUDA_VISIBLE_DEVICES") {
        Some(list) => select(list, |entry| match entry.strip_prefix("MIG-GPU-") {
            // The old form, `MIG-GPU-uuid/1/0`, names the instance by ids that we do not keep.
            Some(rest) => by_uuid(&format!("GPU-{}", rest.split('/').next()?), devices),
            None => by_number(entry, &numbered).or_else(|| by_uuid(entry, devices)),
        }),
        // Once any GPU is partitioned, CUDA shows one instance and no whole GPU.
        None if numbered.iter().any(|gpu| instances(gpu).next().is_some()) => {
            let partitioned = numbered.into_iter().filter(|gpu| instances(gpu).next().is_some());
            Vec::from_iter(only(partitioned))
        }
        None => numbered,
    };
    visible.into_iter().map(|device| only(instances(device)).unwrap_or(device)).collect()
}

/// The GPUs as CUDA numbers them before `CUDA_VISIBLE_DEVICES` applies, if that is certain.
fn cuda_order<'a>(variables: &Variables, devices: &'a [Device]) -> Option<Vec<&'a Device>> {
    let mut gpus = whole_gpus(Vendor::Nvidia, devices);
    let none_missing = gpus.iter().zip(0..).all(|(gpu, index)| gpu.index == index);
    if !none_missing {
        return None;
    }
    gpus = granted(gpus, variables, devices);
    if gpus.iter().all(|gpu| gpu.pci_bus_id.is_some()) {
        gpus.sort_by_key(|gpu| &gpu.pci_bus_id);
    }
    // The default is fastest first, by a rule that is not published. Ties go by bus.
    let by_bus = variables.get("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    let alike = gpus.windows(2).all(|pair| pair[0].name.is_some() && pair[0].name == pair[1].name);
    (by_bus || alike).then_some(gpus)
}

/// ROCr filters first. HIP then numbers what is left, and takes CUDA's variable if its own is unset.
fn hip_devices<'a>(variables: &Variables, devices: &'a [Device]) -> Vec<&'a Device> {
    let set = |name: &str| variables.get(name).filter(|list| !list.is_empty());
    let hip = set("HIP_VISIBLE_DEVICES").or_else(|| set("CUDA_VISIBLE_DEVICES"));
    let mut gpus = granted(whole_gpus(Vendor::Amd, devices), variables, devices);
    for list in [variables.get("ROCR_VISIBLE_DEVICES"), hip].into_iter().flatten() {
        gpus = select(list, |entry| {
            by_number(entry, &gpus).or_else(|| by_uuid(entry, gpus.iter().copied()))
        });
    }
    gpus
}

/// Those of `gpus` that Slurm or a container lets the process open, which it numbers from 0.
fn granted<'a>(
    gpus: Vec<&'a Device>,
    variables: &Variables,
    devices: &'a [Device],
) -> Vec<&'a Device> {
    let get = |name: &str| variables.get(name).map(String::as_str);
    // Where Slurm does not constrain devices, it names the job's GPUs by the host's numbers.
    let is_constrained = |granted: &&str| {
        let chosen = get("ROCR_VISIBLE_DEVICES").or(get("CUDA_VISIBLE_DEVICES"));
        chosen.is_none_or(|list| {
            list.split(',').any(|number| granted.split(',').all(|allowed| allowed != number))
        })
    };
    let slurm = get("SLURM_STEP_GPUS").or(get("SLURM_JOB_GPUS")).filter(is_constrained);
    let is_nvidia = gpus.iter().all(|gpu| gpu.vendor == Vendor::Nvidia);
    let container = get("NVIDIA_VISIBLE_DEVICES").filter(|&list| is_nvidia && list != "all");
    // When they are as many as we see, we are inside too, and the list's numbers are not ours.
    let Some(list) = slurm.or(container).filter(|list| list.split(',').count() != gpus.len())
    else {
        return gpus;
    };
    let mut granted =
        select(list, |entry| by_number(entry, &gpus).or_else(|| by_uuid(entry, devices)));
    granted.sort_by_key(|gpu| gpu.index);
    granted
}

fn whole_gpus(vendor: Vendor, devices: &[Device]) -> Vec<&Device> {
    let mut gpus: Vec<_> =
        devices.iter().filter(|gpu| gpu.vendor == vendor && gpu.parent.is_none()).collect();
    gpus.sort_by_key(|gpu| gpu.index);
    gpus
}

/// The devices that a list names, up to its first invalid or repeated entry.
fn select<'a>(list: &str, find: impl Fn(&str) -> Option<&'a Device>) -> Vec<&'a Device> {
    let mut selected = Vec::new();
    for entry in list.split(',') {
        match find(entry.trim()) {
            Some(device) if !selected.contains(&device) => selected.push(device),
            _ => break,
        }
    }
    selected
}

fn by_number<'a>(entry: &str, gpus: &[&'a Device]) -> Option<&'a Device> {
    gpus.get(entry.parse::<usize>().ok()?).copied()
}

/// Any prefix will do that fits one device alone.
fn by_uuid<'a>(prefix: &str, devices: impl IntoIterator<Item = &'a Device>) -> Option<&'a Device> {
    if !prefix.starts_with("GPU-") && !prefix.starts_with("MIG-") {
        return None;
    }
    only(devices.into_iter().filter(|device| {
        let start = device.uuid.as_ref().and_then(|uuid| uuid.get(..prefix.len()));
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    }))
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Allocator, DeviceProcess};

    fn gpu(index: u32, name: &str, uuid: &str) -> Device {
        Device {
            index,
            vendor: if name.starts_with("MI3") { Vendor::Amd } else { Vendor::Nvidia },
            uuid: Some(uuid.into()),
            name: Some(name.into()),
            pci_bus_id: Some(format!("0000:{index:02x}:00.0")),
            driver_version: None,
            parent: None,
        }
    }

    fn three_alike() -> Vec<Device> {
        vec![gpu(2, "H100", "GPU-bb"), gpu(0, "H100", "GPU-a0"), gpu(1, "H100", "GPU-a1")]
    }

    /// The indices behind ordinals 0, 1, 2 and on, as far as they are known.
    fn seen(api: Api, variables: &[(&str, &str)], devices: &[Device]) -> Vec<u32> {
        let variables =
            variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let vendor = Some(if api == Api::Hip { Vendor::Amd } else { Vendor::Nvidia });
        let ordinals = Ordinals { vendor, ..Ordinals::default() };
        (0..9).map_while(|n| ordinals.index(Some(n), &variables, devices)).collect()
    }

    fn visible(list: &str, devices: &[Device]) -> Vec<u32> {
        seen(Api::CudaDriver, &[("CUDA_VISIBLE_DEVICES", list)], devices)
    }

    #[test]
    fn visible_devices_reorder_by_number_or_uuid_prefix() {
        assert_eq!(seen(Api::CudaRuntime, &[], &three_alike()), [0, 1, 2]);
        assert_eq!(visible("2, 0", &three_alike()), [2, 0]);
        assert_eq!(visible("GPU-B,GPU-a1", &three_alike()), [2, 1]);
    }

    #[test]
    fn a_list_ends_at_its_first_invalid_entry() {
        for list in ["1,-1,0", "1,7,0", "1,1,0", "1,GPU-a,0", "1,,0", "1,é,0"] {
            assert_eq!(visible(list, &three_alike()), [1], "{list}");
        }
        assert!(visible("", &three_alike()).is_empty());
    }

    #[test]
    fn unlike_gpus_have_a_known_order_only_by_bus_or_uuid() {
        let devices = [gpu(0, "T4", "GPU-a"), gpu(1, "H100", "GPU-b")];
        assert!(seen(Api::CudaDriver, &[], &devices).is_empty());
        assert!(visible("0", &devices).is_empty());
        assert_eq!(visible("GPU-b", &devices), [1]);
        assert_eq!(seen(Api::CudaDriver, &[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")], &devices), [0, 1]);
    }

    #[test]
    fn a_gpu_that_never_answered_makes_numbers_unknown() {
        assert!(visible("0", &[gpu(1, "H100", "GPU-b")]).is_empty());
    }

    #[test]
    fn a_container_numbers_only_its_own_gpus() {
        let given = |list| [("NVIDIA_VISIBLE_DEVICES", list)];
        assert_eq!(seen(Api::CudaDriver, &given("GPU-bb,1"), &three_alike()), [1, 2]);
        assert_eq!(seen(Api::CudaDriver, &given("5,6,7"), &three_alike()), [0, 1, 2]);
        assert!(seen(Api::CudaDriver, &given("void"), &three_alike()).is_empty());
    }

    #[test]
    fn a_mig_instance_is_named_when_certain_and_else_its_gpu() {
        let instance = |index, uuid| Device { parent: Some(1), ..gpu(index, "1g", uuid) };
        let mut devices = three_alike();
        devices.push(instance(2000, "MIG-c"));
        assert_eq!(seen(Api::CudaDriver, &[], &devices), [2000]);
        devices.push(instance(2001, "MIG-d"));
        assert_eq!(visible("MIG-d", &devices), [2001]);
        assert_eq!(visible("MIG-GPU-a1/1/0", &devices), [1]);
        assert_eq!(seen(Api::CudaDriver, &[], &devices), [1]);
    }

    #[test]
    fn hip_numbers_what_rocr_left() {
        let mut devices = three_alike();
        devices.extend((0..3).map(|n| gpu(100 + n, "MI300X", &format!("GPU-f{n}"))));
        let rocr = ("ROCR_VISIBLE_DEVICES", "GPU-f2,1");
        assert_eq!(seen(Api::Hip, &[], &devices), [100, 101, 102]);
        assert_eq!(seen(Api::Hip, &[rocr], &devices), [102, 101]);
        assert_eq!(seen(Api::Hip, &[rocr, ("HIP_VISIBLE_DEVICES", "1")], &devices), [101]);
        assert_eq!(seen(Api::Hip, &[("CUDA_VISIBLE_DEVICES", "2")], &devices), [102]);
    }

    #[test]
    fn slurm_numbers_a_jobs_gpus_from_zero_only_where_it_hides_the_others() {
        let seen = |granted, chosen| {
            let variables = [("SLURM_STEP_GPUS", granted), ("CUDA_VISIBLE_DEVICES", chosen)];
            seen(Api::CudaDriver, &variables, &three_alike())
        };
        assert_eq!(seen("1", "0"), [1]);
        assert_eq!(seen("1,2", "0,1"), [1, 2]);
        assert_eq!(seen("1,2", "1,2"), [1, 2]);
        assert_eq!(seen("4,5,6", "0,1,2"), [0, 1, 2], "the observer is inside the job");
    }

    /// A process that uses these ordinals at time 10, and is listed with these bytes at `listed_ns`.
    fn process(used: &[u32], listed: &[(u32, u64)], listed_ns: u64) -> Ordinals {
        let mut ordinals = Ordinals::default();
        for &ordinal in used {
            let allocator = Allocator { ordinal: Some(ordinal), ..Default::default() };
            ordinals.push(10, &Body::Allocator(allocator.into()));
        }
        for &(index, bytes) in listed {
            let usage = DeviceProcess { index, used_bytes: Some(bytes), ..Default::default() };
            ordinals.push(listed_ns, &Body::DeviceProcess(usage));
        }
        ordinals
    }

    fn indices(process: &Ordinals, devices: &[Device]) -> Vec<Option<u32>> {
        process
            .used
            .keys()
            .map(|&ordinal| process.index(Some(ordinal), &[].into(), devices))
            .collect()
    }

    #[test]
    fn the_drivers_list_overrules_the_variables() {
        let found = |used, listed, ns| indices(&process(used, listed, ns), &three_alike());
        assert_eq!(found(&[0], &[(1, 9)], 5), [Some(1)]);
        assert_eq!(found(&[0, 1], &[(1, 9), (2, 9)], 20), [Some(1), Some(2)]);
        assert_eq!(found(&[0], &[(1, 1), (2, 9)], 20), [Some(2)], "one has only a context");
        assert_eq!(found(&[0, 1], &[(2, 9)], 20), [None, None], "one is not listed yet");
        assert_eq!(process(&[], &[(2, 9)], 5).index(None, &[].into(), &three_alike()), Some(2));
    }

    #[test]
    fn neither_a_stray_context_nor_a_late_list_overrules_them() {
        let found = |used, listed, ns| indices(&process(used, listed, ns), &three_alike());
        assert_eq!(found(&[2], &[(0, 1)], 5), [Some(2)]);
        assert_eq!(found(&[2], &[(0, 9), (2, 1)], 20), [Some(2)]);
        assert_eq!(found(&[0, 1], &[(1, 9)], 20), [Some(0), Some(1)]);
    }

    #[test]
    fn the_drivers_list_tells_which_mig_instance() {
        let instance = |index, uuid| Device { parent: Some(1), ..gpu(index, "1g", uuid) };
        let devices = [three_alike(), vec![instance(2000, "MIG-c"), instance(2001, "MIG-d")]];
        assert_eq!(indices(&process(&[0], &[(2001, 9)], 5), &devices.concat()), [Some(2001)]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        #[test]
        fn no_two_ordinals_mean_one_device(
            variables in prop::collection::btree_map(
                "(CUDA|NVIDIA)_VISIBLE_DEVICES|SLURM_JOB_GPUS",
                "(([0-3]|-1|GPU-[ab][01]?|é|),){0,3}[0-3]",
                0..3,
            ),
            used in prop::collection::vec(0..4u32, 0..4),
            listed in prop::collection::vec((0..3u32, 1..9u64), 0..4),
        ) {
            let (process, devices) = (process(&used, &listed, 20), three_alike());
            let found = Vec::from_iter((0..5).filter_map(|ordinal| process.index(Some(ordinal), &variables, &devices)));
            prop_assert_eq!(std::collections::BTreeSet::from_iter(&found).len(), found.len());
        }
    }
}
