//! The loop that waits for events, marks, signals and ticks.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    process::Child,
    time::Duration,
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::{Interest, unix::AsyncFd};

use super::{Session, Signals};
use crate::record::{EndReason, Pid, SECOND_NS};

impl Session {
    /// Observes until the processes have gone, the duration is over, or a signal says to stop. With a
    /// `command` of ours, it is that command's exit that counts, and signals are passed on to it.
    pub fn run(&mut self, signals: &Signals, command: Option<&Child>) -> io::Result<EndReason> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        runtime.block_on(self.merge(signals, command))
    }

    async fn merge(&mut self, signals: &Signals, command: Option<&Child>) -> io::Result<EndReason> {
        // tokio's timer wheel would wake us twice for each tick.
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        // SAFETY: the timer, the signals, the probes and the marks outlive their watches.
        let watch =
            |descriptor| unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        let expired = watch(timer.as_raw_fd())?;
        let signalled = watch(signals.descriptor())?;
        let events = self.probes().map(|it| watch(it.descriptor())).transpose()?;
        let marked = self.marks.descriptor().map(watch).transpose()?;
        let began_ns = self.clock.now_ns();
        let interval_ns = self.settings.interval.as_nanos() as u64;
        let end_ns = self
            .settings
            .duration
            .map_or(u64::MAX, |it| began_ns.saturating_add(it.as_nanos() as u64));
        // In step with the sources, so that one wake-up of a CPU serves both.
        let mut tick_ns = self.sources.epoch_ns();
        let mut second_ns = next(tick_ns, SECOND_NS / 10, began_ns + SECOND_NS / 20);
        loop {
            let has_more = self.drain();
            self.take_marks();
            let now_ns = self.clock.now_ns();
            if now_ns >= second_ns {
                second_ns = next(second_ns, SECOND_NS, now_ns);
                self.each_second();
                self.watch_progress(command);
            }
            if now_ns >= tick_ns {
                tick_ns = next(tick_ns, interval_ns, now_ns);
                self.each_interval();
            }
            self.flush();
            let is_over = match command {
                Some(child) => !self.family.contains(Pid(child.id())),
                None => self.family.pids().next().is_none(),
            };
            if is_over {
                return Ok(EndReason::Exited);
            } else if now_ns >= end_ns {
                return Ok(EndReason::Duration);
            }

            let due_ns = self.probes().map_or(u64::MAX, |it| it.due_ns());
            let wake_ns = tick_ns.min(second_ns).min(end_ns).min(due_ns);
            arm(&timer, wake_ns.saturating_sub(self.clock.now_ns()))?;
            tokio::select! {
                biased;
                ready = signalled.readable() => {
                    ready?.clear_ready();
                    while let Some(signal) = signals.next() {
                        match command {
                            Some(child) => signal.forward(child),
                            None if signal.asks_to_stop() => return Ok(EndReason::Signal),
                            None => {}
                        }
                    }
                    self.look_for_exits();
                }
                woken = edge(events.as_ref()) => woken?,
                woken = edge(marked.as_ref()) => woken?,
                () = tokio::task::yield_now(), if has_more => {}
                ready = expired.readable() => ready?.clear_ready(),
            }
        }
    }
}

/// Waits until there is something new to read, which without a descriptor is never.
async fn edge(watched: Option<&AsyncFd<RawFd>>) -> io::Result<()> {
    match watched {
        Some(watched) => watched.readable().await.map(|mut ready| ready.clear_ready()),
        None => std::future::pending().await,
    }
}

fn arm(timer: &OwnedFd, pause_ns: u64) -> io::Result<()> {
    // Zero would disarm it.
    let it_value = Duration::from_nanos(pause_ns.max(1)).try_into().map_err(io::Error::other)?;
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(timer, TimerfdTimerFlags::empty(), &once)?;
    Ok(())
}

/// Ticks that were missed are not made up for.
fn next(last_ns: u64, period_ns: u64, now_ns: u64) -> u64 {
    last_ns + ((now_ns - last_ns) / period_ns + 1) * period_ns
}
