//! A session while its files are still being found.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use observer_journal::{SessionEntry, SessionStatus};
use observer_model::SECOND_NS;

use super::event::{EventDetail, ImportedEvent};
use super::session::StormlogSession;

const MAX_RANKS: usize = 4096;
/// A tracker's threads write events up to this much out of order. Reading puts that right without
/// sorting the whole session.
const MAX_LATE_NS: u64 = SECOND_NS / 10;

pub(super) struct FoundSession {
    path: PathBuf,
    pub started_ns: u64,
    /// Unknown for a segment that a manifest lists, since that has not been read.
    ended_ns: Option<u64>,
    status: SessionStatus,
    pub session: StormlogSession,
}

impl FoundSession {
    pub fn new(
        path: &Path,
        started_ns: u64,
        status: SessionStatus,
        session: StormlogSession,
    ) -> Self {
        Self { path: path.into(), started_ns, ended_ns: None, status, session }
    }

    pub fn first_file(&self) -> &Path {
        &self.session.files[0].0
    }

    pub fn count(&mut self, event: &ImportedEvent) {
        let session = &mut self.session;
        session.events += 1;
        session.needs_sorting |= self.ended_ns.is_some_and(|ns| event.at_ns + MAX_LATE_NS < ns);
        if session.ranks.len() < MAX_RANKS {
            session.ranks.insert(event.origin.rank.map_or(0, |rank| rank.rank));
        }
        if session.job_id.is_none() {
            session.job_id.clone_from(&event.origin.job_id);
        }
        self.started_ns = self.started_ns.min(event.at_ns);
        self.ended_ns = self.ended_ns.max(Some(event.at_ns));
        if matches!(event.detail.as_deref(), Some(EventDetail::Stop)) {
            self.status = SessionStatus::Completed;
        }
    }

    /// For another file with the same session id. A later segment, or another rank's file, adds to
    /// the session. Any other file repeats it, as an export or a bundle does, and the fuller is read.
    pub fn merge(mut self, mut other: Self) -> Self {
        let is_next_segment = are_segments_of_one_sink(self.first_file(), other.first_file());
        if is_next_segment || self.session.ranks.is_disjoint(&other.session.ranks) {
            self.append(other, is_next_segment);
            return self;
        }
        if other.fullness() > self.fullness() {
            std::mem::swap(&mut self, &mut other);
        }
        self.session.failed_requests.extend(other.session.failed_requests);
        self
    }

    fn fullness(&self) -> impl Ord + use<> {
        let (file, syntax) = &self.session.files[0];
        let is_bundle = self.session.bundle_origin.is_some();
        (is_segment(file), !is_bundle, self.session.events, Reverse(*syntax))
    }

    fn append(&mut self, other: Self, is_next_segment: bool) {
        let (mine, theirs) = (&mut self.session, other.session);
        let overlaps = self.ended_ns.is_some_and(|ended_ns| other.started_ns < ended_ns);
        mine.needs_sorting |= theirs.needs_sorting || overlaps || !is_next_segment;
        mine.files.extend(theirs.files);
        mine.events += theirs.events;
        mine.shares_its_files |= theirs.shares_its_files;
        mine.ranks.extend(theirs.ranks);
        mine.failed_requests.extend(theirs.failed_requests);
        self.started_ns = self.started_ns.min(other.started_ns);
        self.ended_ns = self.ended_ns.max(other.ended_ns);
        if other.status == SessionStatus::Completed {
            self.status = other.status;
        }
    }

    pub fn into_entry(self, id: String) -> SessionEntry {
        let Self { path, started_ns, status, session, .. } = self;
        SessionEntry {
            id,
            path,
            started_ns,
            status,
            owner: None,
            imported: Some(Arc::new(session)),
        }
    }
}

pub(super) fn are_segments_of_one_sink(a: &Path, b: &Path) -> bool {
    is_segment(a) && is_segment(b) && a.parent() == b.parent()
}

fn is_segment(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"segment-"))
}
