//! Sessions on disk: the journal, which is the truth, and its projection for Stormlog.
//!
//! `docs/reference/artifacts.md` describes the files.

mod archive;
mod copy;
mod dir;
mod dumps;
mod error;
#[cfg(test)]
mod fixtures;
mod format;
mod heartbeat;
mod import;
mod journal;
mod lines;
mod progress;
mod queue;
mod reader;
mod rescue;
mod retention;
mod scribe;
mod sessions;
mod standing;
mod stormlog;
mod syncer;
mod tally;
mod writable;
mod writer;

use std::time::Duration;

pub use self::archive::{Archive, Usage};
pub use self::copy::Copy;
pub use self::dir::add_file;
pub use self::error::Error;
pub use self::format::{INFER, PAGE, is_journal_file};
pub use self::progress::Progress;
pub use self::reader::{job_id, lacks_its_end, read_session, read_with, saved_report};
pub use self::sessions::{SessionEntry, Status, find_sessions, list_sessions};
pub use self::stormlog::diagnosis::{Diagnosis, write_diagnosis};
pub use self::stormlog::dump::{Dump, DumpRow};
pub use self::tally::Counters;
pub use self::writable::check_writable;
pub use self::writer::{Reports, Writer};

/// How much is kept, and in pieces of what size.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For one session, or for all those of an archive. The oldest segments make room for new ones.
    pub max_bytes: u64,
    pub max_age: Duration,
    /// Whether the user gave `max_age`. Only an archive applies it unasked.
    pub is_age_given: bool,
    pub segment_bytes: u64,
    pub segment_age: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_bytes: 4 << 30,
            max_age: Duration::from_hours(30 * 24),
            is_age_given: false,
            segment_bytes: 16 << 20,
            segment_age: Duration::from_hours(1),
        }
    }
}

impl Limits {
    /// Segments are removed whole, so a small cap needs small segments.
    fn segment_size(&self) -> u64 {
        self.segment_bytes.min(self.max_bytes / 8)
    }

    /// Whether the user has asked for a file that was last written then to be removed.
    fn has_expired(&self, modified: Duration) -> bool {
        let now = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.is_age_given && now.saturating_sub(modified) > self.max_age
    }

    fn segment_is_due(&self, bytes: u64, age: Duration) -> bool {
        bytes >= self.segment_size() || age >= self.segment_age
    }

    /// In an archive, a segment that cannot be followed by another stops here. Its owner can bring
    /// that about, and it would then grow at the cost of everyone else's sessions.
    fn segment_is_overgrown(&self, bytes: u64) -> bool {
        bytes / 2 >= self.segment_size()
    }
}

/// Who is given the files, when that is not the user that writes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}
