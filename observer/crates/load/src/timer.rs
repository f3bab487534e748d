//! Sleeping to within microseconds. tokio's own timers round up to the next millisecond.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use observer_host::Clock;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub(super) struct PreciseTimer(AsyncFd<OwnedFd>, Clock);

impl PreciseTimer {
    pub fn new(clock: Clock) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        // SAFETY: it is given the only handle, so the descriptor stays open and the same.
        Ok(Self(unsafe { AsyncFd::register_with_interest(timer, Interest::READABLE) }?, clock))
    }

    pub async fn until(&self, due_ns: u64) -> io::Result<()> {
        while let left_ns @ 1.. = due_ns.saturating_sub(self.1.now_ns()) {
            let it_value = Duration::from_nanos(left_ns).try_into().map_err(io::Error::other)?;
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &once)?;
            self.0.readable().await?.clear_ready();
        }
        Ok(())
    }
}
