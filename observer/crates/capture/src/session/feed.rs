//! A session of the agent's: what passes between its thread and the agent's, and its loop.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use observer_model::{EndReason, Loss, Overhead, Pid, Record};
use observer_store::Archive;

use super::{Bell, Session, Settings, Start, Supply, Waiter};

/// A session that has this many records waiting is woken before its second is up.
const WAKE_RECORDS: usize = 1024;
/// What may wait for a session whose disk hangs: a few MiB. Details get half of it.
const MAX_RECORDS: usize = 32_768;
const MAX_MARKED: usize = 1024;

/// Both threads hold it. Neither waits for the other.
pub struct Mailbox {
    post: Mutex<Post>,
    bell: Bell,
    wants_snapshot: AtomicBool,
    agent: Arc<Bell>,
}

#[derive(Default)]
struct Post {
    delivery: Delivery,
    dropped: u64,
}

/// What the agent has for a session.
#[derive(Default)]
pub struct Delivery {
    pub records: Vec<Record>,
    /// Processes that name a marker file.
    pub marked: Vec<Pid>,
    /// Its living processes, if they have changed.
    pub pids: Option<BTreeSet<Pid>>,
    /// Once a second, and at the end.
    pub totals: Option<(Loss, Overhead)>,
    pub end: Option<EndReason>,
}

impl Delivery {
    pub fn is_empty(&self) -> bool {
        let is_unchanged = self.pids.is_none() && self.totals.is_none() && self.end.is_none();
        is_unchanged && self.records.is_empty() && self.marked.is_empty()
    }
}

impl Mailbox {
    pub fn new(agent: Arc<Bell>) -> io::Result<Self> {
        Ok(Self { post: Mutex::default(), bell: Bell::new()?, wants_snapshot: false.into(), agent })
    }

    fn lock(&self) -> MutexGuard<'_, Post> {
        self.post.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Most records wait for the next second, which saves the session a wake-up for each interval.
    pub fn deliver(&self, new: Delivery, is_urgent: bool) {
        let is_due = !new.marked.is_empty() || new.totals.is_some() || new.end.is_some();
        let mut post = self.lock();
        let Post { delivery, dropped } = &mut *post;
        for record in new.records {
            let room = if record.body.is_detail() { MAX_RECORDS / 2 } else { MAX_RECORDS };
            match delivery.records.len() < room {
                true => delivery.records.push(record),
                false => *dropped += 1,
            }
        }
        delivery.marked.extend(new.marked);
        delivery.marked.truncate(MAX_MARKED);
        delivery.pids = new.pids.or(delivery.pids.take());
        delivery.totals = new.totals.or(delivery.totals.take());
        delivery.end = delivery.end.or(new.end);
        let is_long = delivery.records.len() >= WAKE_RECORDS;
        drop(post);
        if is_urgent || is_due || is_long {
            self.bell.ring();
        }
    }

    /// Whether the session has asked for one since the last call.
    pub fn wants_snapshot(&self) -> bool {
        self.wants_snapshot.swap(false, SeqCst)
    }
}

/// The session's side.
pub(super) struct Feed {
    mailbox: Arc<Mailbox>,
    pub pids: BTreeSet<Pid>,
    pub loss: Loss,
    pub overhead: Overhead,
    is_second_due: bool,
    end: Option<EndReason>,
}

impl Feed {
    /// Gives the processes that name a marker file.
    pub fn take(&mut self, out: &mut Vec<Record>) -> Vec<Pid> {
        let mut post = self.mailbox.lock();
        let (mut delivery, dropped) = (std::mem::take(&mut post.delivery), post.dropped);
        drop(post);
        out.append(&mut delivery.records);
        self.pids = delivery.pids.unwrap_or_else(|| std::mem::take(&mut self.pids));
        if let Some(totals) = delivery.totals {
            ((self.loss, self.overhead), self.is_second_due) = (totals, true);
            if dropped > 0 {
                self.loss.dropped_records = dropped;
                self.loss.causes.insert("session_too_slow".into(), dropped);
            }
        }
        self.end = self.end.or(delivery.end);
        delivery.marked
    }

    pub fn ask_for_snapshot(&self) {
        self.mailbox.wants_snapshot.store(true, SeqCst);
        self.mailbox.agent.ring();
    }

    pub fn descriptor(&self) -> std::os::fd::RawFd {
        self.mailbox.bell.descriptor()
    }
}

impl Session {
    /// Returns once the marker files that its processes name are open. It counts against `uid`.
    pub fn start_fed(
        settings: Settings,
        start: Start,
        mailbox: Arc<Mailbox>,
        (archive, uid): (&Archive, u32),
    ) -> Result<Self, observer_store::Error> {
        let (clock, roots) = (start.clock, start.roots.clone());
        let first = start.record(&settings);
        let writer = archive.writer(&first, clock, settings.owner, uid)?;
        let (pids, loss, overhead) = Default::default();
        let feed = Feed { mailbox, pids, loss, overhead, is_second_due: false, end: None };
        let mut session = Self::new(settings, clock, &first, writer, Supply::Fed(feed));
        session.collect();
        roots.into_iter().for_each(|pid| session.check_access(pid, first.timestamp_ns));
        session.marks.wait_until_open();
        Ok(session)
    }

    /// Until the agent says that it is over. It has no timer: if the agent stalls, so does this, and
    /// the job does not pass for hung.
    pub fn run_fed(&mut self) -> io::Result<EndReason> {
        let waiter = Waiter::new()?;
        waiter.watch(self.supply.descriptor(), false)?;
        waiter.watch(self.marks.descriptor(), false)?;
        loop {
            self.collect();
            self.take_marks();
            if self
                .supply
                .feed()
                .is_some_and(|it| std::mem::take(&mut it.is_second_due) && it.end.is_none())
            {
                self.profile(false);
                self.each_second();
                self.watch_progress(None);
            }
            self.flush();
            if let Some(reason) = self.supply.feed().and_then(|it| it.end) {
                return Ok(reason);
            }
            waiter.wait(None)?;
        }
    }
}
