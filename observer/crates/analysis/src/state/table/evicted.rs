//! Remembers the processes that the table has evicted.

use std::collections::HashMap;
use std::mem;

use observer_model::Pid;

/// How many pids of evicted processes are remembered at least. Seconds' worth in a fork storm,
/// which is far longer than any record is late.
pub(crate) const REMEMBERED: usize = 16_384;

/// The pids of evicted processes and when each ended, so that a repeated or late record does not
/// count one twice. When the newer half is full, the older is forgotten.
#[derive(Debug, Default)]
pub(super) struct EvictedPids {
    newer: HashMap<Pid, Option<u64>>,
    older: HashMap<Pid, Option<u64>>,
    /// Every forgotten process ended before this.
    pub complete_from_ns: u64,
}

impl EvictedPids {
    pub fn insert(&mut self, pid: Pid, end_ns: Option<u64>) {
        if self.newer.len() >= REMEMBERED {
            let ends = self.older.drain().filter_map(|(_, end_ns)| end_ns?.checked_add(1));
            self.complete_from_ns = ends.fold(self.complete_from_ns, u64::max);
            mem::swap(&mut self.newer, &mut self.older);
        }
        self.newer.insert(pid, end_ns);
    }

    /// `Some(None)` for one that was evicted while it ran.
    pub fn end_of(&self, pid: Pid) -> Option<Option<u64>> {
        self.newer.get(&pid).or_else(|| self.older.get(&pid)).copied()
    }
}
