//! Record streams for tests.

use std::ops::Range;

use super::{Analysis, Finding, Summary};
use crate::record::*;

pub(crate) const START_NS: u64 = 1_800_000_000 * SECOND_NS;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// A session whose root is pid 1, and whose records are a microsecond apart.
pub(crate) struct Stream {
    pub records: Vec<Record>,
    pub now_ns: u64,
}

impl Stream {
    pub fn new(ebpf: bool) -> Self {
        let mut stream = Self { records: Vec::new(), now_ns: START_NS };
        stream.add(Body::SessionStart(Box::new(SessionStart {
            session_id: "5f0c2a9e".into(),
            host: "node7".into(),
            roots: vec![Pid(1)],
            ebpf,
            ..Default::default()
        })));
        stream
    }

    pub fn add(&mut self, body: Body) -> &mut Self {
        self.records.push(Record { timestamp_ns: self.now_ns, body });
        self.now_ns += 1000;
        self
    }

    pub fn wait_seconds(&mut self, seconds: u64) -> &mut Self {
        self.now_ns += seconds * SECOND_NS;
        self
    }

    pub fn process(&mut self, pid: u32, command: &str) -> &mut Self {
        let process = Process { pid: Pid(pid), command: command.into(), ..Default::default() };
        self.add(Body::Process(Box::new(process)))
    }

    pub fn rank(&mut self, pid: u32, parent: u32, rank: u32) -> &mut Self {
        self.add(Body::Process(Box::new(Process {
            pid: Pid(pid),
            parent: Some(Pid(parent)),
            command: "python train.py".into(),
            rank: Some(Rank { rank, local_rank: rank, world_size: 8 }),
            job_id: Some("4711".into()),
            device_variables: [("CUDA_VISIBLE_DEVICES".into(), "1".into())].into(),
        })))
    }

    pub fn exit(&mut self, pid: u32, code: i32) -> &mut Self {
        self.add(Body::Exit(Exit { pid: Pid(pid), code: Some(code), signal: None }))
    }

    pub fn faults(&mut self, pid: u32, minor_faults: u64) -> &mut Self {
        self.add(Body::Usage(Box::new(Usage { pid: Pid(pid), minor_faults, ..Default::default() })))
    }

    pub fn launches(&mut self, pid: u32, count: u64) -> &mut Self {
        let launches = Launches { count, ..Default::default() };
        self.add(Body::Calls(Box::new(Calls { pid: Pid(pid), launches, ..Default::default() })))
    }

    pub fn kernel(&mut self, pid: u32, id: u32, name: &str, launches: u64) -> &mut Self {
        let (pid, name) = (Pid(pid), name.into());
        self.add(Body::Kernel(Kernel { pid, id, name, named_by: NamedBy::Name, launches }))
    }

    pub fn failure(&mut self, pid: u32, function: &str, code: u32) -> &mut Self {
        self.add(Body::CallFailed(CallFailed {
            pid: Pid(pid),
            function: function.into(),
            code,
            requested_bytes: Some(20 * GIB),
            ..Default::default()
        }))
    }

    pub fn gap(&mut self, pid: Option<u32>, start_ns: u64, end_ns: Option<u64>) -> &mut Self {
        let (signal, reason) = ("cuda".into(), "library loaded before its probes".into());
        self.add(Body::Gap(Gap { signal, pid: pid.map(Pid), start_ns, end_ns, reason }))
    }

    pub fn device(&mut self, index: u32) -> &mut Self {
        self.add(Body::Device(Box::new(Device {
            index,
            vendor: Vendor::Nvidia,
            uuid: Some(format!("GPU-{index}")),
            name: Some("NVIDIA H100".into()),
            pci_bus_id: None,
            driver_version: None,
            parent: None,
        })))
    }

    /// Moves the clock to this long after the start.
    pub fn at(&mut self, seconds: f64) -> &mut Self {
        self.now_ns = self.now_ns.max(START_NS + (seconds * 1e9) as u64);
        self
    }

    /// Calls `each` ten times a second, with the time since the start.
    pub fn during(
        &mut self,
        seconds: Range<u32>,
        mut each: impl FnMut(&mut Self, f64),
    ) -> &mut Self {
        for tick in seconds.start * 10..seconds.end * 10 {
            let seconds = f64::from(tick) / 10.0;
            each(self.at(seconds), seconds);
        }
        self.at(seconds.end.into())
    }

