//! A made-up job, whose records come as the producers would write them.

use std::collections::BTreeMap;

use observer_model::*;

use super::Phase as Entry;
use crate::fixture::{GIB, START_NS, Stream};

/// What a process does in each second. Times are in threads' worth.
#[derive(Clone, Copy, Default)]
pub(super) struct Doing {
    pub user: f64,
    pub system: f64,
    pub queued: f64,
    pub uninterruptible: f64,
    pub reclaim: f64,
    pub syncing: f64,
    pub spinning: f64,
    pub blocked: f64,
    pub read: u64,
    pub written: u64,
    /// The disk to which it submits its IO.
    pub disk: Option<&'static str>,
    /// In [`MODEL`].
    pub faults: u64,
    pub launches: u64,
    pub pageable: u64,
    pub grows: u64,
    /// A GPU on which it holds memory, and its own utilisation of that.
    pub gpu: Option<(u32, Option<u32>)>,
}

pub(super) const MODEL: &str = "/models/7b.gguf";
pub(super) const IDLE: Doing = Doing {
    user: 0.0,
    system: 0.0,
    queued: 0.0,
    uninterruptible: 0.0,
    reclaim: 0.0,
    syncing: 0.0,
    spinning: 0.0,
    blocked: 0.0,
    read: 0,
    written: 0,
    disk: None,
    faults: 0,
    launches: 0,
    pageable: 0,
    grows: 0,
    gpu: None,
};
pub(super) const COMPUTING: Doing = Doing { user: 1.0, ..IDLE };
pub(super) const READING: Doing = Doing {
    system: 0.1,
    uninterruptible: 0.8,
    read: 200 << 20,
    faults: 1500,
    disk: Some("nvme0n1"),
    ..IDLE
};

/// Spins in syncs while its GPU is this busy.
pub(super) fn feeding(index: u32, percent: Option<u32>) -> Doing {
    let waiting = f64::from(percent.unwrap_or(97)) / 100.0;
    let gpu = Some((index, percent));
    Doing { syncing: waiting, spinning: waiting, launches: 500, gpu, ..COMPUTING }
}

/// What goes on around the job in each second.
#[derive(Clone, Default)]
pub(super) struct Around {
    /// Cores that others use.
    pub cores: f64,
    /// Others' utilisation of GPU 0.
    pub gpu_percent: Option<u32>,
    pub detail: DeviceDetail,
    /// In the job's cgroup.
    pub refaults: u64,
    pub limit_hits: u64,
    /// Of ten periods.
    pub throttled: u64,
    /// What the kernel or others move on `nvme0n1`.
    pub disk_bytes: u64,
}

pub(super) struct Job {
    pub stream: Stream,
    pub around: Around,
    pub cpus: &'static str,
    ebpf: bool,
    seconds: f64,
    /// By pid, or 0 for the machine.
    totals: BTreeMap<(u32, &'static str), f64>,
    marks: u64,
    open: BTreeMap<Option<u32>, Phase>,
}

impl Job {
    /// Started in the session, as pid 1.
    pub fn new(ebpf: bool) -> Self {
        Self::seen_with(ebpf, 40)
    }

    pub fn attached() -> Self {
        Self::seen_with(true, 0)
    }

    fn seen_with(ebpf: bool, minor_faults: u64) -> Self {
        let mut stream = Stream::new(ebpf);
        (0..8).for_each(|index| _ = stream.device(index));
        let (pid, minor_faults) = (Pid(1), Some(minor_faults));
        let first = ProcessSample {
            pid,
            minor_faults,
            anonymous_bytes: Some(1 << 20),
            ..Default::default()
        };
        stream.process(1, "job").add(Body::ProcessSample(first.into()));
        let (around, totals, open) = Default::default();
        let mut job =
            Self { stream, around, cpus: "0-15", ebpf, seconds: 0.0, totals, marks: 0, open };
        job.machine(0.0, &[(1, IDLE)]);
        job
    }

    /// Rank `n` is pid `10 + n`.
    pub fn with_ranks(count: u32) -> Self {
        let mut job = Self::new(true);
        (0..count).for_each(|rank| _ = job.stream.rank(10 + rank, 1, rank));
        job
    }

    pub fn mark(&mut self, name: &str) -> &mut Self {
        self.mark_as(name, None, true)
    }

