//! Records about memory, for tests. Sizes are in MiB, and the device is the first.

use super::fixture::{MIB, Stream};
use crate::record::*;

impl Stream {
    /// Process 1, and an empty GPU of 1,000 MiB.
    pub fn on_gpu(ebpf: bool) -> Self {
        let mut stream = Self::new(ebpf);
        stream.device(0).used(0).process(1, "job");
        stream
    }

    pub fn used(&mut self, mib: u64) -> &mut Self {
        let (used_bytes, total_bytes) = (Some(mib * MIB), Some(1000 * MIB));
        self.add(Body::DeviceSample(
            DeviceSample { used_bytes, total_bytes, ..Default::default() }.into(),
        ))
    }

    pub fn charged(&mut self, pid: u32, mib: u64) -> &mut Self {
        let (pid, used_bytes) = (Some(Pid(pid)), Some(mib * MIB));
        self.add(Body::DeviceProcess(DeviceProcess { pid, used_bytes, ..Default::default() }))
    }

    pub fn allocate(&mut self, pid: u32, mib: u64) -> &mut Self {
        let (pid, kind, ordinal) = (Pid(pid), MemoryKind::Plain, Some(0));
        self.add(Body::Allocation(Allocation {
            pid,
            tid: 0,
            kind,
            ordinal,
            address: 1,
            bytes: mib * MIB,
        }))
    }

    pub fn free(&mut self, pid: u32, mib: u64) -> &mut Self {
        let (pid, bytes, ordinal) = (Pid(pid), Some(mib * MIB), Some(0));
        self.add(Body::Free(Free { pid, bytes, ordinal, ..Default::default() }))
    }

    pub fn ledger(&mut self, pid: u32, mib: u64) -> &mut Self {
        let totals = MemoryTotals { live_bytes: mib * MIB, ..Default::default() };
        let by_device = vec![DeviceMemory { ordinal: Some(0), totals }];
        let memory = Memory { pid: Pid(pid), device: totals, by_device, ..Default::default() };
        self.add(Body::Memory(memory.into()))
    }

    pub fn tensors(&mut self, pid: u32, allocated: u64, reserved: u64) -> &mut Self {
        self.add(Body::Allocator(Box::new(Allocator {
            pid: Pid(pid),
            ordinal: Some(0),
            allocated_bytes: allocated * MIB,
            reserved_bytes: Some(reserved * MIB),
            ..Default::default()
        })))
    }

    /// The only site of its pool.
    pub fn site(&mut self, pid: u32, pool: Pool, frame: Frame, mib: u64) -> &mut Self {
        let site =
            Site { stack: vec![frame], live_bytes: mib * MIB, live_count: 1, ..Default::default() };
        self.add(Body::Sites(Sites { pid: Pid(pid), pool, exact: true, sites: vec![site] }))
    }
}
