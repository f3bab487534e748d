//! The handle through which a session is written. After `create`, only other threads touch the
//! disk, so a disk that hangs cannot hold the caller.

use std::io;
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{
    Receiver, {self},
};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use observer_host::Clock;
use observer_model::{Body, Loss, Record, SessionStart};

use super::archive::Account;
use super::dir::Dir;
use super::format::{Header, PAGE, REPORT, SESSIONS, is_session_id};
use super::heartbeat::{Beat, Beating, Heartbeat, Pulse};
use super::journal::Journal;
use super::queue::{Backlog, Queue};
use super::rescue::Rescue;
use super::scribe::{End, Scribe};
use super::sessions::{
    Hold, {self},
};
use super::stormlog::Sink;
use super::tally::Tally;
use super::{Counters, Dump, Error, Limits, Owner, Status};

/// How long each step of the end may take. A working disk needs a small part of it.
const PATIENCE: Duration = Duration::from_secs(2);

type Outcome = Receiver<Result<(), Error>>;

/// Writes one session. Dropped without [`Writer::finish`], it leaves the session interrupted.
pub struct Writer {
    shared: Arc<Shared>,
    /// `None` once the session has ended.
    threads: Option<Threads>,
}

/// What a session leaves beside its journal.
pub struct Reports {
    pub json: String,
    pub page: Option<String>,
}

#[cfg(test)]
impl From<&str> for Reports {
    fn from(json: &str) -> Self {
        Self { json: json.into(), page: None }
    }
}

/// Where a session is written, and what it shares with others.
#[derive(Clone)]
pub(super) struct Home {
    /// Holds Stormlog's files. In an archive, that is the session's folder.
    pub root: Dir,
    /// The folder of all sessions.
    pub parent: Dir,
    pub folder: Dir,
    pub pulse: Pulse,
    /// In an archive, these two.
    pub backlog: Option<Arc<Backlog>>,
    pub account: Option<Arc<Account>>,
}

struct Shared {
    id: String,
    home: Home,
    clock: Clock,
    queue: Queue<End>,
    tally: Arc<Tally>,
    lost_events: AtomicU64,
    /// `None` after the last beat.
    heartbeat: Mutex<Option<Heartbeat>>,
}

struct Threads {
    scribe: Outcome,
    /// The scribe shares it: the session is live for as long as either may write.
    hold: Arc<Hold>,
}

