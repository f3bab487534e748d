//! How much memory is in use where, by rank and device, and the most that ever was.

use std::collections::{BTreeMap, BTreeSet};

use observer_model::{
    Api, Body, Device, DeviceMemory, DeviceSample, HealthState, Ordinals, Pid, Process, Rank,
    Record, Vendor,
};

/// Any more processes are only in the journal.
const MAX_PROCESSES: usize = 4_096;
/// For the host, and for each process.
const MAX_DEVICES: usize = 128;

/// A number of bytes now, and at its highest.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct BytesAndPeak {
    pub now: u64,
    pub peak: u64,
    pub peak_ns: u64,
}

impl BytesAndPeak {
    fn set(&mut self, now: u64, peak: u64, timestamp_ns: u64) {
        self.now = now;
        if now.max(peak) > self.peak {
            (self.peak, self.peak_ns) = (now.max(peak), timestamp_ns);
        }
    }

    /// Peaks need not have coincided, so they are not summed.
    fn add(total: &mut Option<Self>, part: Self, timestamp_ns: u64) {
        let total = total.get_or_insert_default();
        total.set(total.now, part.peak, part.peak_ns);
        total.set(total.now.saturating_add(part.now), 0, timestamp_ns);
    }
}

/// What PyTorch's allocator holds.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TorchBytes {
    pub allocated: BytesAndPeak,
    pub reserved_bytes: Option<u64>,
}

