//! Reads every thread's stack twice, to tell the threads that are stuck from those that work.
//!
//! A read can wait on the locks of a process that hangs, so each snapshot has a thread of its own.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use observer_host::source::cpu_time_of;
use observer_host::threads::{ProcessStacks, StackReader};
use observer_host::{monotonic_ns, threads};
use observer_model::rate_limit::TokenBucket;
use observer_model::{Pid, StalledProcess};

/// More than the ranks and data loaders of most hosts. Ranks are read first.
pub(super) const MAX_PROCESSES: usize = 256;
/// When there is no time for the whole pause, a thread that works has still woken in this much.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);

/// Milliseconds of CPU time for the snapshots of all the agent's sessions together: 0.5% of a core.
/// Jobs that idle would otherwise each take their own share, and all at one moment.
static SHARED_CPU_TIME: Mutex<TokenBucket> = Mutex::new(TokenBucket::per_second(8000, 5));
/// What a snapshot is charged until its cost is known.
const ESTIMATED_COST_MS: u64 = 1000;

fn shared_cpu_time() -> MutexGuard<'static, TokenBucket> {
    SHARED_CPU_TIME.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the agent can afford a snapshot. Half of its allowance is kept for urgent ones, where
/// the job is known to be in a call that has not returned.
pub(super) fn has_shared_cpu_time(is_urgent: bool) -> bool {
    shared_cpu_time().left(monotonic_ns()) > if is_urgent { 0 } else { 4 * ESTIMATED_COST_MS }
}

/// The stacks of a job, while they are being read and afterwards.
pub(super) struct StackSnapshot {
    pub began_ns: u64,
    /// What has come so far of each process's two readings.
    pub readings: BTreeMap<Pid, Vec<ProcessStacks>>,
    /// Whether the job has more than [`MAX_PROCESSES`].
    pub is_truncated: bool,
    /// Disconnects when the reading thread has ended.
    pub results: Receiver<(Pid, ProcessStacks)>,
    /// Dropping this cuts the pause between the readings short.
    pub pause: Option<Sender<()>>,
}

impl StackSnapshot {
    /// The second reading begins `pause` after the first has ended. `may_sample` allows perf
    /// events, which give the native stack of a running thread.
    pub fn start(
        began_ns: u64,
        mut pids: Vec<Pid>,
        may_sample: bool,
        pause: Duration,
    ) -> io::Result<Self> {
        let is_truncated = pids.len() > MAX_PROCESSES;
        pids.truncate(MAX_PROCESSES);
        let readings = pids.iter().map(|&pid| (pid, Vec::new())).collect();
        let ((sender, results), (hurry, hurried)) = (mpsc::channel(), mpsc::channel());
        let read_twice = move || {
            let mut reader = StackReader::new(may_sample);
            let mut read_all =
                || pids.iter().all(|&pid| sender.send((pid, reader.read(pid))).is_ok());
            if read_all() {
                std::thread::sleep(SHORTEST_PAUSE);
                let _ = hurried.recv_timeout(pause.saturating_sub(SHORTEST_PAUSE));
                read_all();
            }
        };
        shared_cpu_time().spend(monotonic_ns(), ESTIMATED_COST_MS);
        std::thread::Builder::new().name("stacks".into()).spawn(move || {
            let ((), cost) = cpu_time_of(read_twice);
            shared_cpu_time().correct(ESTIMATED_COST_MS, cost.as_millis() as u64);
        })?;
        Ok(Self { began_ns, readings, is_truncated, results, pause: Some(hurry) })
    }

    /// Takes the readings that come within `timeout`. True once the reading thread has ended.
    pub fn collect(&mut self, timeout: Duration) -> bool {
        let deadline = Instant::now() + timeout;
        loop {
            match self.results.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok((pid, threads)) => {
                    let readings = self.readings.entry(pid).or_default();
                    // What a process did before it exited is still worth having.
                    if readings.is_empty() || !threads.threads.is_empty() {
                        readings.push(threads);
                    }
                }
                Err(error) => return error == RecvTimeoutError::Disconnected,
            }
        }
    }

    pub fn hurry(&mut self) {
        self.pause = None;
    }

    /// What each process did between its two readings.
    pub fn processes(&self) -> Vec<StalledProcess> {
        let describe = |(&pid, readings): (_, &Vec<ProcessStacks>)| match readings.first() {
            Some(first) => threads::compare(pid, first, readings.get(1)),
            None => StalledProcess { pid, ..StalledProcess::default() },
        };
        self.readings.iter().map(describe).collect()
    }
}
