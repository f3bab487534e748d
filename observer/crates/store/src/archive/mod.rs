//! The agent's directory: sessions of many owners, under one budget.
//!
//! A session's folder is its owner's, who can change anything in it. So the budget rests only on
//! what we wrote: each writer's `account` tells the `books`, which the `index` keeps across a
//! restart. The `janitor` acts on them, through `folder`. `site` is the directory and its lock.

mod account;
mod books;
mod folder;
mod index;
mod janitor;
mod site;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use observer_host::Clock;
use observer_model::Record;

pub(super) use self::account::Account;
use self::books::Books;
pub(super) use self::books::Part;
use self::index::Index;
use self::site::Site;
use super::heartbeat::Pulse;
use super::queue::Backlog;
use super::writer::{
    Home, {self},
};
use super::{Error, Limits, Owner, Writer};

/// Clones are the same archive. Only `open` and `writer` touch the disk.
#[derive(Clone)]
pub struct Archive(Arc<Handle>);

#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// What we wrote and have not removed, in whole blocks.
    pub bytes: u64,
    pub max_bytes: u64,
    /// Live and ended.
    pub sessions: u64,
    pub removed_sessions: u64,
}

/// Ends the janitor when the last clone and the last writer are gone.
struct Handle {
    shared: Arc<Shared>,
    pulse: Pulse,
    backlog: Arc<Backlog>,
    warnings: Vec<String>,
}

struct Shared {
    path: PathBuf,
    /// Held across IO. Whoever needs both takes this one first.
    disk: Mutex<Disk>,
    /// Never held across IO.
    books: Mutex<Books>,
    wake: Condvar,
    /// What the janitor has removed, until the agent has said so.
    removals: Mutex<Vec<String>>,
}

struct Disk {
    site: Site,
    index: Index,
}

impl Archive {
    /// Refuses a directory that another agent holds.
    pub fn open(dir: &Path, limits: Limits) -> Result<Self, Error> {
        let site = Site::open(dir)?;
        let warnings = site.warnings();
        let books = Mutex::new(Books::new(limits, index::read(&site.sessions)));
        let disk = Mutex::new(Disk { site, index: Index::default() });
        let (wake, removals) = Default::default();
        let shared = Arc::new(Shared { path: dir.into(), disk, books, wake, removals });
        shared.save(&mut shared.disk());
        let failed = |cause| Error::Write { path: dir.into(), cause };
        let pulse = Pulse::start().map_err(failed)?;
        janitor::start(shared.clone()).map_err(failed)?;
        Ok(Self(Arc::new(Handle { shared, pulse, backlog: Arc::default(), warnings })))
    }

    /// What the operator should know about a directory that was there before us.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// `owner` is `None` for a job of our own user's. The session counts against `uid`.
    pub fn writer(
        &self,
        start: &Record,
        clock: Clock,
        owner: Option<Owner>,
        uid: u32,
    ) -> Result<Writer, Error> {
        let Handle { shared, pulse, backlog, .. } = &*self.0;
        let session = writer::session_of(start, &shared.path)?;
        let (account, limits) = Account::open(self.clone(), &session.session_id, owner, uid)?;
        let (parent, folder) = (account.parent.clone(), account.folder.clone());
        let home = Home {
            root: folder.clone(),
            parent,
            folder: folder.clone(),
            pulse: pulse.clone(),
            backlog: Some(backlog.clone()),
            account: Some(account.into()),
        };
        let writer = Writer::start(home, start, session, clock, limits)?;
        // Only now, so that the owner cannot get in the way of the start.
        folder.hand_over();
        Ok(writer)
    }

    pub fn set_limits(&self, limits: Limits) {
        self.0.shared.books().limits = limits;
        self.0.shared.wake_janitor();
    }

    /// One line for each removal since the last call.
    pub fn take_removals(&self) -> Vec<String> {
        std::mem::take(&mut self.0.shared.removals())
    }

    pub fn usage(&self) -> Usage {
        self.0.shared.books().usage()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shared.books().closed = true;
        self.shared.wake_janitor();
    }
}

impl Shared {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn disk(&self) -> MutexGuard<'_, Disk> {
        self.disk.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn removals(&self) -> MutexGuard<'_, Vec<String>> {
        self.removals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake_janitor(&self) {
        self.books().changed = true;
        self.wake.notify_one();
    }

    /// Puts what the books say of one session in the index.
    fn note(&self, id: &str) {
        let mut disk = self.disk();
        let (entry, sessions) = {
            let mut books = self.books();
            (books.note(id), books.count())
        };
        entry.inspect(|entry| disk.index.append(entry));
        if disk.index.is_bloated(sessions) {
            self.save(&mut disk);
        }
    }

    /// Writes the whole index anew. If the disk refuses, the janitor tries again.
    fn save(&self, disk: &mut Disk) {
        let text = index::text(self.books().entries());
        disk.index.replace(&disk.site.sessions, &text);
    }
}
