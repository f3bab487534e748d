//! The last step of a session: its reports, its last heartbeat, and the release of its lock.

use std::sync::Arc;

use observer_journal::layout::{PAGE, REPORT};
use observer_journal::{SessionStatus, folder};

use super::state::WriterState;
use crate::error::WriteError;
use crate::heartbeat::WriterStatus;
use crate::session_folder::SessionLock;
use crate::stats::WriteCounters;

/// What a session leaves beside its journal.
pub struct SessionReports {
    pub json: String,
    pub page: Option<String>,
}

/// A session whose journal has ended. If this is dropped, the session ends without reports.
#[must_use]
pub struct ClosedSession {
    pub(super) state: Arc<WriterState>,
    /// `None` once the last step has been taken.
    pub(super) lock: Option<Arc<SessionLock>>,
    pub(super) status: SessionStatus,
    /// Why the journal did not end well.
    pub(super) error: Option<WriteError>,
}

impl ClosedSession {
    /// The final counters, whatever became of the journal.
    pub fn counters(&self) -> WriteCounters {
        self.state.stats.counters()
    }

    /// Writes the reports even if the journal failed, but then returns the journal's error.
    pub fn save(mut self, SessionReports { json, page }: SessionReports) -> Result<(), WriteError> {
        let saved = self.release(move |state| {
            let folder = &state.location.folder;
            folder.replace(REPORT, json.as_bytes())?;
            if let Some(page) = &page {
                folder.replace(PAGE, page.as_bytes())?;
            }
            Ok(json.len() + page.map_or(0, |page| page.len()))
        });
        self.error.take().map_or(saved, Err)
    }

    /// Runs `last_step`, which returns how many bytes it wrote. Then writes the last heartbeat, and
    /// releases the lock.
    pub(super) fn release(
        &mut self,
        last_step: impl FnOnce(&WriterState) -> Result<usize, WriteError> + Send + 'static,
    ) -> Result<(), WriteError> {
        let Some(lock) = self.lock.take() else { return Ok(()) };
        let (state, status) = (self.state.clone(), self.status);
        let released = self.state.spawn("store-end", move || {
            let written = last_step(&state);
            let status_file = state.status_file().take();
            if let Some(mut file) = status_file {
                let segments = folder::segments(&state.location.folder.readable());
                let last_segment = segments.unwrap_or_default().last().map(|last| last.number);
                let _ = file.write(&WriterStatus { last_segment, ..state.status(status) });
            }
            drop(lock);
            if let Some(quota) = &state.location.quota {
                quota.close(*written.as_ref().unwrap_or(&0) as u64);
            }
            written.map(drop)
        });
        self.state.wait(&released?)
    }
}

impl Drop for ClosedSession {
    fn drop(&mut self) {
        let _ = self.release(|_| Ok(0));
    }
}
