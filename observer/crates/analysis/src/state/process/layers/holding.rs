//! What a process holds now, for the live view.

use super::{LayerTracker, OrdinalMap};
use crate::state::devices::DeviceTable;

/// Of one GPU, by one process or by several.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuHolding {
    /// Whether it holds any, by the latest reading, however old that is.
    pub is_held: bool,
    /// The best figure.
    pub held_bytes: Option<u64>,
    pub driver_bytes: Option<u64>,
    pub traced_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    pub utilization_percent: Option<u64>,
}

impl LayerTracker {
    /// By device index. What the driver said before `fresh_ns` is no longer given.
    pub fn holdings(
        &self,
        map: &OrdinalMap,
        devices: &DeviceTable,
        fresh_ns: u64,
    ) -> impl Iterator<Item = (Option<u32>, GpuHolding)> {
        self.places(map).into_iter().map(move |place| {
            let snapshot = self.snapshot(self.updated_ns, place, map, devices);
            let level = snapshot.level;
            let reading = place.index().and_then(|index| self.readings.get(&index));
            let present = reading.filter(|reading| !reading.has_left);
            let fresh = present.filter(|reading| reading.at_ns >= fresh_ns);
            let is_probed = self.ledger_ns.is_some() || level.reserved_bytes.is_some();
            // The ledger lacks the context, and all that is older than the attach. So it stands in
            // for a driver that never tells, and not for one that has stopped answering.
            let is_known = match self.is_listed_by_driver(place) {
                true => fresh.is_some(),
                false => is_probed,
            };
            let holding = GpuHolding {
                is_held: present.is_some() || level.held_bytes > 0,
                held_bytes: is_known.then_some(level.held_bytes),
                driver_bytes: fresh.and_then(|reading| reading.bytes),
                traced_bytes: self.ledger_ns.map(|_| snapshot.traced_bytes),
                reserved_bytes: level.reserved_bytes,
                allocated_bytes: level.allocated_bytes,
                utilization_percent: fresh
                    .and_then(|reading| reading.utilization_percent)
                    .map(u64::from),
            };
            (place.index(), holding)
        })
    }
}
