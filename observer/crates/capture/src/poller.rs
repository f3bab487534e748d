//! Sleeping until a descriptor is readable or a time has come.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

/// An edge-triggered epoll set. The kernel's ring is readable long before it is worth a wake-up, so
/// a level-triggered one would spin.
pub(crate) struct Poller {
    epoll: OwnedFd,
    /// epoll's own timeout counts in milliseconds, and a sampling window can be as short as one.
    timer: OwnedFd,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let poller = Self { epoll, timer };
        poller.watch(Some(poller.timer.as_raw_fd()))?;
        Ok(poller)
    }

    /// The watch ends when the descriptor is closed.
    pub fn watch(&self, descriptor: Option<RawFd>) -> io::Result<()> {
        self.add(descriptor, false)
    }

    /// Watches the descriptor for which [`Self::wait`] returns true.
    pub fn watch_signals(&self, descriptor: Option<RawFd>) -> io::Result<()> {
        self.add(descriptor, true)
    }

    fn add(&self, descriptor: Option<RawFd>, is_signal: bool) -> io::Result<()> {
        let Some(descriptor) = descriptor else { return Ok(()) };
        // SAFETY: the caller keeps the descriptor open during this call.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) };
        let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
        Ok(epoll::add(&self.epoll, descriptor, epoll::EventData::new_u64(is_signal.into()), flags)?)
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
            Ok((events, _)) => Ok(events.iter().any(|event| { event.data }.u64() != 0)),
            // The process was stopped and has been continued.
            Err(Errno::INTR) => Ok(false),
            Err(cause) => Err(cause.into()),
        }
    }
}

/// An eventfd with which one thread ends another's wait.
pub(crate) struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn wake(&self) {
        // The write fails only after 2^64 calls.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Needed only after a level-triggered `poll`. A [`Poller`] sees each call of `wake` anyway.
    pub fn reset(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
