//! The session's time axis.

use std::fs;
use std::time::SystemTime;

use observer_model::SECOND_NS;
use rustix::time::{ClockId, clock_gettime};

/// Unix time that never steps: the monotonic clock, anchored to the wall clock once.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    offset_ns: u64,
    /// How far our monotonic clock is ahead of the kernel's own.
    namespace_ns: i64,
}

impl Clock {
    pub fn start() -> Self {
        let offset_ns = wall_ns().wrapping_sub(monotonic_ns());
        Self { offset_ns, namespace_ns: namespace_ns().unwrap_or(0) }
    }

    pub fn now_ns(self) -> u64 {
        monotonic_ns().wrapping_add(self.offset_ns)
    }

    /// Converts a time from an eBPF program, which is `CLOCK_MONOTONIC` outside any time namespace.
    pub fn at_monotonic(self, monotonic_ns: u64) -> u64 {
        monotonic_ns.wrapping_add_signed(self.namespace_ns).wrapping_add(self.offset_ns)
    }

    /// How far the wall clock has moved away from this axis.
    pub fn wall_offset_ns(self) -> i64 {
        wall_ns().wrapping_sub(self.now_ns()) as i64
    }
}

/// Read through libc, where a test can step it for one program.
fn wall_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

/// The monotonic time, for state that lives longer than one session's [`Clock`].
pub fn monotonic_ns() -> u64 {
    read_ns(ClockId::Monotonic)
}

/// The time since boot, which is the scale of a process's start time in procfs.
pub(crate) fn boottime_ns() -> u64 {
    read_ns(ClockId::Boottime)
}

/// The unit of times in procfs.
pub(crate) fn tick_ns() -> u64 {
    SECOND_NS / rustix::param::clock_ticks_per_second()
}

pub(crate) fn ticks_since_boot() -> u64 {
    boottime_ns() / tick_ns()
}

fn read_ns(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec as u64 * SECOND_NS + time.tv_nsec as u64
}

fn namespace_ns() -> Option<i64> {
    // The file describes our children's namespace, which older kernels do not enter at an exec.
    let link = |name| fs::read_link(format!("/proc/self/ns/{name}")).ok();
    if link("time")? != link("time_for_children")? {
        return None;
    }
    let offsets = fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(|word| word.parse::<i64>().ok());
    numbers.next()??.checked_mul(SECOND_NS as i64)?.checked_add(numbers.next()??)
}
