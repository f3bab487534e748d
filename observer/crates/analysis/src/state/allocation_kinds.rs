//! Counts the session's allocations by what they cost.

use observer_model::{Body, MemoryKind};

/// The session's allocations by cost. The totals do not tell a pool's cheap ones from the rest.
#[derive(Debug, Default)]
pub(crate) struct AllocationKinds {
    pub pooled: u64,
    pub other: u64,
}

impl AllocationKinds {
    pub fn push(&mut self, body: &Body) {
        match body {
            Body::Allocation(allocation) if allocation.kind == MemoryKind::Pool => self.pooled += 1,
            Body::Allocation(_) => self.other += 1,
            _ => {}
        }
    }
}
