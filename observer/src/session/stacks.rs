//! Adds every thread's stack to a session. Reading them can wait on a hung target's locks, so it
//! has a thread of its own.

use std::{
    collections::BTreeSet,
    io,
    sync::mpsc::{self, Receiver},
    time::{Duration, Instant},
};

use super::Session;
use crate::{
    record::{Body, Gap, Pid, Record},
    threads::{self, Threads},
};

/// After the capture. Naming the frames in PyTorch's libraries takes about a second a process.
const PATIENCE: Duration = Duration::from_secs(20);

/// Stacks that are being read.
pub(crate) struct Stacks {
    began_ns: u64,
    awaited: BTreeSet<Pid>,
    read: Receiver<(Pid, u64, Threads)>,
}

impl Session {
    /// Starts on the processes that there are now.
    pub fn read_stacks(&self) -> io::Result<Stacks> {
        let (clock, awaited) = (self.clock, self.family.pids().collect::<BTreeSet<_>>());
        let (began_ns, pids) = (clock.now_ns(), awaited.clone());
        let (done, read) = mpsc::channel();
        std::thread::Builder::new().name("stacks".into()).spawn(move || {
            _ = pids
                .into_iter()
                .try_for_each(|pid| done.send((pid, clock.now_ns(), threads::read(pid))));
        })?;
        Ok(Stacks { began_ns, awaited, read })
    }

    /// Records them, and a gap for each that is missing. Unless `waits`, only those that are ready.
    pub fn record_stacks(&mut self, Stacks { began_ns, mut awaited, read }: Stacks, waits: bool) {
        let deadline = Instant::now() + if waits { PATIENCE } else { Duration::ZERO };
        while let Ok((pid, timestamp_ns, Threads { threads, problem })) =
            read.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            awaited.remove(&pid);
            let bodies = threads.into_iter().map(|thread| Body::Thread(thread.into()));
            self.batch.extend(bodies.map(|body| Record { timestamp_ns, body }));
            problem.inspect(|reason| self.lacks_stacks(pid, began_ns, reason));
            self.flush();
        }
        for pid in awaited {
            self.lacks_stacks(pid, began_ns, "they could not be read in time");
        }
    }

    fn lacks_stacks(&mut self, pid: Pid, start_ns: u64, reason: &str) {
        let (signal, reason) = ("stacks".into(), reason.into());
        self.emit(Body::Gap(Gap { signal, pid: Some(pid), start_ns, end_ns: None, reason }));
    }
}
