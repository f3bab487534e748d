//! The ledger's sums.

use std::collections::BTreeMap;

use observer_model::{DeviceMemory, MemoryKind, MemoryTotals};

use super::LedgerBlock;

#[derive(Default)]
pub(super) struct LedgerTotals {
    device: MemoryTotals,
    pinned: MemoryTotals,
    by_device: BTreeMap<Option<u16>, MemoryTotals>,
    /// The most device memory since it was last taken.
    high_bytes: u64,
}

impl LedgerTotals {
    pub fn report(&self) -> (MemoryTotals, MemoryTotals, Vec<DeviceMemory>) {
        let by_device = (self.by_device.iter())
            .map(|(ordinal, &totals)| DeviceMemory { ordinal: ordinal.map(u32::from), totals });
        (self.device, self.pinned, by_device.collect())
    }

    pub fn take_high_bytes(&mut self) -> Option<u64> {
        Some(std::mem::take(&mut self.high_bytes))
            .filter(|&high_bytes| high_bytes > self.device.live_bytes)
    }

    pub fn allocate(&mut self, block: LedgerBlock) {
        self.update(block, |totals| {
            totals.allocations += 1;
            hold(totals, block);
        });
        if block.kind != MemoryKind::Pinned {
            self.high_bytes = self.high_bytes.max(self.device.live_bytes);
        }
    }

    pub fn free(&mut self, block: LedgerBlock) {
        self.update(block, |totals| totals.frees += 1);
        self.forget(block);
    }

    pub fn unfree(&mut self, block: LedgerBlock) {
        self.update(block, |totals| {
            totals.frees -= 1;
            hold(totals, block);
        });
    }

    pub fn forget(&mut self, block: LedgerBlock) {
        self.update(block, |totals| {
            totals.live_bytes = totals.live_bytes.saturating_sub(block.bytes)
        });
    }

    pub fn fail(&mut self, block: LedgerBlock) {
        self.update(block, |totals| totals.failed += 1);
    }

    fn update(&mut self, block: LedgerBlock, change: impl Fn(&mut MemoryTotals)) {
        if block.kind == MemoryKind::Pinned {
            change(&mut self.pinned);
        } else {
            change(&mut self.device);
            change(self.by_device.entry(block.ordinal).or_default());
        }
    }
}

fn hold(totals: &mut MemoryTotals, block: LedgerBlock) {
    totals.live_bytes = totals.live_bytes.saturating_add(block.bytes);
    totals.peak_bytes = totals.peak_bytes.max(totals.live_bytes);
}
