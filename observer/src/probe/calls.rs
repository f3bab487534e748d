//! One process's launches, copies and syncs, as a record.

use observer_ebpf::{Direction, Group, ON_DEVICE, ON_HOST};

use super::{
    Kit,
    budget::{Budget, Reading},
    ledger::Ledger,
    space::Space,
    usage::waits,
};
use crate::record::{Calls, Copies, Launches, Pid, Syncs};

/// The bytes of copies that name no direction, by the direction that their pointers gave.
#[derive(Default)]
pub(super) struct Directed([u64; Direction::COUNT]);

impl Directed {
    pub fn add(
        &mut self,
        kit: &Kit,
        ledger: &Ledger,
        space: &mut Space,
        [destination, source, bytes]: [u64; 3],
    ) {
        let mut is_on_device = |pointer| match pointer {
            ON_HOST | ON_DEVICE => Some(pointer == ON_DEVICE),
            // What the host can read is host memory. An address that it cannot read may be either
            // a device's, or one that was unmapped before we looked.
            _ => ledger
                .is_on_device(pointer)
                .or_else(|| space.mapping(kit, pointer).ok()?.map(|it| !it.readable)),
        };
        if let (Some(source), Some(destination)) = (is_on_device(source), is_on_device(destination))
        {
            let total = &mut self.0[Direction::between(source, destination) as usize];
            *total = total.wrapping_add(bytes);
        }
    }
}

/// `undirected_bytes` is the number counted, of which `directed` explains a part.
pub(super) fn record(
    pid: Pid,
    budget: &Budget,
    now: &Reading,
    undirected_bytes: u64,
    directed: &Directed,
) -> Calls {
    let (calls, _) = budget.estimate(now);
    let scaled = directed.0.map(|bytes| {
        (u128::from(bytes) * u128::from(calls.undirected_bytes)
            / u128::from(undirected_bytes.max(1))) as u64
    });
    let bytes = |direction: Direction| {
        calls.copy_bytes[direction as usize].saturating_add(scaled[direction as usize])
    };
    let [stream, event, device] = calls.syncs.map(waits);
    Calls {
        pid,
        launches: Launches {
            count: calls.launches,
            graphs: calls.graphs,
            sampling: budget.sampling(Group::Launch, now),
        },
        memory_calls: None,
        copies: Copies {
            pageable_bytes: None,
            total_ns: None,
            count: calls.copies,
            to_device_bytes: bytes(Direction::ToDevice),
            to_host_bytes: bytes(Direction::ToHost),
            on_device_bytes: bytes(Direction::OnDevice),
            on_host_bytes: bytes(Direction::OnHost),
            undetermined_bytes: scaled
                .into_iter()
                .fold(calls.undirected_bytes, u64::saturating_sub),
            sampling: budget.sampling(Group::Copy, now),
        },
        syncs: Syncs {
            stream,
            event,
            device,
            unfinished_ns: 0,
            spinning_ns: None,
            sampling: budget.sampling(Group::Sync, now),
        },
    }
}
