//! One live session's line to the books.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::{Mutex, PoisonError};

use super::books::{Entry, Live, Part, Piece, now_s};
use super::site::Site;
use super::{Archive, Shared, folder};
use crate::dir::Dir;
use crate::dumps::EACH_END;
use crate::format::{AGENT_INDEX, BLOCK_BYTES, on_disk};
use crate::stormlog::dump;
use crate::stormlog::dump::DUMPS;
use crate::{Error, Limits, Owner};

/// The folder, the manifest, the attachments and both status files, and a block for the session's
/// part in the index and in the folder above.
pub(super) const BASE_BYTES: u64 = 6 * BLOCK_BYTES;
/// A segment's name in its folder, and its entry in the manifest.
pub(super) const LISTING_BYTES: u64 = 256;
/// A session's bundles may take one part in this many of its share.
const BUNDLE_PARTS: u64 = 8;

/// The index hears of a live session before it has grown past this, so that after a kill nothing
/// above it can be ours.
pub(super) fn ceiling(noted_bytes: u64) -> u64 {
    noted_bytes.saturating_add(noted_bytes / 4).saturating_add(32 * BLOCK_BYTES)
}

pub(crate) struct Account {
    archive: Archive,
    id: String,
    pub(super) parent: Dir,
    pub(super) folder: Dir,
    /// Names and sizes, oldest first.
    bundles: Mutex<Vec<(String, u64)>>,
}

impl Account {
    /// Makes the session's folder, which is still ours, and gives the session's limits.
    pub(super) fn open(
        archive: Archive,
        id: &str,
        owner: Option<Owner>,
        uid: u32,
    ) -> Result<(Self, Limits), Error> {
        let shared = &archive.0.shared;
        let parent = sessions_folder(shared)?;
        if parent.child(id).is_ok() {
            return Err(parent.write_error(id, ErrorKind::AlreadyExists));
        }
        let fixed_bytes = BASE_BYTES + 2 * BLOCK_BYTES;
        let entry = Entry { id: id.into(), uid, bytes: fixed_bytes, ..Entry::default() };
        let limits = {
            let mut books = shared.books();
            books.live.insert(id.into(), Live { entry, fixed_bytes, ..Live::default() });
            books.share()
        };
        // The entry comes first, so that no kill leaves a folder without one.
        shared.note(id);
        let made = parent.make_new_child([id.to_owned()]);
        let (_, folder) = made.inspect_err(|_| drop(shared.books().live.remove(id)))?;
        let (id, folder, bundles) = (id.into(), folder.for_owner(owner), Mutex::default());
        Ok((Self { archive, id, parent, folder, bundles }, limits))
    }

    /// The folder of all sessions, which is made again if it is gone.
    pub fn sessions(&self) -> Result<Dir, Error> {
        sessions_folder(self.shared())
    }

    fn shared(&self) -> &Shared {
        &self.archive.0.shared
    }

    /// Tells the lengths of the open segments and of those closed since the last time. Gives the
    /// session's limits, and the segments that the janitor has removed.
    pub fn settle(&self, open: [u64; 2], closed: Vec<(Part, u64)>) -> (Limits, Vec<Part>) {
        let bundles = self.bundles.lock().unwrap_or_else(PoisonError::into_inner);
        let bundle_bytes: u64 = bundles.iter().map(|(_, bytes)| bytes + BLOCK_BYTES).sum();
        let fixed_bytes = BASE_BYTES + bundle_bytes + open.map(on_disk).iter().sum::<u64>();
        let mut books = self.shared().books();
        let limits = books.share();
        let Some(live) = books.live.get_mut(&self.id) else { return (limits, Vec::new()) };
        let gone = std::mem::take(&mut live.gone);
        if fixed_bytes == live.fixed_bytes && closed.is_empty() {
            return (limits, gone);
        }
        live.entry.bytes = live.entry.bytes - live.fixed_bytes + fixed_bytes;
        live.fixed_bytes = fixed_bytes;
        for (part, length) in closed {
            let bytes = on_disk(length) + LISTING_BYTES;
            live.entry.bytes += bytes;
            live.pieces.push_back(Piece { part, bytes, closed_s: now_s() });
        }
        let (bytes, noted) = (live.entry.bytes, live.noted_bytes);
        let is_news = bytes > noted.midpoint(ceiling(noted)) || ceiling(bytes) < noted;
        let is_over = books.is_over();
        drop(books);
        if is_over {
            self.shared().wake_janitor();
        }
        if is_news {
            self.shared().note(&self.id);
        }
        (limits, gone)
    }

    /// Protects the session, and gives what must be synced for that to outlive the host.
    pub fn mark_oom(&self) -> Option<File> {
        let mut books = self.shared().books();
        if std::mem::replace(&mut books.live.get_mut(&self.id)?.entry.oom, true) {
            return None;
        }
        drop(books);
        self.shared().note(&self.id);
        self.parent.read(AGENT_INDEX).ok()
    }

    /// Keeps the first bundles and the latest. The newest stays, however large.
    pub fn add_bundle(&self, name: String, bytes: u64, limits: &Limits) {
        let mut bundles = self.bundles.lock().unwrap_or_else(PoisonError::into_inner);
        bundles.push((name, bytes));
        while bundles.len() > 2 * EACH_END
            || bundles.len() > 1
                && bundles.iter().map(|it| it.1).sum::<u64>() > limits.max_bytes / BUNDLE_PARTS
        {
            let middle = EACH_END.min(bundles.len() - 2);
            let (name, _) = bundles.remove(middle);
            if let Ok(dumps) = self.folder.child(DUMPS) {
                dump::remove(&dumps, &name);
            }
        }
    }

    /// Ends the session, whose report has this length.
    pub fn close(&self, report_bytes: u64) {
        // A segment may have gone after the writer last asked.
        if self.shared().books().live.get(&self.id).is_some_and(|live| !live.gone.is_empty()) {
            folder::mend(&self.folder);
        }
        self.end(on_disk(report_bytes));
        self.shared().note(&self.id);
    }

    fn end(&self, more_bytes: u64) {
        let mut books = self.shared().books();
        let Some(Live { entry, .. }) = books.live.remove(&self.id) else { return };
        // The spare status file is gone.
        let bytes = entry.bytes - BLOCK_BYTES + more_bytes;
        books.add_ended(Entry { bytes, ended_s: Some(now_s()), ..entry });
        if books.is_over() {
            drop(books);
            self.shared().wake_janitor();
        }
    }

    /// Removes a session that never began.
    pub fn discard(&self) {
        folder::remove(&self.parent, &self.id);
        self.shared().books().live.remove(&self.id);
    }
}

impl Drop for Account {
    /// For a writer that could not start the thread that would close it.
    fn drop(&mut self) {
        self.end(0);
    }
}

/// Makes the directory again if someone has removed it to free space.
fn sessions_folder(shared: &Shared) -> Result<Dir, Error> {
    let mut disk = shared.disk();
    if disk.site.is_gone() {
        disk.site = Site::open(&shared.path)?;
        let ended: Vec<_> = shared.books().ended().map(|entry| entry.id.clone()).collect();
        ended.iter().for_each(|id| drop(shared.books().take_ended(id)));
        shared.save(&mut disk);
    }
    Ok(disk.site.sessions.clone())
}
