//! One live session's part of the archive's quota.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::{Mutex, PoisonError};

use observer_formats::stormlog::oom_bundle::DUMPS;

use super::directory::ArchiveDir;
use super::folder::{BASE_BYTES, LISTING_BYTES};
use super::index::AGENT_INDEX;
use super::quota::{ClosedSegment, IndexEntry, LiveSessionUsage, SegmentId, now_s};
use super::{Archive, ArchiveState, folder};
use crate::dir::{FileOwner, WritableDir};
use crate::error::WriteError;
use crate::limits::{BLOCK_BYTES, StoreLimits, on_disk};
use crate::stormlog::oom_bundle;
use crate::stormlog::oom_bundle::KEPT_AT_EACH_END;

/// A session's bundles may take one part in this many of its share.
const BUNDLE_PARTS: u64 = 8;

/// The most that a live session can have grown to since the index got its size. After the agent is
/// killed, whatever is above this was not written by us.
pub(super) fn max_unindexed_size(indexed_bytes: u64) -> u64 {
    indexed_bytes.saturating_add(indexed_bytes / 4).saturating_add(32 * BLOCK_BYTES)
}

pub(crate) struct SessionQuota {
    archive: Archive,
    id: String,
    pub parent: WritableDir,
    pub folder: WritableDir,
    /// The names and sizes of its OOM bundles, oldest first.
    bundles: Mutex<Vec<(String, u64)>>,
}

impl SessionQuota {
    pub(super) fn open(
        archive: Archive,
        id: &str,
        owner: Option<FileOwner>,
        uid: u32,
    ) -> Result<(Self, StoreLimits), WriteError> {
        let state = &archive.0.state;
        let parent = sessions_folder(state)?;
        if parent.child(id).is_ok() {
            return Err(parent.write_error(id, ErrorKind::AlreadyExists));
        }
        let fixed_bytes = BASE_BYTES + 2 * BLOCK_BYTES;
        let entry = IndexEntry { id: id.into(), uid, bytes: fixed_bytes, ..IndexEntry::default() };
        let limits = {
            let mut quota = state.quota();
            quota.live.insert(
                id.into(),
                LiveSessionUsage { entry, fixed_bytes, ..LiveSessionUsage::default() },
            );
            quota.share()
        };
        // The entry comes first, so that no kill leaves a folder without one.
        state.update_index(id);
        let made = parent.make_new_child([id.to_owned()]);
        let (_, folder) = made.inspect_err(|_| drop(state.quota().live.remove(id)))?;
        let (id, folder, bundles) = (id.into(), folder.for_owner(owner), Mutex::default());
        Ok((Self { archive, id, parent, folder, bundles }, limits))
    }

    /// The folder of all sessions, which is made again if it is gone.
    pub fn sessions(&self) -> Result<WritableDir, WriteError> {
        sessions_folder(self.state())
    }

    fn state(&self) -> &ArchiveState {
        &self.archive.0.state
    }

    /// Reports the lengths of the open segments and of those closed since the last time. Returns the
    /// session's limits, and the segments that the retention worker has removed.
    pub fn report_sizes(
        &self,
        open: [u64; 2],
        closed: Vec<(SegmentId, u64)>,
    ) -> (StoreLimits, Vec<SegmentId>) {
        let bundles = self.bundles.lock().unwrap_or_else(PoisonError::into_inner);
        let bundle_bytes: u64 = bundles.iter().map(|(_, bytes)| bytes + BLOCK_BYTES).sum();
        let fixed_bytes = BASE_BYTES + bundle_bytes + open.map(on_disk).iter().sum::<u64>();
        let mut quota = self.state().quota();
        let limits = quota.share();
        let Some(live) = quota.live.get_mut(&self.id) else { return (limits, Vec::new()) };
        let removed = std::mem::take(&mut live.removed);
        if fixed_bytes == live.fixed_bytes && closed.is_empty() {
            return (limits, removed);
        }
        live.entry.bytes = live.entry.bytes - live.fixed_bytes + fixed_bytes;
        live.fixed_bytes = fixed_bytes;
        for (id, length) in closed {
            let bytes = on_disk(length) + LISTING_BYTES;
            live.entry.bytes += bytes;
            live.segments.push_back(ClosedSegment { id, bytes, closed_s: now_s() });
        }
        let (bytes, indexed) = (live.entry.bytes, live.indexed_bytes);
        let index_is_stale = bytes > indexed.midpoint(max_unindexed_size(indexed))
            || max_unindexed_size(bytes) < indexed;
        let is_over = quota.is_over();
        drop(quota);
        if is_over {
            self.state().wake_worker();
        }
        if index_is_stale {
            self.state().update_index(&self.id);
        }
        (limits, removed)
    }

    /// Makes the session one of the last to be removed. Returns the index, which must be synced for
    /// that to survive a crash of the host.
    pub fn mark_oom(&self) -> Option<File> {
        let mut quota = self.state().quota();
        if std::mem::replace(&mut quota.live.get_mut(&self.id)?.entry.oom, true) {
            return None;
        }
        drop(quota);
        self.state().update_index(&self.id);
        self.parent.read(AGENT_INDEX).ok()
    }

    /// Keeps the first bundles and the latest. The newest stays, however large.
    pub fn add_bundle(&self, name: String, bytes: u64, limits: &StoreLimits) {
        let mut bundles = self.bundles.lock().unwrap_or_else(PoisonError::into_inner);
        bundles.push((name, bytes));
        while bundles.len() > 2 * KEPT_AT_EACH_END
            || bundles.len() > 1
                && bundles.iter().map(|bundle| bundle.1).sum::<u64>()
                    > limits.max_bytes / BUNDLE_PARTS
        {
            let middle = KEPT_AT_EACH_END.min(bundles.len() - 2);
            let (name, _) = bundles.remove(middle);
            if let Ok(dumps) = self.folder.child(DUMPS) {
                oom_bundle::remove(&dumps, &name);
            }
        }
    }

    /// Ends the session, whose report has this length.
    pub fn close(&self, report_bytes: u64) {
        // A segment may have gone after the writer last asked.
        if self.state().quota().live.get(&self.id).is_some_and(|live| !live.removed.is_empty()) {
            folder::update_manifest(&self.folder);
        }
        self.end(on_disk(report_bytes));
        self.state().update_index(&self.id);
    }

    fn end(&self, more_bytes: u64) {
        let mut quota = self.state().quota();
        let Some(LiveSessionUsage { entry, .. }) = quota.live.remove(&self.id) else { return };
        // The spare status file is gone.
        let bytes = entry.bytes - BLOCK_BYTES + more_bytes;
        quota.add_ended(IndexEntry { bytes, ended_s: Some(now_s()), ..entry });
        if quota.is_over() {
            drop(quota);
            self.state().wake_worker();
        }
    }

    /// Removes a session that never began.
    pub fn discard(&self) {
        folder::remove(&self.parent, &self.id);
        self.state().quota().live.remove(&self.id);
    }
}

impl Drop for SessionQuota {
    /// For a writer that could not start the thread that would close it.
    fn drop(&mut self) {
        self.end(0);
    }
}

/// Makes the directory again if someone has removed it to free space.
fn sessions_folder(state: &ArchiveState) -> Result<WritableDir, WriteError> {
    let mut files = state.files();
    if files.directory.is_gone() {
        files.directory = ArchiveDir::open(&state.path)?;
        let ended: Vec<_> = state.quota().ended().map(|entry| entry.id.clone()).collect();
        for id in ended {
            state.quota().take_ended(&id);
        }
        state.save(&mut files);
    }
    Ok(files.directory.sessions.clone())
}
