//! The observed processes and threads, and the failure counters.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};
use observer_ebpf::{CountAndTime, Failure, Field, MAX_PROCESSES, ProcessState};
pub use observer_ebpf::{PendingCall, ThreadProbeState};

use crate::kernel::{Ids, current_task, member};

const MAX_THREADS: u32 = 16384;
pub const PF_EXITING: u32 = 0x4;

#[map]
pub static PROCESSES: HashMap<u32, ProcessState> = HashMap::with_max_entries(MAX_PROCESSES, 0);

/// Keyed by `task_struct` address, which the scheduler's tracepoints give without a read.
#[map]
pub static THREADS: HashMap<u64, ThreadProbeState> = HashMap::with_max_entries(MAX_THREADS, 0);

#[map]
static FAILURES: Array<u64> = Array::with_max_entries(Failure::COUNT as u32, 0);

/// Zeroes to insert from, since values are too big for the stack.
#[map]
static BLANK: Array<ProcessState> = Array::with_max_entries(1, 0);

#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the kernel owns the value, not the handle on its map")]
pub fn lookup<K, V>(map: &'static HashMap<K, V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: the maps are preallocated, so a value stays valid while the program runs. Fields that
    // several threads write are written with `add`.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

/// Inserts an all-zero value, unless another thread just has.
#[inline(always)]
pub fn insert_blank<K, V>(map: &'static HashMap<K, V>, key: &K) -> bool {
    const { assert!(size_of::<V>() <= size_of::<ProcessState>()) };
    let Some(blank) = BLANK.get_ptr(0) else { return false };
    // SAFETY: the blank is big enough, and every value type is plain data.
    map.insert(key, unsafe { &*blank.cast::<V>() }, BPF_NOEXIST.into()).is_ok()
}

/// The current thread's ids and process, if it is observed.
#[inline(always)]
pub fn observed() -> Option<(Ids, &'static mut ProcessState)> {
    let ids = Ids::current();
    Some((ids, lookup(&PROCESSES, &ids.pid)?))
}

/// The current thread, which must be of the observed process `pid`.
#[inline(always)]
pub fn current_thread(pid: u32) -> Option<&'static mut ThreadProbeState> {
    let task = current_task();
    if let Some(thread) = lookup(&THREADS, &task) {
        return Some(thread);
    }
    // Nothing would remove an entry that was made after the exit hook.
    if member::<u32>(task, Field::TaskFlags) & PF_EXITING != 0 {
        return None;
    }
    new_thread(task, pid)
}

#[inline(always)]
fn new_thread(task: u64, pid: u32) -> Option<&'static mut ThreadProbeState> {
    insert_blank(&THREADS, &task);
    let Some(thread) = lookup(&THREADS, &task) else {
        fail(Failure::ThreadTableFull);
        return None;
    };
    thread.pid = pid;
    Some(thread)
}

#[inline(always)]
pub fn add(counter: &mut u64, amount: u64) {
    use core::intrinsics::{AtomicOrdering, atomic_xadd};
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::Relaxed }>(counter, amount) };
}

#[inline(always)]
pub fn add_time(timed: &mut CountAndTime, duration_ns: u64) {
    add(&mut timed.count, 1);
    add(&mut timed.total_ns, duration_ns);
}

#[inline(always)]
pub fn fail(failure: Failure) {
    if let Some(counter) = FAILURES.get_ptr_mut(failure as u32) {
        // SAFETY: an array's values live as long as the map.
        add(unsafe { &mut *counter }, 1);
    }
}