    pub fn totals(&mut self, pid: u32, device: MemoryTotals, pinned: MemoryTotals) -> &mut Self {
        let by_device = vec![DeviceMemory { ordinal: Some(0), totals: device }];
        let memory = Memory { pid: Pid(pid), device, pinned, by_device, ..Default::default() };
        self.add(Body::Memory(Box::new(Memory { exact: true, ..memory })))
    }

    pub fn device_memory(&mut self, pid: u32, live_bytes: u64) -> &mut Self {
        self.totals(pid, holding(live_bytes), MemoryTotals::default())
    }

    pub fn allocator(&mut self, pid: u32, allocated_bytes: u64, reserved_bytes: u64) -> &mut Self {
        self.add(Body::Allocator(Box::new(Allocator {
            pid: Pid(pid),
            ordinal: Some(0),
            allocated_bytes,
            reserved_bytes: Some(reserved_bytes),
            low_bytes: allocated_bytes,
            high_bytes: allocated_bytes,
            peak_allocated_bytes: allocated_bytes,
            peak_reserved_bytes: Some(reserved_bytes),
            ..Default::default()
        })))
    }

    /// `None` for the processes outside the session.
    pub fn by_driver(&mut self, pid: Option<u32>, index: u32, bytes: u64) -> &mut Self {
        let (pid, used_bytes) = (pid.map(Pid), Some(bytes));
        self.add(Body::DeviceProcess(DeviceProcess {
            index,
            pid,
            used_bytes,
            ..Default::default()
        }))
    }

    /// Of 80 GiB.
    pub fn device_used(&mut self, index: u32, bytes: u64) -> &mut Self {
        let (used_bytes, total_bytes) = (Some(bytes), Some(80 * GIB));
        let sample = DeviceSample { index, used_bytes, total_bytes, ..Default::default() };
        self.add(Body::DeviceSample(Box::new(sample)))
    }

    pub fn resident(&mut self, pid: u32, bytes: u64) -> &mut Self {
        let (pid, anonymous_bytes) = (Pid(pid), Some(bytes));
        let sample = ProcessSample { pid, anonymous_bytes, ..Default::default() };
        self.add(Body::ProcessSample(Box::new(sample)))
    }

    pub fn findings(&self, kind: &str) -> Vec<Finding> {
        self.summary().findings.into_iter().filter(|finding| finding.kind == kind).collect()
    }

    /// The only one of this kind.
    pub fn finding(&self, kind: &str) -> Finding {
        let mut findings = self.findings(kind);
        assert_eq!(findings.len(), 1, "{findings:#?}");
        findings.remove(0)
    }

    pub fn analysis(&self) -> Analysis {
        let mut analysis = Analysis::default();
        self.records.iter().for_each(|record| analysis.push(record));
        analysis
    }

    pub fn summary(&self) -> Summary {
        self.analysis().summary("completed")
    }
}

pub(crate) fn holding(live_bytes: u64) -> MemoryTotals {
    MemoryTotals { allocations: 1, live_bytes, peak_bytes: live_bytes, ..Default::default() }
}

pub(crate) fn python_frame(file: &str, line: u32, function: &str) -> Frame {
    Frame { function: function.into(), file: Some(file.into()), line: Some(line), module: None }
}

