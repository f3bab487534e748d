//! Reads every thread's stack when progress stops, and ends a command that stays stalled.

mod schedule;

use std::io::{self, Write};
use std::time::Duration;

use observer_host::threads::{self, ProcessStacks};
use observer_model::units::duration;
use observer_model::{Body, Gap, Pid, SECOND_NS, Stall, Thread};

use self::schedule::SnapshotSchedule;
use super::Session;
use super::stacks::{self, MAX_PROCESSES, StackSnapshot};

/// Between the two readings. A snapshot begins a second before a stall is due, to be done by then.
const READING_PAUSE: Duration = Duration::from_millis(800);
/// For one snapshot. Naming the frames in PyTorch's libraries can take seconds.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(20);
/// The same at the end of a session that was not asked for stacks.
const FINISH_TIMEOUT: Duration = Duration::from_secs(3);
/// If we get no turn for this long, we were stopped, and most likely the job with us.
const SUSPENSION_NS: u64 = 5 * SECOND_NS;
/// How many processes are checked for output. The first processes of a job are those that print.
const MAX_WRITERS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum SnapshotPurpose {
    Stall,
    /// `--stall-timeout` ends the job, unless it shows progress while the stacks are read.
    Timeout,
    /// The stacks are recorded whatever they show.
    Diagnosis,
}

#[derive(Default)]
pub(super) struct Watchdog {
    /// Set under the agent, whose sessions share one allowance of CPU time for snapshots.
    pub shares_cpu_time: bool,
    timeout_ns: Option<u64>,
    current: Option<(StackSnapshot, SnapshotPurpose)>,
    /// The previous snapshot, whose thread may hang with the job. Until that thread has ended, only
    /// a timeout starts another.
    previous: Option<StackSnapshot>,
    recorded_snapshots: u32,
    schedule: SnapshotSchedule,
    checked_ns: u64,
    /// The timeout counts from no earlier than this.
    timeout_reset_ns: u64,
    written_bytes: u64,
}

impl Watchdog {
    pub fn new(stall_timeout: Option<Duration>) -> Self {
        let timeout_ns =
            stall_timeout.map(|timeout| timeout.as_nanos().try_into().unwrap_or(u64::MAX));
        Self { timeout_ns, ..Self::default() }
    }
}

impl Session {
    /// For `diagnose`: reads every stack now, and again after `pause`.
    pub fn read_stacks(&mut self, pause: Duration) -> io::Result<()> {
        self.flush();
        self.start_snapshot(SnapshotPurpose::Diagnosis, pause)
    }

    /// Waits for the stacks that [`Self::read_stacks`] began to read.
    pub fn await_stacks(&mut self) {
        self.await_snapshot(SNAPSHOT_TIMEOUT);
    }

    /// Call once a second.
    pub(super) fn watch_progress(&mut self, may_end_job: bool) {
        if self.kill_ns.is_some() {
            return self.kill_if_due();
        }
        let now_ns = self.clock.now_ns();
        let timeout_ns = self.watchdog.timeout_ns.filter(|_| may_end_job);
        if timeout_ns.is_some() {
            self.reset_timeout_if_alive(now_ns);
        }
        if let Some((snapshot, _)) = &mut self.watchdog.current {
            let age = Duration::from_nanos(now_ns.saturating_sub(snapshot.began_ns));
            if snapshot.collect(Duration::ZERO) || age >= SNAPSHOT_TIMEOUT {
                self.conclude_snapshot();
            }
        } else if self.due_snapshot(now_ns, timeout_ns).is_some() {
            // The analysis has not seen this second's counters yet, and they may show progress.
            self.flush();
            let Some(purpose) = self.due_snapshot(now_ns, timeout_ns) else { return };
            self.watchdog.schedule.note_snapshot(self.analysis.hangs(), now_ns);
            if let Err(error) = self.start_snapshot(purpose, READING_PAUSE) {
                log::warn!("cannot read stacks: {error}");
            }
        }
    }

    /// Call before the session ends. From here on no timeout ends the job.
    pub(super) fn finish_watching(&mut self) {
        if let Some((_, purpose @ SnapshotPurpose::Timeout)) = &mut self.watchdog.current {
            *purpose = SnapshotPurpose::Stall;
        }
        self.await_snapshot(if self.has_processes() { FINISH_TIMEOUT } else { Duration::ZERO });
    }

    fn due_snapshot(&mut self, now_ns: u64, timeout_ns: Option<u64>) -> Option<SnapshotPurpose> {
        let (watchdog, hangs) = (&mut self.watchdog, self.analysis.hangs());
        let done_ns = now_ns + SECOND_NS;
        let quiet_ns = done_ns.saturating_sub(hangs.alive_ns().max(watchdog.timeout_reset_ns));
        if timeout_ns.is_some_and(|timeout_ns| quiet_ns >= timeout_ns.max(2 * SECOND_NS)) {
            return Some(SnapshotPurpose::Timeout);
        }
        watchdog.previous.take_if(|snapshot| snapshot.collect(Duration::ZERO));
        let is_due = hangs.is_stalled(done_ns)
            && watchdog.schedule.allows(hangs, now_ns)
            && (!watchdog.shares_cpu_time || stacks::has_shared_cpu_time(hangs.has_open_call()))
            && watchdog.previous.is_none();
        is_due.then_some(SnapshotPurpose::Stall)
    }

