//! From a process's own number for a GPU to the device that it means.

use std::collections::BTreeMap;

use super::{Api, Device, Vendor};

type Variables = BTreeMap<String, String>;

/// The device that a process with these environment `variables` calls `ordinal`. `None` when there
/// is none, or when it cannot be known: a wrong device is worse than no device.
pub(crate) fn device_for_ordinal<'a>(
    ordinal: u32,
    api: Api,
    variables: &Variables,
    devices: &'a [Device],
) -> Option<&'a Device> {
    match api {
        Api::CudaDriver | Api::CudaRuntime => cuda_device(ordinal as usize, variables, devices),
        Api::Hip => hip_device(ordinal as usize, variables, devices),
        Api::Torch | Api::Nccl | Api::Gloo => cuda_device(ordinal as usize, variables, devices)
            .or_else(|| hip_device(ordinal as usize, variables, devices)),
    }
}

fn cuda_device<'a>(
    ordinal: usize,
    variables: &Variables,
    devices: &'a [Device],
) -> Option<&'a Device> {
    let numbered = cuda_order(variables, devices).unwrap_or_default();
    let instances = |gpu: &Device| {
        let parent = Some(gpu.index);
        devices.iter().filter(move |device| device.parent == parent)
    };
    let device = match variables.get("CUDA_VISIBLE_DEVICES") {
        Some(list) => *select(list, |entry| match entry.strip_prefix("MIG-GPU-") {
            // The old form, `MIG-GPU-uuid/1/0`, names the instance by ids that we do not keep.
            Some(rest) => by_uuid(&format!("GPU-{}", rest.split('/').next()?), devices),
            None => by_number(entry, &numbered).or_else(|| by_uuid(entry, devices)),
        })
        .get(ordinal)?,
        // Once any GPU is partitioned, CUDA shows one instance and no whole GPU.
        None if numbered.iter().any(|gpu| instances(gpu).next().is_some()) => {
            let partitioned = numbered.iter().filter(|gpu| instances(gpu).next().is_some());
            *only(partitioned).filter(|_| ordinal == 0)?
        }
        None => *numbered.get(ordinal)?,
    };
    Some(only(instances(device)).unwrap_or(device))
}

/// The GPUs as CUDA numbers them before `CUDA_VISIBLE_DEVICES` applies, if that is certain.
fn cuda_order<'a>(variables: &Variables, devices: &'a [Device]) -> Option<Vec<&'a Device>> {
    let mut gpus = whole_gpus(Vendor::Nvidia, devices);
    let none_missing = gpus.iter().zip(0..).all(|(gpu, index)| gpu.index == index);
    if !none_missing {
        return None;
    }
    // A container numbers only the GPUs that it was given. When those are as many as we see, we
    // are inside it too, and the variable's numbers are not ours.
    if let Some(list) = variables.get("NVIDIA_VISIBLE_DEVICES")
        && list != "all"
        && list.split(',').count() != gpus.len()
    {
        gpus = select(list, |entry| by_number(entry, &gpus).or_else(|| by_uuid(entry, devices)));
        gpus.sort_by_key(|gpu| gpu.index);
    }
    if gpus.iter().all(|gpu| gpu.pci_bus_id.is_some()) {
        gpus.sort_by_key(|gpu| &gpu.pci_bus_id);
    }
    // The default is fastest first, by a rule that is not published. Ties go by bus.
    let by_bus = variables.get("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID");
    let alike = gpus.windows(2).all(|pair| pair[0].name.is_some() && pair[0].name == pair[1].name);
    (by_bus || alike).then_some(gpus)
}

/// ROCr filters first. HIP then numbers what is left, and takes CUDA's variable if its own is unset.
fn hip_device<'a>(
    ordinal: usize,
    variables: &Variables,
    devices: &'a [Device],
) -> Option<&'a Device> {
    let set = |name: &str| variables.get(name).filter(|list| !list.is_empty());
    let hip = set("HIP_VISIBLE_DEVICES").or_else(|| set("CUDA_VISIBLE_DEVICES"));
    let mut gpus = whole_gpus(Vendor::Amd, devices);
    for list in [variables.get("ROCR_VISIBLE_DEVICES"), hip].into_iter().flatten() {
        gpus = select(list, |entry| {
            by_number(entry, &gpus).or_else(|| by_uuid(entry, gpus.iter().copied()))
        });
    }
    gpus.get(ordinal).copied()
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
    use super::*;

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
        let variables = variables.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        (0..9).map_while(|n| Some(device_for_ordinal(n, api, &variables, devices)?.index)).collect()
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
}
