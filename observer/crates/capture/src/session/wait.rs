//! Sleeping until a descriptor has news or a time has come, and the ticks that a loop wakes for.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use observer_model::SECOND_NS;
use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// Watches for edges: the kernel's ring is readable long before it is worth a wake-up.
pub struct Waiter {
    epoll: OwnedFd,
    /// epoll's own timeout counts in milliseconds, and a window can be as short as one.
    timer: OwnedFd,
}

impl Waiter {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        watch(&epoll, &timer, false)?;
        Ok(Self { epoll, timer })
    }

    /// The watch ends when the descriptor is closed.
    pub fn watch(&self, descriptor: Option<RawFd>, is_signal: bool) -> io::Result<()> {
        // SAFETY: it is borrowed for one call, during which its owner is.
        let borrowed = descriptor.map(|it| unsafe { BorrowedFd::borrow_raw(it) });
        borrowed.map_or(Ok(()), |it| watch(&self.epoll, it, is_signal))
    }

    /// Waits no longer than `pause_ns`, if that is given. True if a signal has come.
    pub fn wait(&self, pause_ns: Option<u64>) -> io::Result<bool> {
        let no_time = Timespec::default();
        if let Some(pause_ns @ 1..) = pause_ns {
            let it_value = Duration::from_nanos(pause_ns).try_into().map_err(io::Error::other)?;
            let once = Itimerspec { it_interval: no_time, it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        }
        let mut events = [MaybeUninit::uninit(); 8];
        match epoll::wait(&self.epoll, &mut events, (pause_ns == Some(0)).then_some(&no_time)) {
            Ok((events, _)) => Ok(events.iter().any(|it| { it.data }.u64() != 0)),
            // We were stopped, and go on.
            Err(Errno::INTR) => Ok(false),
            Err(cause) => Err(cause.into()),
        }
    }
}

fn watch(epoll: &OwnedFd, descriptor: impl AsFd, is_signal: bool) -> io::Result<()> {
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
    Ok(epoll::add(epoll, descriptor, epoll::EventData::new_u64(is_signal.into()), flags)?)
}

/// One thread rings it to end another's wait. It is never read.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn ring(&self) {
        // It fails only when it has been rung 2^64 times.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn descriptor(&self) -> RawFd {
        std::os::fd::AsRawFd::as_raw_fd(&self.0)
    }
}

/// Something that is done once a period. Ticks that were missed are not made up for.
pub struct Tick {
    pub due_ns: u64,
    period_ns: u64,
}

impl Tick {
    /// One for each interval and one for each second, both in step with sources that count from
    /// `epoch_ns`, so that one wake-up of a CPU serves all.
    pub fn pair(epoch_ns: u64, interval: Duration, now_ns: u64) -> (Self, Self) {
        let mut tenth = Self { due_ns: epoch_ns, period_ns: SECOND_NS / 10 };
        tenth.fire(now_ns + SECOND_NS / 20);
        let interval = Self { due_ns: epoch_ns, period_ns: interval.as_nanos() as u64 };
        (interval, Self { period_ns: SECOND_NS, ..tenth })
    }

    pub fn fire(&mut self, now_ns: u64) -> bool {
        let late_ns = now_ns.checked_sub(self.due_ns);
        self.due_ns += late_ns.map_or(0, |it| (it / self.period_ns + 1) * self.period_ns);
        late_ns.is_some()
    }
}
