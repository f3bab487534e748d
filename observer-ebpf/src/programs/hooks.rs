//! What the tracepoints that the budget can detach have in common.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use observer_ebpf::{HOOK_HITS_PER_EVENT, Hook, Kind, ProcessState};

use crate::kernel::{CONFIG, Ids, setting};
use crate::ring::notify;

/// When each hook was last attached, which the observer writes. `u64::MAX` while it is detached.
#[map]
static HOOKS: Array<u64> = Array::with_max_entries(Hook::COUNT as u32, 0);

/// Anything that the hook noted before this time is stale.
#[inline(always)]
pub fn attached_ns(hook: Hook) -> u64 {
    HOOKS.get(hook as u32).copied().unwrap_or(0)
}

#[inline(always)]
pub fn count_hit(hook: Hook, ids: Ids, process: &mut ProcessState) {
    // Threads can lose an update, and the budget can bear that.
    let hits = process.hook_hits[hook as usize] + 1;
    process.hook_hits[hook as usize] = hits;
    if hits.is_multiple_of(HOOK_HITS_PER_EVENT) && setting(&CONFIG.budgeted) != 0 {
        notify(Kind::HookSpent, ids, hook as u32);
    }
}
