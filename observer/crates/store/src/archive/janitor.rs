//! The thread that keeps the directory within its limits, and repairs what a killed agent left.

use std::collections::BTreeSet;
use std::io::{
    ErrorKind, {self},
};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use super::account::ceiling;
use super::books::{Entry, Step, now_s};
use super::{Shared, folder};
use crate::dir::Dir;
use crate::format::is_session_id;

/// How late a session may expire, and how soon an index that the disk refused is tried again.
const LOOK_EVERY: Duration = Duration::from_secs(30);
/// How long a session that someone else removed may go on counting.
const RECOUNT_EVERY: Duration = Duration::from_mins(10);
/// That wait to be announced. More than there can be sessions.
const MAX_REMOVALS: usize = 16_384;

pub(super) fn start(shared: Arc<Shared>) -> io::Result<()> {
    let thread = std::thread::Builder::new().name("store-janitor".into());
    thread.spawn(move || Janitor(shared).run()).map(drop)
}

struct Janitor(Arc<Shared>);

impl Janitor {
    fn run(&self) {
        self.repair();
        self.adopt_strays();
        let mut recount_at = Instant::now();
        loop {
            if Instant::now() >= recount_at {
                recount_at = Instant::now() + RECOUNT_EVERY;
                self.forget_missing();
            }
            while let Some(step) = self.next_step() {
                self.take(step);
            }
            let mut disk = self.0.disk();
            if !disk.index.is_whole {
                self.0.save(&mut disk);
            }
            drop(disk);
            let woken =
                self.0.wake.wait_timeout_while(self.0.books(), LOOK_EVERY, |it| !it.changed);
            let mut books = woken.unwrap_or_else(PoisonError::into_inner).0;
            books.changed = false;
            if books.closed {
                return;
            }
        }
    }

    fn sessions(&self) -> Dir {
        self.0.disk().site.sessions.clone()
    }

    fn next_step(&self) -> Option<Step> {
        self.0.books().next_step(now_s())
    }

    /// Whatever the disk says, the books count the step as done: what an owner keeps us from
    /// removing is the owner's, and must not cost anyone else a session.
    fn take(&self, step: Step) {
        let sessions = self.sessions();
        match step {
            Step::Remove { id } => {
                folder::remove(&sessions, &id);
                self.announce("the session", &id);
                self.0.books().removed(&id);
            }
            Step::Trim { id, bytes } => {
                let Some(freed) =
                    folder::open(&sessions, &id).and_then(|it| folder::trim(&it, bytes))
                else {
                    return self.take(Step::Remove { id });
                };
                self.announce("the oldest segments of", &id);
                self.0.books().trimmed(&id, freed);
                self.0.note(&id);
            }
            Step::Shorten { id, piece } => {
                let folder = folder::open(&sessions, &id);
                folder.iter().for_each(|folder| folder::remove_part(folder, &piece.part));
                self.announce("the oldest segment of", &id);
                let is_live = self.0.books().shortened(&id, piece);
                if !is_live {
                    folder.iter().for_each(folder::mend);
                    self.0.note(&id);
                }
            }
        }
    }

    fn announce(&self, what: &str, id: &str) {
        let mut removals = self.0.removals();
        if removals.len() < MAX_REMOVALS {
            removals.push(format!("removed {what} {id}, to stay within --max-size and --max-age"));
        }
    }

    fn repair(&self) {
        let sessions = self.sessions();
        let open = |entry: &&Entry| entry.ended_s.is_none();
        let killed: Vec<_> = self.0.books().ended().filter(open).cloned().collect();
        for entry in killed {
            let measured = folder::open(&sessions, &entry.id).map(|folder| {
                folder::repair(&folder);
                folder::measure(&folder)
            });
            let bytes = measured.map_or(entry.bytes, |bytes| bytes.min(ceiling(entry.bytes)));
            let mut books = self.0.books();
            books.take_ended(&entry.id);
            books.add_ended(Entry { bytes, ended_s: Some(now_s()), ..entry.clone() });
            drop(books);
            self.0.note(&entry.id);
        }
    }

    /// A power cut or a full disk can cost the index its last lines.
    fn adopt_strays(&self) {
        let sessions = self.sessions();
        // A new session is in the books before it is on disk, so the disk is asked first.
        let mut names = BTreeSet::from_iter(sessions.names().unwrap_or_default());
        self.0.books().entries().for_each(|entry| _ = names.remove(entry.id.as_str()));
        for id in names.into_iter().filter(|name| is_session_id(name)) {
            let Some(folder) = folder::open(&sessions, &id) else { continue };
            let Some(entry) = folder::describe(&folder, id.clone(), now_s()) else { continue };
            folder::repair(&folder);
            self.0.books().add_ended(entry);
            self.0.note(&id);
        }
    }

    fn forget_missing(&self) {
        let sessions = self.sessions();
        let ended: Vec<_> = self.0.books().ended().map(|entry| entry.id.to_string()).collect();
        for id in ended {
            let is_missing = match sessions.child(&id) {
                Ok(folder) => folder::is_emptied(&folder),
                Err(cause) => cause.kind() == ErrorKind::NotFound,
            };
            if is_missing {
                folder::remove(&sessions, &id);
                self.0.books().take_ended(&id);
            }
        }
    }
}