impl TorchBytes {
    fn add(total: &mut Option<Self>, part: Self, is_alive: bool, timestamp_ns: u64) {
        let now = |bytes| if is_alive { bytes } else { 0 };
        let mut allocated = total.map(|total| total.allocated);
        BytesAndPeak::add(
            &mut allocated,
            BytesAndPeak { now: now(part.allocated.now), ..part.allocated },
            timestamp_ns,
        );
        let reserved = [total.and_then(|total| total.reserved_bytes), part.reserved_bytes.map(now)];
        let reserved_bytes = reserved.into_iter().flatten().reduce(u64::saturating_add);
        *total = allocated.map(|allocated| Self { allocated, reserved_bytes });
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum MemoryLocation {
    #[default]
    Host,
    /// By its index.
    Device(u32),
    /// A process's own number for a device that we cannot name.
    Ordinal(u32),
}

/// One rank's use of one device, or of the host.
#[derive(Clone, Debug, Default)]
pub(super) struct RankMemory {
    pub location: MemoryLocation,
    pub rank: Rank,
    pub pid: Option<Pid>,
    pub job_id: Option<String>,
    pub vendor: Option<Vendor>,
    pub uuid: Option<String>,
    /// The job can see this device, and nothing tells whether it uses it.
    pub guessed: bool,
    /// The whole device, as its driver reports it.
    pub device: Option<BytesAndPeak>,
    pub free_bytes: Option<u64>,
    pub total_bytes: Option<u64>,
    /// The rank's processes, as the driver reports them. On the host, their resident memory.
    pub processes: Option<BytesAndPeak>,
    /// The rank's allocations that the probes saw.
    pub traced: Option<BytesAndPeak>,
    /// PyTorch's allocators in the rank's processes.
    pub allocator: Option<TorchBytes>,
}

impl RankMemory {
    /// The best figure for Stormlog's `device_used_bytes`, and the name of its source. Traced
    /// memory is a lower bound, and has the peaks between the driver's samples.
    pub fn used(&self) -> (BytesAndPeak, &'static str) {
        let (mut used, source) = match (self.device, self.processes, self.traced) {
            (Some(device), _, _) => (device, "device"),
            (_, Some(resident), _) if self.location == MemoryLocation::Host => (resident, "rss"),
            (_, Some(processes), _) => (processes, "processes"),
            (_, _, Some(traced)) => (traced, "traced"),
            _ => (BytesAndPeak::default(), "none"),
        };
        if let Some(traced) = self.traced {
            used.set(used.now.max(traced.now), traced.peak, traced.peak_ns);
        }
        // After a late attach, the probes have not seen the cache being filled.
        if let Some(allocator) = self.allocator.filter(|_| source == "traced" || source == "none")
            && self.location != MemoryLocation::Host
        {
            let reserved = allocator.reserved_bytes.unwrap_or(0);
            used.set(used.now.max(reserved), allocator.allocated.peak, allocator.allocated.peak_ns);
            return (used, "traced");
        }
        (used, source)
    }
}

/// By rank and location.
pub(super) type RankMemoryMap = BTreeMap<(u32, MemoryLocation), RankMemory>;

#[derive(Debug, Default)]
struct ProcessBytes {
    process: Process,
    ordinals: Ordinals,
    resident: Option<BytesAndPeak>,
    /// By the process's ordinal, and `None` for a context that is older than the attach.
    traced: BTreeMap<Option<u32>, BytesAndPeak>,
    /// By the process's ordinal, and `None` for the CPU.
    allocators: BTreeMap<Option<u32>, TorchBytes>,
    /// By device index.
    on_device: BTreeMap<u32, Option<BytesAndPeak>>,
}

#[derive(Debug, Default)]
pub(super) struct MemoryByRank {
    running: BTreeMap<Pid, ProcessBytes>,
    /// These are kept until the next reading, so that it has their peaks.
    exited: Vec<ProcessBytes>,
    devices: Vec<Device>,
    samples: BTreeMap<u32, (DeviceSample, BytesAndPeak)>,
    ebpf: bool,
    no_nvml: bool,
    /// A process loaded a GPU library.
    gpu_library: bool,
    launched: bool,
    /// The probes or the driver have tied a process to a device.
    attributed: bool,
}

impl MemoryByRank {
    /// `None` when the record was about something that is not followed.
    pub fn apply(&mut self, record: &Record) -> Option<()> {
        let at = record.timestamp_ns;
        if let Some(tracked) = record.body.pid().and_then(|pid| self.running.get_mut(&pid)) {
            tracked.ordinals.push(at, &record.body);
        }
        match &record.body {
            Body::SessionStart(start) => self.ebpf = start.ebpf,
            Body::Health(health) if health.source == "nvml" => {
                self.no_nvml = health.state == HealthState::Unsupported;
            }
            Body::Process(process) => {
                let tracked = bounded_entry(&mut self.running, process.pid, MAX_PROCESSES)?;
                tracked.process.clone_from(process);
            }
            Body::Exit(exit) => {
                let tracked = self.running.remove(&exit.pid)?;
                let used_gpu = !tracked.traced.is_empty()
                    || !tracked.on_device.is_empty()
                    || tracked.allocators.keys().any(Option::is_some);
                if self.exited.len() < MAX_PROCESSES / if used_gpu { 1 } else { 2 } {
                    self.exited.push(tracked);
                }
            }
            // A job on the CPU has PyTorch's library too.
            Body::Library(library) if library.api != Api::Torch => self.gpu_library = true,
            Body::Calls(calls) => {
                self.launched |= calls.launches.count.max(calls.launches.graphs) > 0
            }
            Body::Memory(memory) => {
                let tracked = self.running.get_mut(&memory.pid)?;
                // With one device, the peak of the whole is that device's, however it was split.
                let is_one = memory.by_device.iter().all(|device| device.ordinal.unwrap_or(0) == 0);
                let whole_peak = if is_one { memory.device.peak_bytes } else { 0 };
                self.attributed |= !memory.by_device.is_empty();
                for level in tracked.traced.values_mut() {
                    level.now = 0;
                }
                for DeviceMemory { ordinal, totals } in &memory.by_device {
                    let level = bounded_entry(&mut tracked.traced, *ordinal, MAX_DEVICES)?;
                    level.set(totals.live_bytes, totals.peak_bytes.max(whole_peak), at);
                }
            }
            Body::Allocator(new) => {
                let allocators = &mut self.running.get_mut(&new.pid)?.allocators;
                // We count the CPU's totals ourselves, so they are wrong once a call goes unseen.
                if new.ordinal.is_none() && !new.exact {
                    allocators.remove(&None);
                    return None;
                }
                self.attributed |= new.ordinal.is_some();
                let allocator = bounded_entry(allocators, new.ordinal, MAX_DEVICES)?;
                allocator.allocated.set(new.allocated_bytes, new.peak_allocated_bytes, at);
                allocator.reserved_bytes = new.reserved_bytes;
            }
            Body::ProcessSample(sample) => {
                let bytes = sample.host_bytes()?;
                let tracked = self.running.get_mut(&sample.pid)?;
                tracked.resident.get_or_insert_default().set(bytes, 0, at);
            }
            Body::Device(device) => {
                self.devices.retain(|known| known.index != device.index);
                self.devices.truncate(MAX_DEVICES - 1);
                self.devices.push((**device).clone());
            }
            Body::DeviceSample(sample) => {
                let used = sample.used_bytes?;
                let (latest, level) = bounded_entry(&mut self.samples, sample.index, MAX_DEVICES)?;
                latest.clone_from(sample);
                level.set(used, 0, at);
            }
            Body::DeviceProcess(usage) => {
                let tracked = self.running.get_mut(&usage.pid?)?;
                self.attributed = true;
                let level = bounded_entry(&mut tracked.on_device, usage.index, MAX_DEVICES)?;
                let used = usage.used_bytes?;
                level.get_or_insert_default().set(used, 0, at);
            }
            _ => {}
        }
        Some(())
    }

    /// As [`Self::peek`], and forgets the processes that have exited.
    pub fn read(&mut self, at: u64) -> RankMemoryMap {
        let readings = self.peek(at);
        self.exited.clear();
        readings
    }

    /// What its launcher says of the rank with this number.
    pub fn rank(&self, number: u32) -> Option<Rank> {
        let all = self.running.values().chain(&self.exited);
        all.filter_map(|tracked| tracked.process.rank).find(|rank| rank.rank == number)
    }

    /// The devices that the job uses; else those that it may be using; else the host.
    pub fn peek(&self, at: u64) -> RankMemoryMap {
        let mut readings = RankMemoryMap::new();
        // The exited count towards peaks, and hold nothing now.
        let held = |level: BytesAndPeak, alive| {
            if alive { level } else { BytesAndPeak { now: 0, ..level } }
        };
        let all = self.running.values().map(|tracked| (tracked, true));
        let all = all.chain(self.exited.iter().map(|tracked| (tracked, false)));
        for (tracked, alive) in all.clone() {
            for (&ordinal, &level) in &tracked.traced {
                let reading = self.entry(&mut readings, tracked, self.location(tracked, ordinal));
                BytesAndPeak::add(&mut reading.traced, held(level, alive), at);
            }
            for (&ordinal, &allocator) in tracked
                .allocators
                .iter()
                .filter(|ordinal_and_allocator| ordinal_and_allocator.0.is_some())
            {
                let reading = self.entry(&mut readings, tracked, self.location(tracked, ordinal));
                TorchBytes::add(&mut reading.allocator, allocator, alive, at);
            }
            for (&index, &level) in &tracked.on_device {
                let reading = self.entry(&mut readings, tracked, MemoryLocation::Device(index));
                level.inspect(|&level| {
                    BytesAndPeak::add(&mut reading.processes, held(level, alive), at)
                });
            }
        }
        if !self.attributed
            && let Some((tracked, _)) = all.clone().next()
        {
            for index in self.guess(tracked) {
                self.entry(&mut readings, tracked, MemoryLocation::Device(index)).guessed = true;
            }
        }
        if readings.is_empty() {
            // Stormlog takes one peak over all devices, so host memory must not stand beside a GPU's.
            let gpu = self.gpu_library || self.attributed || !self.devices.is_empty();
            for (tracked, alive) in all {
                let reading = self.entry(&mut readings, tracked, MemoryLocation::Host);
                if let Some(level) = tracked.resident.filter(|_| self.no_nvml && !gpu) {
                    BytesAndPeak::add(&mut reading.processes, held(level, alive), at);
                }
                if let Some(&allocator) = tracked.allocators.get(&None).filter(|_| !gpu) {
                    TorchBytes::add(&mut reading.allocator, allocator, alive, at);
                }
            }
        }
        readings
    }

    /// Stormlog needs a number, so a device of which nothing is known is taken for the first.
    fn location(&self, tracked: &ProcessBytes, ordinal: Option<u32>) -> MemoryLocation {
        let ProcessBytes { ordinals, process, .. } = tracked;
        let index = ordinals.index(ordinal, &process.device_variables, &self.devices);
        index.map_or(
            MemoryLocation::Ordinal(ordinals.ordinal(ordinal).unwrap_or(0)),
            MemoryLocation::Device,
        )
    }

    /// Inside a container the driver's pids are not ours, and a late attach sees no allocation.
    fn guess(&self, tracked: &ProcessBytes) -> BTreeSet<u32> {
        let variables = &tracked.process.device_variables;
        let mut visible = BTreeSet::from_iter(tracked.ordinals.visible(variables, &self.devices));
        if visible.is_empty() && !variables.contains_key("CUDA_VISIBLE_DEVICES") {
            visible.extend(self.samples.keys());
        }
        // The probes would have seen the job start to use one of them.
        if self.ebpf && !self.launched && visible.len() > 1 {
            visible.clear();
        }
        visible
    }

    fn entry<'a>(
        &self,
        readings: &'a mut RankMemoryMap,
        of: &ProcessBytes,
        location: MemoryLocation,
    ) -> &'a mut RankMemory {
        let rank = of.process.rank.unwrap_or_default();
        let reading = readings.entry((rank.rank, location)).or_insert_with(|| {
            let vendor = of.ordinals.vendor();
            let mut reading = RankMemory { location, vendor, ..RankMemory::default() };
            if let MemoryLocation::Device(index) = location {
                if let Some(device) = self.devices.iter().find(|device| device.index == index) {
                    (reading.vendor, reading.uuid) = (Some(device.vendor), device.uuid.clone());
                }
                if let Some((sample, level)) = self.samples.get(&index) {
                    reading.device = Some(*level);
                    (reading.free_bytes, reading.total_bytes) =
                        (sample.free_bytes, sample.total_bytes);
                }
            }
            reading
        });
        // A launcher has no rank, and gives way to rank 0.
        if reading.pid.is_none() || rank.world_size > reading.rank.world_size {
            (reading.rank, reading.pid) = (rank, Some(of.process.pid));
            reading.job_id.clone_from(&of.process.job_id);
        }
        reading
    }
}

/// The value under `key`. A missing one is made only if the map has fewer than `limit` entries.
pub(super) fn bounded_entry<K: Ord, V: Default>(
    map: &mut BTreeMap<K, V>,
    key: K,
    limit: usize,
) -> Option<&mut V> {
    (map.len() < limit || map.contains_key(&key)).then(|| map.entry(key).or_default())
}