    pub fn mark_as(&mut self, name: &str, rank: Option<u32>, sampled: bool) -> &mut Self {
        let start_ns = self.stream.now_ns;
        self.marks += 1;
        let phase = Phase {
            id: self.marks,
            name: name.into(),
            rank,
            start_ns,
            sampled,
            ..Default::default()
        };
        if let Some(last) = self.open.insert(rank, phase.clone()) {
            self.stream.add(Body::Phase(Phase { end_ns: Some(start_ns), sampled, ..last }.into()));
        }
        self.stream.add(Body::Phase(phase.into()));
        self
    }

    /// Time passes with no record.
    pub fn pause(&mut self, seconds: f64) -> &mut Self {
        self.seconds += seconds;
        self.stream.now_ns = self.stream.now_ns.max(START_NS + (self.seconds * 1e9) as u64);
        self
    }

    pub fn does(&mut self, seconds: f64, doing: Doing) -> &mut Self {
        self.all_do(seconds, &[(1, doing)])
    }

    /// With records after each second, and at the end.
    pub fn all_do(&mut self, seconds: f64, all: &[(u32, Doing)]) -> &mut Self {
        let mut left = seconds;
        while left > 0.0 {
            let step = left.min(1.0);
            self.pause(0.25_f64.min(step));
            self.devices(all);
            self.pause(step - 0.25_f64.min(step));
            all.iter().for_each(|(pid, doing)| self.process(step, *pid, doing));
            self.machine(step, all);
            left -= step;
        }
        self
    }

    fn add(&mut self, pid: u32, name: &'static str, amount: f64) -> u64 {
        let total = self.totals.entry((pid, name)).or_default();
        *total += amount;
        total.round() as u64
    }

    fn process(&mut self, step: f64, number: u32, it: &Doing) {
        let pid = Pid(number);
        let mut ns = |name, share: f64| self.add(number, name, share * step * 1e9);
        let (user, system, queued) =
            (ns("user", it.user), ns("system", it.system), ns("queued", it.queued));
        let (asleep, reclaim) = (ns("asleep", it.uninterruptible), ns("reclaim", it.reclaim));
        let (syncing, spinning, blocked) =
            (ns("sync", it.syncing), ns("spin", it.spinning), ns("blocked", it.blocked));
        let mut count = |name, rate: u64| self.add(number, name, rate as f64 * step);
        let (read_bytes, written_bytes) = (count("read", it.read), count("written", it.written));
        let (major_faults, launches) = (count("faults", it.faults), count("launches", it.launches));
        let (pageable, resident) = (count("pageable", it.pageable), count("resident", it.grows));
        let threads = (it.user + it.system + it.queued).ceil() as u32;
        let thread = |n| ThreadCpu {
            tid: number + 100 * n,
            name: "python".into(),
            cpu_ns: (user + system) / u64::from(threads),
        };
        let waits = |total_ns| Waits { count: 1, total_ns };
        self.stream.add(Body::ProcessSample(Box::new(ProcessSample {
            pid,
            anonymous_bytes: Some((1 << 20) + resident),
            cpu_user_ns: Some(user),
            cpu_system_ns: Some(system),
            run_queue_ns: Some(queued),
            allowed_cpus: Some(self.cpus.into()),
            major_faults: Some(major_faults),
            read_bytes: Some(read_bytes),
            written_bytes: Some(written_bytes),
            busiest_threads: (0..threads.min(4)).map(thread).collect(),
            ..Default::default()
        })));
        if let Some((index, utilization_percent)) = it.gpu {
            let usage =
                DeviceProcess { index, pid: Some(pid), used_bytes: Some(GIB), utilization_percent };
            self.stream.add(Body::DeviceProcess(usage));
        }
        let (run_queue, uninterruptible, reclaim) =
            (Some(waits(queued)), Some(waits(asleep)), Some(waits(reclaim)));
        let usage = Usage {
            pid,
            major_faults,
            read_bytes,
            written_bytes,
            run_queue,
            uninterruptible,
            reclaim,
            ..Default::default()
        };
        let calls = Calls {
            pid,
            launches: Launches { count: launches, ..Default::default() },
            copies: Copies {
                to_device_bytes: pageable,
                pageable_bytes: Some(pageable),
                ..Default::default()
            },
            syncs: Syncs {
                stream: waits(syncing),
                spinning_ns: Some(spinning),
                ..Default::default()
            },
            memory_calls: None,
        };
        let io = |disk: &str| DiskIo {
            pid,
            disk: disk.into(),
            read_bytes,
            written_bytes,
            ..Default::default()
        };
        let kernel = Kernel { pid, id: 0, name: "gemm".into(), named_by: NamedBy::Name, launches };
        let collectives =
            Collectives { pid, count: 1, blocked_ns: Some(blocked), ..Default::default() };
        let probed = [
            Some(Body::Usage(usage.into())),
            (it.faults > 0)
                .then(|| Body::FileFaults(FileFaults { pid, path: MODEL.into(), major_faults })),
            it.disk.map(|disk| Body::DiskIo(io(disk).into())),
            (it.launches > 0).then_some(Body::Kernel(kernel)),
            (it.launches > 0 || it.syncing > 0.0).then(|| Body::Calls(calls.into())),
            (it.blocked > 0.0).then(|| Body::Collectives(collectives.into())),
        ];
        let timestamp_ns = self.stream.now_ns;
        let probed = probed.into_iter().flatten().filter(|_| self.ebpf);
        self.stream.records.extend(probed.map(|body| Record { timestamp_ns, body }));
        self.stream.now_ns += 1000;
    }

