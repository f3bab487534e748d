//! The agent's directory: sessions of many owners, under one size limit.
//!
//! A session's folder belongs to its owner, who can change anything in it. So the limits rest only
//! on what we wrote. Each writer reports that through its `session_quota` to the `quota`, which the
//! `index` keeps across a restart. The `retention` worker removes what the quota tells it to, through
//! `folder`. `directory` is the directory itself and its lock.

mod directory;
mod folder;
mod index;
mod quota;
mod retention;
mod session_quota;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use self::directory::ArchiveDir;
use self::index::ArchiveIndex;
pub use self::quota::ArchiveUsage;
use self::quota::DiskQuota;
pub(crate) use self::quota::SegmentId;
pub(crate) use self::session_quota::SessionQuota;
use crate::dir::FileOwner;
use crate::error::WriteError;
use crate::heartbeat::HeartbeatThread;
use crate::limits::StoreLimits;
use crate::queue::SharedBacklog;

/// Clones are the same archive. Of its public methods, only `open` touches the disk.
#[derive(Clone)]
pub struct Archive(Arc<ArchiveHandle>);

/// Ends the retention worker when the last clone and the last writer are gone.
struct ArchiveHandle {
    state: Arc<ArchiveState>,
    heartbeats: HeartbeatThread,
    backlog: Arc<SharedBacklog>,
    warnings: Vec<String>,
}

struct ArchiveState {
    path: PathBuf,
    /// Held across IO. Whoever needs both takes this one first.
    files: Mutex<ArchiveFiles>,
    /// Never held across IO.
    quota: Mutex<DiskQuota>,
    wake: Condvar,
    /// What the retention worker has removed, until the agent takes it to log.
    removals: Mutex<Vec<String>>,
}

struct ArchiveFiles {
    directory: ArchiveDir,
    index: ArchiveIndex,
}

impl Archive {
    /// Refuses a directory that another agent holds.
    pub fn open(dir: &Path, limits: StoreLimits) -> Result<Self, WriteError> {
        let directory = ArchiveDir::open(dir)?;
        let warnings = directory.warnings();
        let quota = Mutex::new(DiskQuota::new(limits, index::read(&directory.sessions)));
        let files = Mutex::new(ArchiveFiles { directory, index: ArchiveIndex::default() });
        let (wake, removals) = Default::default();
        let state = Arc::new(ArchiveState { path: dir.into(), files, quota, wake, removals });
        state.save(&mut state.files());
        let failed = |cause| WriteError::Write { path: dir.into(), cause };
        let heartbeats = HeartbeatThread::start().map_err(failed)?;
        retention::start(state.clone()).map_err(failed)?;
        Ok(Self(Arc::new(ArchiveHandle { state, heartbeats, backlog: Arc::default(), warnings })))
    }

    /// What the operator should know about a directory that was there before us.
    pub fn warnings(&self) -> &[String] {
        &self.0.warnings
    }

    /// Makes a session's folder, which is still ours, and returns the session's limits.
    pub(crate) fn add_session(
        &self,
        id: &str,
        owner: Option<FileOwner>,
        uid: u32,
    ) -> Result<(SessionQuota, StoreLimits), WriteError> {
        SessionQuota::open(self.clone(), id, owner, uid)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0.state.path
    }

    /// One thread writes the heartbeats of all its sessions.
    pub(crate) fn heartbeats(&self) -> HeartbeatThread {
        self.0.heartbeats.clone()
    }

    pub(crate) fn backlog(&self) -> Arc<SharedBacklog> {
        self.0.backlog.clone()
    }

    pub fn set_limits(&self, limits: StoreLimits) {
        self.0.state.quota().limits = limits;
        self.0.state.wake_worker();
    }

    /// One line for each removal since the last call.
    pub fn take_removals(&self) -> Vec<String> {
        std::mem::take(&mut self.0.state.removals())
    }

    pub fn usage(&self) -> ArchiveUsage {
        self.0.state.quota().usage()
    }
}

impl Drop for ArchiveHandle {
    fn drop(&mut self) {
        self.state.quota().closed = true;
        self.state.wake_worker();
    }
}

impl ArchiveState {
    fn quota(&self) -> MutexGuard<'_, DiskQuota> {
        self.quota.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn files(&self) -> MutexGuard<'_, ArchiveFiles> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn removals(&self) -> MutexGuard<'_, Vec<String>> {
        self.removals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wake_worker(&self) {
        self.quota().changed = true;
        self.wake.notify_one();
    }

    /// Appends the quota's entry for one session to the index.
    fn update_index(&self, id: &str) {
        let mut files = self.files();
        let (entry, sessions) = {
            let mut quota = self.quota();
            (quota.entry_for_index(id), quota.count())
        };
        if let Some(entry) = entry {
            files.index.append(&entry);
        }
        if files.index.needs_compacting(sessions) {
            self.save(&mut files);
        }
    }

    /// Writes the whole index anew. If the disk refuses, the retention worker tries again.
    fn save(&self, files: &mut ArchiveFiles) {
        let text = index::text(self.quota().entries());
        files.index.replace(&files.directory.sessions, &text);
    }
}
