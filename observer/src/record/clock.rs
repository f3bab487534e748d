//! The session's time axis.

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds in a second.
pub(crate) const SECOND_NS: u64 = 1_000_000_000;

/// Unix time that never steps: the monotonic clock, anchored to the wall clock once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    offset_ns: u64,
}

impl Clock {
    pub fn start() -> Self {
        let offset_ns = read_ns(ClockId::Realtime).wrapping_sub(read_ns(ClockId::Monotonic));
        Self { offset_ns }
    }

    pub fn now_ns(self) -> u64 {
        self.at_monotonic(read_ns(ClockId::Monotonic))
    }

    /// Puts a `CLOCK_MONOTONIC` reading, which is what eBPF gives, on this axis.
    pub fn at_monotonic(self, monotonic_ns: u64) -> u64 {
        monotonic_ns.wrapping_add(self.offset_ns)
    }

    /// How far the wall clock has moved away from this axis.
    pub fn wall_offset_ns(self) -> i64 {
        read_ns(ClockId::Realtime).wrapping_sub(self.now_ns()) as i64
    }
}

fn read_ns(id: ClockId) -> u64 {
    let time = clock_gettime(id);
    time.tv_sec as u64 * SECOND_NS + time.tv_nsec as u64
}
