//! The handle through which a session is written. After `create`, only other threads touch the
//! disk, so a disk that hangs cannot hold the caller.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use super::format::{FORMAT, Header, REPORT, SESSIONS, VERSION, is_session_id};
use super::heartbeat::{Beat, Heartbeat};
use super::scribe::{End, Scribe};
use super::sessions::{self, Hold};
use super::{Counters, Error, Limits, Owner, Status};
use super::{dir::Dir, journal::Journal, queue::Queue, tally::Tally};
use crate::record::{Body, Clock, Loss, Record};

const BEAT_EVERY: Duration = Duration::from_secs(1);
/// How long each step of the end may take. A working disk needs a small part of it.
const PATIENCE: Duration = Duration::from_secs(2);

type Outcome = Receiver<Result<(), Error>>;

/// Writes one session. Dropped without [`Writer::finish`], it leaves the session interrupted.
pub(crate) struct Writer {
    shared: Arc<Shared>,
    /// `None` once the session has ended.
    threads: Option<Threads>,
}

struct Shared {
    id: String,
    parent: Dir,
    folder: Dir,
    clock: Clock,
    queue: Queue<End>,
    tally: Arc<Tally>,
    lost_events: AtomicU64,
}

struct Threads {
    scribe: Outcome,
    heartbeat: Outcome,
    /// Ends the heartbeat, with the session's final status.
    stop: Sender<Status>,
    /// The scribe shares it: the session is live for as long as either may write.
    hold: Arc<Hold>,
}

impl Writer {
    /// Starts a session in the output directory `dir`, with `start` as its first record.
    pub fn create(
        dir: &Path,
        start: &Record,
        clock: Clock,
        limits: Limits,
        owner: Option<Owner>,
    ) -> Result<Self, Error> {
        let id = match &start.body {
            Body::SessionStart(start) if is_session_id(&start.session_id) => &start.session_id,
            _ => {
                let cause = io::Error::other("the first record gives no usable session id");
                return Err(Error::Write { path: dir.into(), cause });
            }
        };
        let root = Dir::make(dir, owner)?;
        let parent = root.make_child(SESSIONS)?;
        let folder = parent.make_child(id)?;
        let hold = Arc::new(Hold::take(&folder)?);
        let (tally, lost_events) = Default::default();
        let (id, queue) = (id.clone(), Queue::new());
        let shared = Arc::new(Shared { id, parent, folder, clock, queue, tally, lost_events });
        let threads = Threads::start(&shared, start, limits, hold)
            .inspect_err(|_| sessions::remove(&shared.parent, &shared.id))?;
        Ok(Self { shared, threads: Some(threads) })
    }

    /// Never blocks. What does not fit is dropped and counted.
    pub fn push(&self, records: Vec<Record>) {
        self.shared.queue.push(records, &self.shared.tally);
    }

    pub fn counters(&self) -> Counters {
        self.shared.tally.counters()
    }

    /// Sets the kernel's losses so far, which `status.json` shows beside ours.
    pub fn set_lost_events(&self, lost_events: u64) {
        self.shared.lost_events.store(lost_events, Relaxed);
    }

    /// The session's own folder.
    pub fn path(&self) -> &Path {
        self.shared.folder.path()
    }

    /// Writes the backlog, then `last`, which ends with the `SessionEnd`, then `report.json`.
    /// `report` is called with the final counters, whatever became of the journal.
    pub fn finish(
        mut self,
        last: Vec<Record>,
        report: impl FnOnce(&Counters) -> String,
    ) -> Result<(), Error> {
        let lost_events = self.shared.lost_events.load(Relaxed);
        self.end(End::Finish { last, lost_events }, |counters| {
            let text = report(counters);
            move |shared| shared.folder.replace(REPORT, text.as_bytes())
        })
    }

    /// Removes a session whose command never started.
    pub fn discard(mut self) {
        let _ = self.end(End::Discard, |_| {
            |shared| {
                sessions::remove(&shared.parent, &shared.id);
                Ok(())
            }
        });
    }

