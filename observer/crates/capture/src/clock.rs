//! Time, as the loop and a session see it.

use std::io;
use std::time::Duration;

use observer_host::{Clock, monotonic_ns};

use crate::poller::Poller;

/// Tells the time and lets it pass. Tests use one that jumps ahead instead of waiting.
pub(crate) trait LoopClock {
    /// The time on the session's axis, which is Unix time that never steps.
    fn now_ns(&self) -> u64;

    /// A time that carries on when the agent starts a new axis.
    fn monotonic_ns(&self) -> u64;

    /// How far the wall clock has moved away from the session's axis.
    fn wall_offset_ns(&self) -> i64;

    /// The same axis, for the session's other threads.
    fn for_threads(&self) -> Clock;

    fn sleep(&self, pause: Duration);

    /// Waits for a watched descriptor, but no longer than `pause_ns`. True if a signal has come.
    fn wait(&self, poller: &Poller, pause_ns: Option<u64>) -> io::Result<bool>;
}

impl LoopClock for Clock {
    fn now_ns(&self) -> u64 {
        Clock::now_ns(*self)
    }

    fn monotonic_ns(&self) -> u64 {
        monotonic_ns()
    }

    fn wall_offset_ns(&self) -> i64 {
        Clock::wall_offset_ns(*self)
    }

    fn for_threads(&self) -> Clock {
        *self
    }

    fn sleep(&self, pause: Duration) {
        std::thread::sleep(pause);
    }

    fn wait(&self, poller: &Poller, pause_ns: Option<u64>) -> io::Result<bool> {
        poller.wait(pause_ns)
    }
}
