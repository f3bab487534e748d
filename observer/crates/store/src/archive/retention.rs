//! The thread that keeps the directory within its limits, and repairs what a killed agent left.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use observer_journal::layout::is_session_id;

use super::quota::{IndexEntry, RetentionStep, now_s};
use super::session_quota::max_unindexed_size;
use super::{ArchiveState, folder};
use crate::dir::WritableDir;

/// How late a session may expire, and how soon an index that the disk refused is tried again.
const CHECK_EVERY: Duration = Duration::from_secs(30);
/// How long a session that someone else removed may go on counting.
const RECOUNT_EVERY: Duration = Duration::from_mins(10);
/// How many removals may wait to be announced, which is more than there can be sessions.
const MAX_REMOVALS: usize = 16_384;

pub(super) fn start(state: Arc<ArchiveState>) -> io::Result<()> {
    let thread = std::thread::Builder::new().name("store-retention".into());
    thread.spawn(move || RetentionWorker(state).run()).map(drop)
}

struct RetentionWorker(Arc<ArchiveState>);

impl RetentionWorker {
    fn run(&self) {
        self.repair();
        self.adopt_unindexed();
        let mut recount_at = Instant::now();
        loop {
            if Instant::now() >= recount_at {
                recount_at = Instant::now() + RECOUNT_EVERY;
                self.forget_missing();
            }
            while let Some(step) = self.next_step() {
                self.take(step);
            }
            let mut files = self.0.files();
            if !files.index.is_current {
                self.0.save(&mut files);
            }
            drop(files);
            let woken =
                self.0.wake.wait_timeout_while(self.0.quota(), CHECK_EVERY, |quota| !quota.changed);
            let mut quota = woken.unwrap_or_else(PoisonError::into_inner).0;
            quota.changed = false;
            if quota.closed {
                return;
            }
        }
    }

    fn sessions(&self) -> WritableDir {
        self.0.files().directory.sessions.clone()
    }

    fn next_step(&self) -> Option<RetentionStep> {
        self.0.quota().next_step(now_s())
    }

    /// The quota counts the step as done even if it fails. An owner can keep us from removing a
    /// file, and that must not cost anyone else a session.
    fn take(&self, step: RetentionStep) {
        let sessions = self.sessions();
        match step {
            RetentionStep::Remove { id } => {
                folder::remove(&sessions, &id);
                self.announce("the session", &id);
                self.0.quota().removed(&id);
            }
            RetentionStep::Trim { id, bytes } => {
                let Some(freed) =
                    folder::open(&sessions, &id).and_then(|dir| folder::trim(&dir, bytes))
                else {
                    return self.take(RetentionStep::Remove { id });
                };
                self.announce("the oldest segments of", &id);
                self.0.quota().trimmed(&id, freed);
                self.0.update_index(&id);
            }
            RetentionStep::Shorten { id, segment } => {
                let folder = folder::open(&sessions, &id);
                if let Some(folder) = &folder {
                    folder::remove_segment(folder, &segment.id);
                }
                self.announce("the oldest segment of", &id);
                let is_live = self.0.quota().shortened(&id, segment);
                if !is_live {
                    if let Some(folder) = &folder {
                        folder::update_manifest(folder);
                    }
                    self.0.update_index(&id);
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
        let open = |entry: &&IndexEntry| entry.ended_s.is_none();
        let killed: Vec<_> = self.0.quota().ended().filter(open).cloned().collect();
        for entry in killed {
            let measured = folder::open(&sessions, &entry.id).map(|folder| {
                folder::repair(&folder);
                folder::measure(&folder)
            });
            let bytes =
                measured.map_or(entry.bytes, |bytes| bytes.min(max_unindexed_size(entry.bytes)));
            let mut quota = self.0.quota();
            quota.take_ended(&entry.id);
            quota.add_ended(IndexEntry { bytes, ended_s: Some(now_s()), ..entry.clone() });
            drop(quota);
            self.0.update_index(&entry.id);
        }
    }

    /// Adds the sessions that the index lacks. A power cut or a full disk can cost it its last lines.
    fn adopt_unindexed(&self) {
        let sessions = self.sessions();
        // A new session is in the quota before it is on disk, so the disk is asked first.
        let mut names = BTreeSet::from_iter(sessions.names().unwrap_or_default());
        for entry in self.0.quota().entries() {
            names.remove(entry.id.as_str());
        }
        for id in names.into_iter().filter(|name| is_session_id(name)) {
            let Some(folder) = folder::open(&sessions, &id) else { continue };
            let Some(entry) = folder::describe(&folder, id.clone(), now_s()) else { continue };
            folder::repair(&folder);
            self.0.quota().add_ended(entry);
            self.0.update_index(&id);
        }
    }

    fn forget_missing(&self) {
        let sessions = self.sessions();
        let ended: Vec<_> = self.0.quota().ended().map(|entry| entry.id.to_string()).collect();
        for id in ended {
            let is_missing = match sessions.child(&id) {
                Ok(folder) => folder::is_emptied(&folder),
                Err(cause) => cause.kind() == ErrorKind::NotFound,
            };
            if is_missing {
                folder::remove(&sessions, &id);
                self.0.quota().take_ended(&id);
            }
        }
    }
}