pub(super) fn session_of<'a>(start: &'a Record, dir: &Path) -> Result<&'a SessionStart, Error> {
    match &start.body {
        Body::SessionStart(start) if is_session_id(&start.session_id) => Ok(start),
        _ => {
            let cause = io::Error::other("the first record gives no usable session id");
            Err(Error::Write { path: dir.into(), cause })
        }
    }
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
        let session = session_of(start, dir)?;
        let root = Dir::make(dir, owner)?;
        let pulse = Pulse::start().map_err(|cause| root.write_error("", cause))?;
        let parent = root.make_child(SESSIONS)?;
        let (_, folder) = parent.make_new_child([session.session_id.clone()])?;
        let home = Home { root, parent, folder, pulse, backlog: None, account: None };
        Self::start(home, start, session, clock, limits)
    }

    /// The session's folder must be new. It is removed if this fails.
    pub(super) fn start(
        home: Home,
        start: &Record,
        session: &SessionStart,
        clock: Clock,
        limits: Limits,
    ) -> Result<Self, Error> {
        let (tally, lost_events, heartbeat) = Default::default();
        let (id, queue) = (session.session_id.clone(), Queue::new(home.backlog.clone()));
        let shared = Arc::new(Shared { id, home, clock, queue, tally, lost_events, heartbeat });
        let threads =
            Threads::start(&shared, start, session, limits).inspect_err(|_| shared.remove())?;
        Ok(Self { shared, threads: Some(threads) })
    }

    /// Never blocks. What does not fit is dropped and counted.
    pub fn push(&self, records: Vec<Record>) {
        self.shared.queue.push(records, &self.shared.tally);
    }

    /// Never blocks. Writes an OOM bundle, and forces it and the records so far to disk.
    pub fn dump(&self, dump: Dump) {
        self.shared.queue.push_dump(dump, &self.shared.tally);
    }

    pub fn counters(&self) -> Counters {
        self.shared.tally.counters()
    }

    /// Gives the lines for the user that have come up since its last call, also after the end.
    pub fn announcements(&self) -> impl Fn() -> Vec<String> + use<> {
        let tally = self.shared.tally.clone();
        move || tally.take_announcements()
    }

    /// Sets the kernel's losses so far, which `status.json` shows beside ours.
    pub fn set_lost_events(&self, lost_events: u64) {
        self.shared.lost_events.store(lost_events, Relaxed);
    }

    #[cfg(test)]
    pub(super) fn queued(&self) -> usize {
        self.shared.queue.len()
    }

    /// The session's own folder.
    pub fn path(&self) -> &Path {
        self.shared.home.folder.path()
    }

    /// Writes the backlog, then `last`, which ends with the `SessionEnd`, then `report.json`.
    /// `report` is called with the final counters, whatever became of the journal.
    pub fn finish(
        mut self,
        last: Vec<Record>,
        report: impl FnOnce(&Counters) -> Reports,
    ) -> Result<(), Error> {
        let lost_events = self.shared.lost_events.load(Relaxed);
        self.end(End::Finish { last, lost_events }, |counters| {
            let Reports { json, page } = report(counters);
            move |shared| {
                let folder = &shared.home.folder;
                folder.replace(REPORT, json.as_bytes())?;
                page.iter().try_for_each(|it| folder.replace(PAGE, it.as_bytes()))?;
                Ok(json.len() + page.map_or(0, |it| it.len()))
            }
        })
    }

    /// Removes a session whose command never started.
    pub fn discard(mut self) {
        let _ = self.end(End::Discard, |_| {
            |shared| {
                shared.remove();
                Ok(0)
            }
        });
    }

    /// Stops the scribe and the heartbeat. In between, runs the last piece of IO, which `prepare`
    /// gives and which tells how many bytes it wrote.
    fn end<F>(&mut self, end: End, prepare: impl FnOnce(&Counters) -> F) -> Result<(), Error>
    where
        F: FnOnce(&Shared) -> Result<usize, Error> + Send + 'static,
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
        let closed = shared.spawn("store-end", move |shared| {
            let result = last_step(shared);
            let heartbeat = shared.heartbeat().take();
            let segments = sessions::segments(&shared.home.folder).unwrap_or_default();
            let beat =
                Beat { last_segment: segments.last().map(|it| it.number), ..shared.state(status) };
            let _ = heartbeat.map(|mut heartbeat| heartbeat.write(&beat));
            drop(threads.hold);
            if let Some(account) = &shared.home.account {
                account.close(*result.as_ref().unwrap_or(&0) as u64);
            }
            result.map(drop)
        });
        written.and(closed.and_then(|closed| shared.wait(&closed)))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.end(End::Abandon, |_| |_| Ok(0));
    }
}

impl Threads {
    fn start(
        shared: &Arc<Shared>,
        start: &Record,
        session: &SessionStart,
        limits: Limits,
    ) -> Result<Self, Error> {
        let header = Header::new(shared.id.clone(), start.timestamp_ns);
        let (Home { root, folder, pulse, account, .. }, tally) = (&shared.home, &shared.tally);
        let archived = account.is_some();
        let hold = Arc::new(Hold::take(folder)?);
        let heartbeat = Heartbeat::create(folder.clone(), &shared.state(Status::Running))?;
        let mut journal = Journal::create(folder.clone(), header, limits, archived, tally.clone())?;
        journal.append(start);
        journal.flush()?;
        let sink = Sink::create(root.clone(), start, session, limits, archived, tally.clone())?;
        let scribe = Scribe {
            id: shared.id.clone(),
            home: shared.home.clone(),
            limits,
            journal,
            sink,
            tally: tally.clone(),
            loss: Loss::default(),
            tidied_at: (0, None),
            syncer: None,
            rescue: Rescue::default(),
        };

        let held = hold.clone();
        let scribe = shared.spawn("store-write", move |shared| {
            scribe.run(&shared.queue, &|| {
                held.restore(&shared.home.folder)?;
                shared.heartbeat().as_mut().map_or(Ok(()), Heartbeat::restore)?;
                shared.beat();
                Ok(())
            })
        })?;
        *shared.heartbeat() = Some(heartbeat);
        pulse.add(Arc::<Shared>::downgrade(shared));
        Ok(Self { scribe, hold })
    }
}

impl Beating for Shared {
    fn beat(&self) {
        if let Some(heartbeat) = &mut *self.heartbeat() {
            self.tally.note(heartbeat.write(&self.state(Status::Running)));
        }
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
        spawned.map(|_| outcome).map_err(|cause| self.home.folder.write_error("", cause))
    }

