//! Looks twice at every thread's stack. Reading them can wait on a hung target's locks, so it has a
//! thread of its own.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{
    Receiver, RecvTimeoutError, Sender, {self},
};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use observer_host::source::cpu_time_of;
use observer_host::threads::{Reader, Threads};
use observer_host::{monotonic_ns, threads};
use observer_model::rate_limit::Ration;
use observer_model::{Body, Gap, Pid, Stalled, Thread};

use super::Session;

/// Above the ranks and data loaders of most hosts. Ranks are read first.
const MAX_PROCESSES: usize = 256;
/// When there is no time for the whole pause, a thread that works has still woken in this much.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);

/// Milliseconds of CPU time for the looks of all the agent's sessions together: 0.5% of a core. Jobs
/// that idle would otherwise each take their own share, and all at one moment.
static SHARED_TIME: Mutex<Ration> = Mutex::new(Ration::per_second(8000, 5));
/// What a look holds of that until its cost is known.
const DEPOSIT_MS: u64 = 1000;

fn shared_time() -> MutexGuard<'static, Ration> {
    SHARED_TIME.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Half is kept for a job that is known to be in a call that has not returned.
pub(super) fn has_shared_time(is_urgent: bool) -> bool {
    shared_time().left(monotonic_ns()) > if is_urgent { 0 } else { 4 * DEPOSIT_MS }
}

/// Stacks that are being read.
pub(super) struct Look {
    pub began_ns: u64,
    /// What has come so far, of each process's two readings.
    seen: BTreeMap<Pid, Vec<Threads>>,
    unread: usize,
    read: Receiver<(Pid, Threads)>,
    /// Dropping it cuts the pause short.
    pause: Option<Sender<()>>,
}

impl Look {
    /// The second reading begins `pause` after the first has ended.
    fn start(
        began_ns: u64,
        mut pids: Vec<Pid>,
        samples: bool,
        pause: Duration,
    ) -> io::Result<Self> {
        let unread = pids.split_off(pids.len().min(MAX_PROCESSES)).len();
        let seen = pids.iter().map(|&pid| (pid, Vec::new())).collect();
        let ((done, read), (hurry, hurried)) = (mpsc::channel(), mpsc::channel());
        let look = move || {
            let mut reader = Reader::new(samples);
            let mut read_all =
                || pids.iter().all(|&pid| done.send((pid, reader.read(pid))).is_ok());
            if read_all() {
                std::thread::sleep(SHORTEST_PAUSE);
                let _ = hurried.recv_timeout(pause.saturating_sub(SHORTEST_PAUSE));
                read_all();
            }
        };
        shared_time().spend(monotonic_ns(), DEPOSIT_MS);
        std::thread::Builder::new().name("stacks".into()).spawn(move || {
            let ((), cost) = cpu_time_of(look);
            shared_time().correct(DEPOSIT_MS, cost.as_millis() as u64);
        })?;
        Ok(Self { began_ns, seen, unread, read, pause: Some(hurry) })
    }

    /// Takes what comes within `patience`. True once that is all.
    pub fn collect(&mut self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        loop {
            match self.read.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok((pid, threads)) => {
                    let readings = self.seen.entry(pid).or_default();
                    // What a process did before it exited is still worth having.
                    if readings.is_empty() || !threads.threads.is_empty() {
                        readings.push(threads);
                    }
                }
                Err(error) => return error == RecvTimeoutError::Disconnected,
            }
        }
    }

    /// Keeps only the means to tell whether its thread has returned.
    pub fn spent(self) -> Self {
        Self { seen: BTreeMap::new(), ..self }
    }

    pub fn hurry(&mut self) {
        self.pause = None;
    }

    pub fn processes(&self) -> Vec<Stalled> {
        let describe = |(&pid, readings): (_, &Vec<Threads>)| match readings.first() {
            Some(first) => threads::compare(pid, first, readings.get(1)),
            None => Stalled { pid, ..Stalled::default() },
        };
        self.seen.iter().map(describe).collect()
    }
}

impl Session {
    /// Starts on the processes that there are now.
    pub(super) fn look(&mut self, pause: Duration) -> io::Result<Look> {
        let mut pids: Vec<_> = self.supply.pids().collect();
        pids.sort_by_key(|&pid| !self.analysis.hangs.matters(pid));
        Look::start(self.clock.now_ns(), pids, self.settings.probes.is_some(), pause)
    }

    /// Records the latest stacks, and a gap for each that is missing.
    pub(super) fn record_stacks(&mut self, look: &mut Look, number: u32) {
        for (pid, mut readings) in std::mem::take(&mut look.seen) {
            let Some(Threads { threads, problem, .. }) = readings.pop() else {
                self.lacks_stacks(Some(pid), look.began_ns, "they could not be read in time");
                continue;
            };
            for thread in threads {
                self.emit(Body::Thread(Thread { look: number, ..thread }.into()));
            }
            problem.inspect(|reason| self.lacks_stacks(Some(pid), look.began_ns, reason));
            self.flush();
        }
        if look.unread > 0 {
            let reason = format!("only {MAX_PROCESSES} processes are read");
            self.lacks_stacks(None, look.began_ns, &reason);
        }
    }

    fn lacks_stacks(&mut self, pid: Option<Pid>, start_ns: u64, reason: &str) {
        let (signal, reason) = ("stacks".into(), reason.into());
        self.emit(Body::Gap(Gap { signal, pid, start_ns, end_ns: None, reason }));
    }
}
