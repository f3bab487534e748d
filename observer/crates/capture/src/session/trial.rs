//! One run of a command that is compared with another.

use std::process::Child;
use std::{io, mem};

use observer_model::EndReason;

use super::merge::Lead;
use super::signals::Received;
use super::{Session, Signals};

/// Samples come once a second, which is too seldom for the peak of a short run.
const PAUSE_NS: u64 = 50_000_000;
/// A look costs some 20 microseconds for each.
const PROCESSES: usize = 16;

struct Trial<'a> {
    command: &'a Child,
    due_ns: u64,
    peak_bytes: Option<u64>,
}

impl Lead for Trial<'_> {
    fn turn(&mut self, session: &mut Session, is_time_up: bool) -> Option<EndReason> {
        let now_ns = session.clock.now_ns();
        if now_ns >= self.due_ns {
            self.due_ns = now_ns + PAUSE_NS;
            let peaks = session.supply.pids().take(PROCESSES).filter_map(|it| high_water(it.0));
            self.peak_bytes = self.peak_bytes.max(peaks.max());
        }
        Some(self.command).turn(session, is_time_up)
    }

    fn signal(&mut self, signal: Received) -> Option<EndReason> {
        signal.asks_to_stop().then_some(EndReason::Signal)
    }

    fn due_ns(&self) -> u64 {
        self.due_ns
    }
}

impl Session {
    /// Observes a command of ours, and ends what it leaves behind, which would disturb the next. Also
    /// gives the most host memory that any one of its processes held.
    pub fn run_trial(
        &mut self,
        signals: &Signals,
        command: &Child,
    ) -> io::Result<(EndReason, Option<u64>)> {
        let mut trial = Trial { command, due_ns: self.clock.now_ns() + PAUSE_NS, peak_bytes: None };
        let reason = self.follow(signals, &mut trial);
        self.end_family();
        // The kernel's figure is exact, but includes the copy of us that it was before its exec.
        let at_exit = peak_at_exit(command).filter(|&it| Some(it) > high_water(std::process::id()));
        // Ctrl-C reaches the command too, which may well go first.
        let is_stopped = std::iter::from_fn(|| signals.next()).any(Received::asks_to_stop);
        Ok((if is_stopped { EndReason::Signal } else { reason? }, trial.peak_bytes.max(at_exit)))
    }
}

fn high_water(pid: u32) -> Option<u64> {
    Some(procfs::process::Process::new(pid as i32).ok()?.status().ok()?.vmhwm? << 10)
}

/// Of the command and the descendants that it waited for. It stays to be reaped.
fn peak_at_exit(command: &Child) -> Option<u64> {
    let flags = libc::WEXITED | libc::WNOWAIT | libc::WNOHANG;
    // SAFETY: both are plain data, and the call writes only to them. libc's own has no usage.
    unsafe {
        let (mut info, mut usage) = mem::zeroed::<(libc::siginfo_t, libc::rusage)>();
        let result = libc::syscall(
            libc::SYS_waitid,
            libc::P_PID,
            command.id(),
            &raw mut info,
            flags,
            &raw mut usage,
        );
        (result == 0).then_some((usage.ru_maxrss as u64) << 10)
    }
}
