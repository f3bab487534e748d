//! What one process holds of each layer of memory.

use std::collections::BTreeMap;

use observer_model::{Body, MemoryKind};

use super::POLL_NS;
use crate::state::phases::change::{ChangeKind, ChangeQueue, MemoryMove, MoveCause, TimeSpan};
use crate::state::phases::rank_group::RankGroup;
use crate::state::phases::tally::Quantity::*;
use crate::state::phases::tally::{Quantity, TallySubject};

/// Layers, each once for every device.
const PARTS: usize = 64;
/// The driver has named a process by then, if it was on the device at the attach.
const DRIVER_DELAY_NS: u64 = 6 * POLL_NS;

/// A layer, and the device if it is read device by device.
type MemoryPart = (Quantity, u32);

#[derive(Clone, Debug, Default)]
pub(super) struct MemoryMeter {
    born_ns: u64,
    parts: BTreeMap<MemoryPart, HeldMemory>,
}

#[derive(Clone, Copy, Debug, Default)]
struct HeldMemory {
    bytes: u64,
    read_ns: Option<u64>,
    /// The most that single allocations have shown since the last reading.
    seen_bytes: u64,
}

struct MemoryReading {
    part: MemoryPart,
    bytes: u64,
    /// The most since the reading before.
    high_bytes: u64,
    period_ns: u64,
    /// If it is the first, it is of memory from before the attach.
    may_be_old: bool,
}

impl MemoryMeter {
    pub fn new(born_ns: u64) -> Self {
        Self { born_ns, ..Self::default() }
    }

    pub fn push(
        &mut self,
        queue: &mut ChangeQueue,
        group: RankGroup,
        at_ns: u64,
        body: &Body,
        predates: bool,
    ) {
        let slow_ns = POLL_NS.max(queue.interval_ns);
        let polled = |part, bytes| MemoryReading {
            part,
            bytes,
            high_bytes: 0,
            period_ns: slow_ns,
            may_be_old: predates,
        };
        let period_ns = queue.interval_ns;
        let readings = match body {
            Body::Allocation(allocation) if allocation.kind != MemoryKind::Pinned => {
                return self
                    .call(queue, group, at_ns, |held| held.saturating_add(allocation.bytes));
            }
            Body::Free(free) if !free.pinned => {
                return self.call(queue, group, at_ns, |held| {
                    held.saturating_sub(free.bytes.unwrap_or(0))
                });
            }
            Body::Memory(memory) => {
                let high_bytes = memory.high_bytes.unwrap_or(0);
                let reading = polled((DeviceMemory, 0), memory.device.live_bytes);
                [Some(MemoryReading { high_bytes, period_ns, may_be_old: false, ..reading }), None]
            }
            Body::Allocator(allocator) => {
                let reading = allocator
                    .ordinal
                    .map(|ordinal| polled((AllocatorMemory, ordinal), allocator.allocated_bytes));
                [
                    reading.map(|new| MemoryReading {
                        high_bytes: allocator.high_bytes,
                        period_ns,
                        ..new
                    }),
                    None,
                ]
            }
            Body::DeviceProcess(usage) => {
                let may_be_old = predates && at_ns < self.born_ns + DRIVER_DELAY_NS;
                let reading =
                    usage.used_bytes.map(|bytes| polled((DriverMemory, usage.index), bytes));
                [reading.map(|new| MemoryReading { may_be_old, ..new }), None]
            }
            Body::ProcessSample(sample) => {
                [(HostMemory, sample.host_bytes()), (Swap, sample.swap_bytes)]
                    .map(|(layer, bytes)| Some(polled((layer, 0), bytes?)))
            }
            _ => return,
        };
        for reading in readings.into_iter().flatten() {
            self.read(queue, group, at_ns, &reading);
        }
    }

    fn read(
        &mut self,
        queue: &mut ChangeQueue,
        group: RankGroup,
        at_ns: u64,
        reading: &MemoryReading,
    ) {
        if self.parts.len() >= PARTS && !self.parts.contains_key(&reading.part) {
            return;
        }
        let held = self.parts.entry(reading.part).or_default();
        if held.read_ns >= Some(at_ns) {
            return;
        }
        let new = HeldMemory { bytes: reading.bytes, read_ns: Some(at_ns), seen_bytes: 0 };
        let old = std::mem::replace(held, new);
        // A high that single allocations have shown is already in its right phase.
        let high_bytes = if reading.high_bytes > old.seen_bytes { reading.high_bytes } else { 0 };
        let rise_bytes = high_bytes.saturating_sub(old.bytes) as f64;
        let by_bytes = reading.bytes as f64 - old.bytes as f64;
        if by_bytes != 0.0 || rise_bytes > 0.0 || old.read_ns.is_none() {
            let is_old = reading.may_be_old && old.read_ns.is_none();
            let cause = if is_old { MoveCause::Visibility } else { MoveCause::Work };
            let span =
                TimeSpan::polled(old.read_ns.unwrap_or(self.born_ns), at_ns, reading.period_ns, 0);
            let layer = reading.part.0;
            if layer == Swap && !is_old {
                queue.sums(
                    group,
                    span,
                    TallySubject::Lane(group),
                    [(SwapMoved, Some(by_bytes.abs()))],
                );
            }
            queue.put(
                group,
                span,
                ChangeKind::Move(MemoryMove { group, layer, by_bytes, rise_bytes, cause }),
            );
        }
    }

    /// One allocation or free, whose time is exact.
    fn call(
        &mut self,
        queue: &mut ChangeQueue,
        group: RankGroup,
        at_ns: u64,
        after: impl Fn(u64) -> u64,
    ) {
        let held = self.parts.entry((DeviceMemory, 0)).or_default();
        if held.read_ns < Some(at_ns) {
            let before = held.bytes;
            held.bytes = after(before);
            held.seen_bytes = held.seen_bytes.max(held.bytes).max(before);
            shift(
                queue,
                group,
                at_ns,
                DeviceMemory,
                held.bytes as f64 - before as f64,
                MoveCause::Work,
            );
        }
    }

    pub fn release(&self, queue: &mut ChangeQueue, group: RankGroup, at_ns: u64, cause: MoveCause) {
        for (&(layer, _), held) in &self.parts {
            shift(queue, group, at_ns, layer, -(held.bytes as f64), cause);
        }
    }

    pub fn transfer(&self, queue: &mut ChangeQueue, [from, to]: [RankGroup; 2], at_ns: u64) {
        self.release(queue, from, at_ns, MoveCause::Visibility);
        for (&(layer, _), held) in &self.parts {
            shift(queue, to, at_ns, layer, held.bytes as f64, MoveCause::Visibility);
        }
    }
}

fn shift(
    queue: &mut ChangeQueue,
    group: RankGroup,
    at_ns: u64,
    layer: Quantity,
    by_bytes: f64,
    cause: MoveCause,
) {
    let kind = ChangeKind::Move(MemoryMove { group, layer, by_bytes, rise_bytes: 0.0, cause });
    queue.put(group, TimeSpan::between(at_ns, at_ns), kind);
}
