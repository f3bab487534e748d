//! What the store lost and why, and what it has to tell the user.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::Serialize;

use crate::error::WriteError;

/// This allows a line for each session of a very full directory.
const MAX_ANNOUNCEMENTS: usize = 16_384;

/// The store's losses so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct WriteCounters {
    /// Records that did not reach the journal.
    pub dropped_records: u64,
    /// Those records by cause, and the counts of other losses, such as segments that expired.
    pub causes: BTreeMap<String, u64>,
    /// The latest failure. It stays after the disk recovers.
    pub error: Option<String>,
}

/// The [`WriteCounters`], and the lines for the user, shared between threads.
#[derive(Debug, Default)]
pub(crate) struct WriterStats {
    counters: Mutex<WriteCounters>,
    announcements: Mutex<Vec<String>>,
}

impl WriterStats {
    /// A line for the user, such as on what was removed.
    pub fn announce(&self, line: String) {
        let mut lines = self.announcements.lock().unwrap_or_else(PoisonError::into_inner);
        if lines.len() < MAX_ANNOUNCEMENTS {
            lines.push(line);
        }
    }

    pub fn take_announcements(&self) -> Vec<String> {
        std::mem::take(&mut self.announcements.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn dropped(&self, cause: &str, records: u64) {
        let mut counters = self.lock();
        counters.dropped_records += records;
        add(&mut counters, cause, records);
    }

    /// Counts a loss other than a record that did not reach the journal.
    pub fn count(&self, cause: &str, count: u64) {
        add(&mut self.lock(), cause, count);
    }

    /// Keeps the error, if this is one, as the latest failure.
    pub fn note<T>(&self, result: Result<T, WriteError>) -> Option<T> {
        result.inspect_err(|error| self.failed(error)).ok()
    }

    pub fn failed(&self, error: &WriteError) {
        self.lock().error = Some(error.to_string());
    }

    pub fn counters(&self) -> WriteCounters {
        self.lock().clone()
    }

    fn lock(&self) -> MutexGuard<'_, WriteCounters> {
        self.counters.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn add(counters: &mut WriteCounters, cause: &str, count: u64) {
    if let Some(total) = counters.causes.get_mut(cause) {
        *total += count;
    } else if count > 0 {
        counters.causes.insert(cause.into(), count);
    }
}