    /// Stops both threads. In between, runs the last piece of IO, which `prepare` gives.
    fn end<F>(&mut self, end: End, prepare: impl FnOnce(&Counters) -> F) -> Result<(), Error>
    where
        F: FnOnce(&Shared) -> Result<(), Error> + Send + 'static,
    {
        let Some(threads) = self.threads.take() else { return Ok(()) };
        let shared = &self.shared;
        let finishing = matches!(end, End::Finish { .. });
        shared.queue.close(end);
        let written = threads.scribe.recv_timeout(PATIENCE).unwrap_or_else(|_| {
            // A slow disk may still take what matters most.
            shared.tally.dropped("disk_too_slow", shared.queue.shed(true));
            shared.wait(&threads.scribe).inspect_err(|_| {
                shared.tally.dropped("disk_too_slow", shared.queue.shed(false));
            })
        });
        let written = written.inspect_err(|error| shared.tally.failed(error));
        let status = match written {
            Ok(()) if finishing => Status::Completed,
            _ => Status::Interrupted,
        };
        let last_step = prepare(&shared.tally.counters());
        let _ = threads.stop.send(status);
        let closed = shared.spawn("store-end", move |shared| {
            let result = last_step(shared);
            let _ = threads.heartbeat.recv();
            drop(threads.hold);
            result
        });
        written.and(closed.and_then(|closed| shared.wait(&closed)))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.end(End::Abandon, |_| |_| Ok(()));
    }
}

impl Threads {
    fn start(
        shared: &Arc<Shared>,
        start: &Record,
        limits: Limits,
        hold: Arc<Hold>,
    ) -> Result<Self, Error> {
        let header = Header {
            format: FORMAT.into(),
            version: VERSION,
            session_id: shared.id.clone(),
            started_ns: start.timestamp_ns,
        };
        let (folder, tally) = (&shared.folder, &shared.tally);
        let heartbeat = Heartbeat::create(folder.clone(), &shared.beat(Status::Running))?;
        let mut journal = Journal::create(folder.clone(), header, limits, tally.clone())?;
        journal.append(start);
        journal.flush()?;
        let scribe = Scribe { journal, tally: tally.clone(), loss: Loss::default() };

        let (stop, stopped) = mpsc::channel();
        let heartbeat = shared.spawn("store-beat", move |s| s.beat_until(heartbeat, &stopped))?;
        let held = hold.clone();
        let scribe = shared.spawn("store-write", move |shared| {
            let _held = held;
            scribe.run(&shared.queue)
        })?;
        Ok(Self { scribe, heartbeat, stop, hold })
    }
}

impl Shared {
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Self) -> Result<(), Error> + Send + 'static,
    ) -> Result<Outcome, Error> {
        let (done, outcome) = mpsc::channel();
        let shared = self.clone();
        let thread = std::thread::Builder::new().name(name.into());
        let spawned = thread.spawn(move || done.send(work(&shared)));
        spawned.map(|_| outcome).map_err(|cause| self.folder.write_error("", cause))
    }

    fn wait(&self, outcome: &Outcome) -> Result<(), Error> {
        let stuck = |_| Err(Error::Stuck { path: self.folder.path().into() });
        outcome.recv_timeout(PATIENCE).unwrap_or_else(stuck)
    }

    fn beat_until(&self, mut heartbeat: Heartbeat, stop: &Receiver<Status>) -> Result<(), Error> {
        loop {
            let status = match stop.recv_timeout(BEAT_EVERY) {
                Err(RecvTimeoutError::Timeout) => Status::Running,
                other => return heartbeat.write(&self.beat(other.unwrap_or(Status::Interrupted))),
            };
            self.tally.note(heartbeat.write(&self.beat(status)));
        }
    }

    fn beat(&self, status: Status) -> Beat<'_> {
        Beat {
            session_id: &self.id,
            status,
            observer_pid: std::process::id(),
            heartbeat_ns: self.clock.now_ns(),
            queued_records: self.queue.len(),
            lost_events: self.lost_events.load(Relaxed),
            counters: self.tally.counters(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::fixtures::*;

    #[test]
    fn a_finished_session_reads_back_whole_with_its_report() {
        let out = tempfile::tempdir().unwrap();
        let writer = create(out.path(), "a", Limits::default());
        let folder = writer.path().to_owned();
        writer.push(vec![process(1, 7), free(2)]);
        assert_eq!(session(out.path(), "a").status, Status::Running);
        writer.finish(vec![exit(3, 7), end(4)], |_| "{}".into()).unwrap();

        assert_eq!(session(&folder, "a").status, Status::Completed);
        let expected = vec![start("a"), process(1, 7), free(2), exit(3, 7), end(4)];
        assert_eq!(read(out.path(), "a"), (expected, vec![]));
        assert_eq!(std::fs::read(folder.join(REPORT)).unwrap(), b"{}");
        assert_eq!(json(&folder.join("status.json"))["status"], "completed");
    }
}
