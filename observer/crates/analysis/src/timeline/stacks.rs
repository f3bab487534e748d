//! Whole call stacks with the memory that each held, for flame graphs and profiles.

use observer_model::{Body, Frame, Pid, Pool, Record};

use crate::bounded::TopMap;
use crate::numbers::total;
use crate::state::process::code;

/// Four pools for each of the ranks of a host.
const SNAPSHOTS: usize = 64;
/// More than a record has.
const SITES: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct MemoryStack {
    pub pid: Pid,
    pub rank: Option<u32>,
    pub pool: Pool,
    /// If not, it held at least this much.
    pub exact: bool,
    /// Innermost first.
    pub frames: Vec<Frame>,
    pub live_bytes: u64,
    pub live_count: u64,
    pub is_growing: bool,
}

/// Of each process and pool, from when its sites held the most. A job that ends well holds
/// nothing by then, and one that leaks holds the most at its end.
#[derive(Debug, Default)]
pub(super) struct MemoryStacks(TopMap<(Pid, Pool), (u64, Vec<MemoryStack>), SNAPSHOTS>);

impl MemoryStacks {
    pub fn push(&mut self, record: &Record, rank: Option<u32>) {
        let Body::Sites(sites) = &record.body else { return };
        let (key, bytes) =
            ((sites.pid, sites.pool), total(sites.sites.iter().map(|site| site.live_bytes)));
        let fullest =
            self.0.take(&key).filter(|snapshot| snapshot.0 > bytes).unwrap_or_else(|| {
                let held = sites.sites.iter().filter(|site| site.live_bytes > 0).take(SITES);
                let stacks = held.map(|site| MemoryStack {
                    pid: sites.pid,
                    rank,
                    pool: sites.pool,
                    exact: sites.exact,
                    frames: code::bounded(&site.stack),
                    live_bytes: site.live_bytes,
                    live_count: site.live_count,
                    is_growing: site.growth.is_some(),
                });
                (bytes, stacks.collect())
            });
        self.0.put(key, fullest.0, fullest);
    }

    pub fn all(&self) -> Vec<MemoryStack> {
        self.0.values().flat_map(|snapshot| snapshot.1.clone()).collect()
    }
}