/// A launcher and one rank, pid 2, which runs out of memory on the second of two GPUs. Every key
/// of the summary is in it.
pub(crate) fn training_job() -> Stream {
    let (pid, index) = (Pid(2), 1);
    let waits = |count, total_ms: u64| Waits { count, total_ns: total_ms * 1_000_000 };
    let totals = MemoryTotals {
        allocations: 412,
        frees: 96,
        failed: 1,
        live_bytes: 72 * GIB,
        peak_bytes: 72 * GIB,
    };
    let sampling = Sampling { exact: false, covered: 0.12 };
    let (source, state) = ("amdgpu".into(), HealthState::Healthy);

    let mut stream = Stream::new(true);
    stream.device(0).device(index).add(Body::Health(Health { source, state, detail: None }));
    stream.process(1, "torchrun train.py").faults(1, 31_000).rank(2, 1, 0);
    stream.gap(Some(2), START_NS, Some(START_NS + 40_000_000));
    stream.process(3, "nvcc --version").faults(3, 200).exit(3, 0).wait_seconds(95);
    stream.kernel(2, 0, "ampere_sgemm_128x64_nn", 800_000).kernel(2, 1, "softmax_forward", 400_000);
    for body in [
        Body::Library(Box::new(Library {
            pid,
            api: Api::CudaDriver,
            path: "/usr/lib/libcuda.so.1".into(),
            functions: 90,
            single_stepped: 0,
        })),
        Body::Memory(Box::new(Memory {
            pid,
            device: totals,
            by_device: vec![DeviceMemory { ordinal: Some(0), totals }],
            exact: true,
            ..Default::default()
        })),
        Body::Runtime(Runtime {
            pid,
            python: Some("3.12".into()),
            python_frames: true,
            opaque_pools: Vec::new(),
        }),
        Body::Allocator(Box::new(Allocator {
            pid,
            ordinal: Some(0),
            allocated_bytes: 69 * GIB,
            reserved_bytes: Some(72 * GIB),
            peak_allocated_bytes: 70 * GIB,
            peak_reserved_bytes: Some(72 * GIB),
            largest_bytes: 4 * GIB,
            exact: true,
            ..Default::default()
        })),
        Body::Sites(Sites {
            pid,
            pool: Pool::Tensors,
            exact: true,
            sites: vec![Site {
                stack: vec![python_frame("train.py", 41, "step")],
                live_bytes: 55 * GIB,
                live_count: 880,
                ..Default::default()
            }],
        }),
        Body::Calls(Box::new(Calls {
            memory_calls: None,
            pid,
            launches: Launches { count: 1_200_000, graphs: 0, sampling },
            copies: Copies { count: 900, to_device_bytes: 14 * GIB, ..Default::default() },
            syncs: Syncs { stream: waits(900, 41_000), ..Default::default() },
        })),
        Body::Usage(Box::new(Usage {
            pid,
            minor_faults: 2_100_000,
            major_faults: 5200,
            read_bytes: 13 * GIB,
            run_queue: Some(waits(7000, 310)),
            ..Default::default()
        })),
        Body::ProcessSample(Box::new(ProcessSample {
            pid,
            anonymous_bytes: Some(5 * GIB),
            file_bytes: Some(GIB),
            cpu_user_ns: Some(81 * SECOND_NS),
            cpu_system_ns: Some(9 * SECOND_NS),
            ..Default::default()
        })),
        Body::FileFaults(FileFaults {
            pid,
            path: "/data/model.safetensors".into(),
            major_faults: 5100,
        }),
        Body::DiskIo(Box::new(DiskIo {
            pid,
            disk: "nvme0n1".into(),
            read_bytes: 13 * GIB,
            written_bytes: 0,
            requests: waits(10_000, 2400),
            latency_histogram: vec![0, 0, 0, 0, 0, 0, 0, 0, 9000, 850, 0, 150],
        })),
        Body::DeviceSample(Box::new(DeviceSample {
            index,
            used_bytes: Some(73 * GIB),
            free_bytes: None,
            total_bytes: Some(80 * GIB),
            utilization_percent: Some(87),
        })),
        Body::DeviceDetail(Box::new(DeviceDetail {
            index,
            power_mw: Some(540_000),
            energy_mj: Some(51_300_000),
            throttle_reasons: Some(Vec::new()),
            ..Default::default()
        })),
        Body::DeviceProcess(DeviceProcess {
            index,
            pid: Some(pid),
            used_bytes: Some(72 * GIB + 512 * MIB),
            utilization_percent: None,
        }),
        Body::DeviceEvent(DeviceEvent { index: 0, kind: DeviceEventKind::Xid, code: Some(63) }),
        Body::HostSample(Box::new(HostSample {
            cpu_count: Some(16),
            cpu_busy_ns: Some(120 * SECOND_NS),
            cpu_idle_ns: Some(1400 * SECOND_NS),
            memory_total_bytes: Some(128 * GIB),
            memory_available_bytes: Some(117 * GIB),
            ..Default::default()
        })),
        Body::CgroupSample(Box::new(CgroupSample {
            path: "/job".into(),
            memory_bytes: Some(19 * GIB),
            memory_limit_bytes: Some(64 * GIB),
            ..Default::default()
        })),
        Body::Overhead(Overhead {
            hits: Some(146_000),
            target_added_ns: Some(160_000_000),
            observer_cpu_ns: 380_000_000,
            observer_peak_rss_bytes: 24 * MIB,
            ..Default::default()
        }),
    ] {
        stream.add(body);
    }
    stream.failure(2, "cuMemAlloc_v2", 2).wait_seconds(1).exit(2, 1).wait_seconds(1).exit(1, 1);
    stream.add(Body::SessionEnd(EndReason::Exited.into()));
    stream
}
