//! How full the devices, the host and the cgroups were over time, whoever filled them.

use std::collections::BTreeMap;
use std::path::Path;

use observer_model::text::clipped;
use observer_model::{Body, CgroupSample, DeviceProcess, Pid, Record};

use crate::curve::{Curve, Curves};
use crate::numbers::total;

/// As many as the summary lists.
const DEVICES: usize = 256;
const CGROUPS: usize = 64;

/// How full the GPUs, the host and the cgroups were over time.
#[derive(Debug, Default)]
pub(crate) struct CapacityHistory {
    /// Used bytes, by device index.
    pub devices: Curves<u32, DEVICES>,
    /// What can be used of each: its size, less what the driver reserves for itself.
    usable_bytes: BTreeMap<u32, u64>,
    /// The part that processes outside the session hold.
    pub outsiders: Curves<u32, DEVICES>,
    /// Available bytes.
    pub host: Curve,
    cgroups: BTreeMap<String, CgroupCapacity>,
}

#[derive(Debug, Default)]
struct CgroupCapacity {
    /// The last few that were seen in it.
    pids: Vec<Pid>,
    is_ancestor: bool,
    /// Its limit, less what the kernel cannot drop. Empty without a limit.
    left: Curve,
}

impl CapacityHistory {
    pub fn push(&mut self, record: &Record) {
        let (curve, bytes) = match &record.body {
            Body::DeviceSample(sample) => {
                let curve = self.devices.entry(sample.index);
                let usable = sample.usable_bytes().filter(|_| curve.is_some());
                self.usable_bytes.extend(usable.map(|bytes| (sample.index, bytes)));
                (curve, sample.used_bytes)
            }
            Body::DeviceProcess(DeviceProcess { pid: None, index, used_bytes, .. }) => {
                (self.outsiders.entry(*index), *used_bytes)
            }
            Body::HostSample(sample) => (Some(&mut self.host), sample.memory_available_bytes),
            Body::CgroupSample(sample) => (self.cgroup(sample), left_in(sample)),
            _ => return,
        };
        if let Some((curve, bytes)) = curve.zip(bytes) {
            curve.add(record.timestamp_ns, bytes);
        }
    }

    fn cgroup(&mut self, sample: &CgroupSample) -> Option<&mut Curve> {
        let path = clipped(&sample.path);
        if self.cgroups.len() >= CGROUPS && !self.cgroups.contains_key(&path) {
            return None;
        }
        let cgroup = self.cgroups.entry(path).or_default();
        cgroup.is_ancestor = sample.ancestor;
        if !sample.pids.is_empty() {
            cgroup.pids.clone_from(&sample.pids);
        }
        Some(&mut cgroup.left)
    }

    /// The least memory that was free on a device in that time.
    pub fn left_on_device(&self, index: u32, from_ns: u64, to_ns: u64) -> Option<u64> {
        let used = self.devices.get(index)?.ceiling(from_ns, to_ns)?;
        Some(self.usable_bytes.get(&index)?.saturating_sub(used))
    }

    /// The least host memory that was left for `pid` in that time, under the tightest limit.
    pub fn left_on_host(&self, pid: Pid, from_ns: u64, to_ns: u64) -> Option<u64> {
        let homes = || self.cgroups.iter().filter(|(_, cgroup)| !cgroup.is_ancestor);
        // A record lists only a few processes, but most jobs have a single cgroup.
        let is_single = homes().count() == 1;
        let holds = |path: &str| {
            homes().any(|(home, cgroup)| {
                (is_single || cgroup.pids.contains(&pid)) && Path::new(home).starts_with(path)
            })
        };
        let limits =
            self.cgroups.iter().filter(|(path, _)| holds(path)).map(|(_, cgroup)| &cgroup.left);
        limits.chain([&self.host]).filter_map(|left| left.floor(from_ns, to_ns)).min()
    }
}

fn left_in(sample: &CgroupSample) -> Option<u64> {
    let held = total([sample.anonymous_bytes?, sample.shared_bytes.unwrap_or(0)]);
    Some(sample.memory_limit_bytes?.saturating_sub(held))
}

#[cfg(test)]
mod tests {
    use observer_model::{Body, DeviceSample};

    use crate::fixture::{MIB, RecordStream};
    use crate::summary::FindingKind;

    #[test]
    fn a_forecast_does_not_count_on_what_the_driver_reserves() {
        let seconds_left = |reserved: u64| {
            let mut stream = RecordStream::on_gpu(true);
            for used in 1..900 {
                let [used_bytes, free_bytes, total_bytes] =
                    [used, 2000 - reserved - used, 2000].map(|mib| Some(mib * MIB));
                let sample =
                    DeviceSample { used_bytes, free_bytes, total_bytes, ..Default::default() };
                stream
                    .wait_seconds(1)
                    .device_memory(1, used * MIB)
                    .add(Body::DeviceSample(sample.into()));
            }
            stream.finding(FindingKind::Leak).metrics["seconds_until_full"].as_f64().unwrap()
        };
        let sooner = seconds_left(0) - seconds_left(479);
        assert!((470.0..490.0).contains(&sooner), "{sooner}");
    }
}