    fn devices(&mut self, all: &[(u32, Doing)]) {
        let others = self.around.gpu_percent;
        for index in 0..8 {
            let own = all.iter().filter_map(|it| it.1.gpu).filter(|it| it.0 == index);
            let used = own.map(|it| it.1).chain([Some(others.filter(|_| index == 0).unwrap_or(0))]);
            let utilization_percent = used.sum::<Option<u32>>().map(|sum| sum.min(100));
            let sample = DeviceSample { index, utilization_percent, ..Default::default() };
            self.stream.add(Body::DeviceSample(sample.into()));
        }
    }

    fn machine(&mut self, step: f64, all: &[(u32, Doing)]) {
        let around = self.around.clone();
        let cores = around.cores + all.iter().map(|it| it.1.user + it.1.system).sum::<f64>();
        let local = all.iter().filter(|it| it.1.disk.is_some());
        let own_bytes: u64 = local.clone().map(|it| it.1.read + it.1.written).sum();
        let waiting: f64 = local.map(|it| it.1.uninterruptible).sum();
        let mut add = |name, rate: f64| self.add(0, name, rate * step);
        let moved = add("moved", (own_bytes + around.disk_bytes) as f64);
        let requests =
            Waits { count: add("requests", 2000.0), total_ns: add("waited", waiting * 1e9) };
        let (name, kind) = ("nvme0n1".into(), Some(DiskKind::Nvme));
        let disk = Disk {
            name,
            kind,
            read_bytes: moved,
            written_bytes: add("written", around.disk_bytes as f64),
            requests,
            ..Default::default()
        };
        let cpu_busy_ns = Some(add("busy", cores * 1e9));
        let host = HostSample {
            cpu_count: Some(16),
            cpu_busy_ns,
            disks: vec![disk],
            ..Default::default()
        };
        let cgroup = CgroupSample {
            path: "/job".into(),
            pids: all.iter().map(|it| Pid(it.0)).collect(),
            memory_limit_bytes: Some(4 * GIB),
            file_bytes: Some(3 * GIB),
            refault_bytes: Some(add("refaults", around.refaults as f64)),
            memory_limit_hits: Some(add("hits", around.limit_hits as f64)),
            cpu_quota_millicores: Some(500),
            cpu_periods: Some(add("periods", 10.0)),
            throttled_periods: Some(add("throttled", around.throttled as f64)),
            throttled_ns: Some(add("held", around.throttled as f64 * 5e7)),
            ..Default::default()
        };
        let detail = DeviceDetail { energy_mj: Some(add("energy", 300_000.0)), ..around.detail };
        self.stream.add(Body::HostSample(host.into())).add(Body::CgroupSample(cgroup.into()));
        self.stream.add(Body::DeviceDetail(detail.into()));
        if let Some(percent) = around.gpu_percent {
            let (used_bytes, utilization_percent) = (Some(GIB), Some(percent));
            let others = DeviceProcess { used_bytes, utilization_percent, ..Default::default() };
            self.stream.add(Body::DeviceProcess(others));
        }
    }

    pub fn exit(&mut self) -> &mut Self {
        self.stream.exit(1, 0).add(Body::SessionEnd(EndReason::Exited.into()));
        self
    }

    pub fn phases(&self) -> Vec<Entry> {
        self.stream.summary().phases.unwrap()
    }

    #[track_caller]
    pub fn only(&self) -> Entry {
        let [phase] = self.phases().try_into().unwrap();
        phase
    }

    /// Each phase as `name: limit`.
    pub fn limits(&self) -> Vec<String> {
        self.phases().iter().map(|it| format!("{}: {}", it.name, it.limit)).collect()
    }
}
