//! Copied bytes by direction.

use observer_ebpf::{Action, CallEvent, Direction, Failure, Kind, ON_DEVICE, ON_HOST};

use crate::{
    calls::Call,
    kernel::read_user,
    ring::{Priority, Slot},
    state::{add, fail},
};

/// Bounded by the verifier's patience.
const MAX_BATCH: u64 = 128;
const MEMORY_HOST: u64 = 1;
const MEMORY_UNIFIED: u64 = 4;

#[inline(never)]
pub fn copy(call: &mut Call) {
    add(&mut call.process.calls.copies, 1);
    let bytes = call.operand(2).wrapping_mul(call.operand(3)).wrapping_mul(call.operand(4));
    let mut direction = call.operand(5);
    if call.row.action == Action::CopyTyped as u32 {
        let (destination, source) = (direction, call.operand(6));
        direction = Direction::between(source != MEMORY_HOST, destination != MEMORY_HOST) as u64;
        if source == MEMORY_UNIFIED || destination == MEMORY_UNIFIED {
            // A side whose type is stated need not have set its pointer.
            let pointer = |kind, index| match kind {
                MEMORY_UNIFIED => call.operand(index),
                MEMORY_HOST => ON_HOST,
                _ => ON_DEVICE,
            };
            let (destination, source) = (pointer(destination, 0), pointer(source, 1));
            return undirected(call, destination, source, bytes);
        }
    }
    match call.process.calls.copy_bytes.get_mut(direction as usize) {
        Some(total) => add(total, bytes),
        None => undirected(call, call.operand(0), call.operand(1), bytes),
    }
}

#[inline(never)]
pub fn batch(call: &mut Call) {
    let (destinations, sources, sizes) = (call.operand(0), call.operand(1), call.operand(2));
    let count = call.operand(3);
    add(&mut call.process.calls.copies, count);
    if count > MAX_BATCH {
        fail(Failure::BatchTruncated);
    }
    for index in 0..count.min(MAX_BATCH) {
        let element = |array: u64| read_user::<u64>(array + 8 * index);
        match (element(destinations), element(sources), element(sizes)) {
            (Some(destination), Some(source), Some(bytes)) => {
                undirected(call, destination, source, bytes)
            }
            _ => return fail(Failure::ArgumentUnreadable),
        }
    }
}

/// Only the ledger knows which pointers are device memory, and it is in user space.
#[inline(never)]
fn undirected(call: &mut Call, destination: u64, source: u64, bytes: u64) {
    add(&mut call.process.calls.undirected_bytes, bytes);
    if let Some(slot) = Slot::<CallEvent>::reserve(Priority::Call, Kind::Copy, call.ids, 0) {
        slot.event.operands = [destination, source, bytes, 0];
        slot.event.result = 0;
        slot.send();
    }
}
