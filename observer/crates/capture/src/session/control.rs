//! What a session does to the job's processes besides taking their records.

use std::io;
use std::time::Duration;

use observer_host::Clock;
use observer_host::threads::profile::Profiler;
use observer_model::Pid;
use rustix::process::{self, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::stacks::StackSnapshot;

/// Sends a signal to one process, and never to a later holder of its pid.
pub(super) type SignalSender = Box<dyn Fn(Signal)>;

/// Tests replace this, so that a scripted job's pids are never read or signalled.
pub(super) trait ProcessControl {
    /// See [`StackSnapshot::start`].
    fn read_stacks(
        &self,
        now_ns: u64,
        pids: Vec<Pid>,
        may_sample: bool,
        pause: Duration,
    ) -> io::Result<StackSnapshot>;

    /// See [`Profiler::start`].
    fn start_profiler(&self, clock: Clock, is_fast: bool) -> io::Result<Profiler>;

    /// `None` if the process has gone, or is in `spared_group`.
    fn open(&self, pid: Pid, spared_group: Option<process::Pid>) -> Option<SignalSender>;
}

pub(super) struct HostProcessControl;

impl ProcessControl for HostProcessControl {
    fn read_stacks(
        &self,
        now_ns: u64,
        pids: Vec<Pid>,
        may_sample: bool,
        pause: Duration,
    ) -> io::Result<StackSnapshot> {
        StackSnapshot::start(now_ns, pids, may_sample, pause)
    }

    fn start_profiler(&self, clock: Clock, is_fast: bool) -> io::Result<Profiler> {
        Profiler::start(clock, is_fast)
    }

    fn open(&self, pid: Pid, spared_group: Option<process::Pid>) -> Option<SignalSender> {
        let pid = process::Pid::from_raw(pid.0 as i32)?;
        if spared_group.is_some_and(|group| process::getpgid(Some(pid)) == Ok(group)) {
            return None;
        }
        let handle = pidfd_open(pid, PidfdFlags::empty()).ok()?;
        // Sending fails if the process has exited meanwhile, which is as good.
        Some(Box::new(move |signal| _ = pidfd_send_signal(&handle, signal)))
    }
}