    fn wait(&self, outcome: &Outcome) -> Result<(), Error> {
        let stuck = |_| Err(Error::Stuck { path: self.home.folder.path().into() });
        outcome.recv_timeout(PATIENCE).unwrap_or_else(stuck)
    }

    fn heartbeat(&self) -> MutexGuard<'_, Option<Heartbeat>> {
        self.heartbeat.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn remove(&self) {
        match &self.home.account {
            Some(account) => account.discard(),
            None => sessions::remove(&self.home.parent, &self.id),
        }
    }

    fn state(&self, status: Status) -> Beat<'_> {
        Beat {
            session_id: &self.id,
            status,
            observer_pid: std::process::id(),
            heartbeat_ns: self.clock.now_ns(),
            queued_records: self.queue.len(),
            lost_events: self.lost_events.load(Relaxed),
            last_segment: None,
            counters: self.tally.counters(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;
    use crate::fixtures::*;
    use crate::list_sessions;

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

    #[test]
    fn the_final_loss_joins_our_drops_to_the_kernels() {
        let out = tempfile::tempdir().unwrap();
        let writer = create(out.path(), "a", Limits::default());
        let huge = observer_model::Process { command: "x".repeat(2 << 20), ..Default::default() };
        let loss = |dropped_records, causes: &[(&str, u64)]| {
            let causes = causes.iter().map(|&(name, count)| (name.into(), count)).collect();
            at(2, Body::Loss(Loss { lost_events: 5, dropped_records, causes }))
        };
        writer.push(vec![at(1, Body::Process(huge.into())), loss(0, &[("ring", 5)])]);
        writer
            .finish(vec![end(2)], |counters| counters.dropped_records.to_string().as_str().into())
            .unwrap();

        let records = read(out.path(), "a").0;
        assert_eq!(records[2..], [loss(1, &[("ring", 5), ("record_oversized", 1)]), end(2)]);
        assert_eq!(json(&out.path().join("observe/a/report.json")), 1);
    }

    #[test]
    fn a_stuck_disk_holds_up_neither_the_heartbeat_nor_the_end() {
        let out = tempfile::tempdir().unwrap();
        let mut writer = create(out.path(), "a", Limits::default());
        // The real scribe leaves, and one that never answers takes its place.
        let (_never, stuck) = mpsc::channel();
        writer.shared.queue.close(End::Abandon);
        let scribe = std::mem::replace(&mut writer.threads.as_mut().unwrap().scribe, stuck);
        scribe.recv().unwrap().unwrap();

        writer.push(vec![free(1), process(2, 7)]);
        let status = writer.path().join("status.json");
        let result = writer.finish(vec![end(3)], |counters| {
            assert_eq!(counters.causes["disk_too_slow"], 2);
            wait_until(|| json(&status)["dropped_records"] == 2);
            "{}".into()
        });
        assert!(matches!(result, Err(Error::Stuck { .. })));
        assert_eq!(session(out.path(), "a").status, Status::Interrupted);
    }

    #[test]
    fn a_discarded_session_leaves_nothing_to_read() {
        let out = tempfile::tempdir().unwrap();
        create(out.path(), "a", Limits::default()).discard();
        assert!(list_sessions(out.path()).unwrap_err().is_invalid_input());
        assert_eq!(tree(out.path()), ["observe/lock", "observe"].map(|name| out.path().join(name)));
    }

    #[test]
    fn artifacts_are_private_to_their_owner() {
        let temp = tempfile::tempdir().unwrap();
        let uid = Some(rustix::process::geteuid().as_raw()).filter(|&uid| uid != 0).unwrap_or(4242);
        let (out, owner) = (
            temp.path().join("new/out"),
            Some(Owner { uid, gid: rustix::process::getegid().as_raw() }),
        );
        let writer = Writer::create(&out, &start("a"), Clock::start(), Limits::default(), owner);
        writer.unwrap().finish(vec![end(1)], |_| "{}".into()).unwrap();
        for path in tree(temp.path()) {
            let metadata = path.metadata().unwrap();
            assert_eq!((metadata.uid(), metadata.mode() & 0o077), (uid, 0), "{path:?}");
        }
    }

    #[test]
    fn a_session_id_cannot_be_a_path_or_be_used_twice() {
        let out = tempfile::tempdir().unwrap();
        write(out.path(), "a", Limits::default(), vec![]);
        for id in ["../b", "", "a"] {
            let start = start(id);
            assert!(
                Writer::create(out.path(), &start, Clock::start(), Limits::default(), None)
                    .is_err()
            );
        }
        assert_eq!(read(out.path(), "a").0, [start("a"), end(0)]);
    }
}