    /// Looks for reasons to let the command live that no record shows: we were suspended, or a job
    /// that has not shown any work yet is still writing output.
    fn reset_timeout_if_alive(&mut self, now_ns: u64) {
        let checked_ns = std::mem::replace(&mut self.watchdog.checked_ns, now_ns);
        let mut is_alive = now_ns.saturating_sub(checked_ns) >= SUSPENSION_NS;
        if !self.analysis.hangs().has_shown_work() {
            let writers = self.source.pids().take(MAX_WRITERS).filter_map(threads::moved_bytes);
            let written = writers.fold(0, |sum: u64, (_, written)| sum.wrapping_add(written));
            is_alive |= std::mem::replace(&mut self.watchdog.written_bytes, written) != written;
        }
        if is_alive {
            self.watchdog.timeout_reset_ns = now_ns;
        }
    }

    fn start_snapshot(&mut self, purpose: SnapshotPurpose, pause: Duration) -> io::Result<()> {
        let mut pids: Vec<_> = self.source.pids().collect();
        pids.sort_by_key(|&pid| !self.analysis.hangs().matters(pid));
        let (now_ns, may_sample) = (self.clock.now_ns(), self.settings.probes.is_some());
        let snapshot = self.control.read_stacks(now_ns, pids, may_sample, pause)?;
        self.watchdog.current = Some((snapshot, purpose));
        Ok(())
    }

    fn await_snapshot(&mut self, timeout: Duration) {
        if let Some((snapshot, _)) = &mut self.watchdog.current {
            snapshot.hurry();
            snapshot.collect(timeout);
            // Whatever the job did meanwhile must be known, or it would be taken for stalled.
            self.drain_backlog();
            self.refresh();
            self.conclude_snapshot();
        }
    }

    /// Records the stall and its stacks, unless the job has moved on or is merely idle.
    fn conclude_snapshot(&mut self) {
        let Some((mut snapshot, purpose)) = self.watchdog.current.take() else { return };
        self.flush();
        let (watchdog, hangs) = (&mut self.watchdog, self.analysis.hangs());
        let alive_ns = hangs.alive_ns().max(watchdog.timeout_reset_ns);
        let is_timeout = purpose == SnapshotPurpose::Timeout && alive_ns < snapshot.began_ns;
        let stall = Stall {
            since_ns: hangs.progress_ns(),
            timeout_ns: watchdog.timeout_ns.filter(|_| is_timeout),
            processes: snapshot.processes(),
        };
        let is_stall =
            stall.since_ns < snapshot.began_ns && (is_timeout || hangs.is_telling(&stall));
        if is_stall {
            watchdog.schedule.note_stall(stall.since_ns, self.clock.now_ns());
            self.emit(Body::Stall(stall.into()));
        }
        if is_stall || purpose == SnapshotPurpose::Diagnosis {
            self.record_stacks(&mut snapshot);
        }
        snapshot.readings.clear();
        self.watchdog.previous = Some(snapshot);
        if is_timeout {
            self.begin_termination();
            let quiet = duration(self.clock.now_ns().saturating_sub(alive_ns));
            let _ = writeln!(
                io::stderr(),
                "no progress for {quiet}: the stacks are recorded, and --stall-timeout ends the command"
            );
        }
    }

    /// Records each process's latest stacks, and a gap for each that is missing.
    fn record_stacks(&mut self, snapshot: &mut StackSnapshot) {
        self.watchdog.recorded_snapshots += 1;
        let (number, began_ns) = (self.watchdog.recorded_snapshots, snapshot.began_ns);
        for (pid, mut readings) in std::mem::take(&mut snapshot.readings) {
            let Some(ProcessStacks { threads, problem, .. }) = readings.pop() else {
                self.record_stack_gap(Some(pid), began_ns, "they could not be read in time");
                continue;
            };
            for thread in threads {
                self.emit(Body::Thread(Thread { look: number, ..thread }.into()));
            }
            if let Some(reason) = problem {
                self.record_stack_gap(Some(pid), began_ns, reason);
            }
            self.flush();
        }
        if snapshot.is_truncated {
            let reason = format!("only {MAX_PROCESSES} processes are read");
            self.record_stack_gap(None, began_ns, &reason);
        }
    }

    fn record_stack_gap(&mut self, pid: Option<Pid>, start_ns: u64, reason: &str) {
        let (signal, reason) = ("stacks".into(), reason.into());
        self.emit(Body::Gap(Gap { signal, pid, start_ns, end_ns: None, reason }));
    }
}
