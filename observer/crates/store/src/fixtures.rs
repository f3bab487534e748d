//! Shortcuts for the store's tests. Times are in milliseconds.

use std::path::Path;

use observer_host::Clock;
pub use observer_journal::testing::*;
use observer_journal::{SessionEntry, list_sessions};
use observer_model::Record;

use crate::{SessionReports, SessionWriter, StoreLimits};

pub fn expiring_at_once() -> StoreLimits {
    StoreLimits { max_age: std::time::Duration::ZERO, is_age_given: true, ..StoreLimits::default() }
}

pub fn create(out: &Path, id: &str, limits: StoreLimits) -> SessionWriter {
    SessionWriter::create(out, &start(id), Clock::start(), limits, None).unwrap()
}

pub fn reports() -> SessionReports {
    SessionReports { json: "{}".into(), page: None }
}

pub fn finish(writer: SessionWriter, ms: u64) {
    writer.close(vec![end(ms)]).save(reports()).unwrap();
}

pub fn session(dir: &Path, id: &str) -> SessionEntry {
    list_sessions(dir).unwrap().into_iter().find(|session| session.id == id).unwrap()
}

/// The records, and the warnings.
pub fn read(dir: &Path, id: &str) -> (Vec<Record>, Vec<String>) {
    let mut records = Vec::new();
    let warnings = session(dir, id).read(|record| records.push(record)).unwrap();
    (records, warnings)
}

pub fn json(path: &Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn wait_until(done: impl Fn() -> bool) {
    let pause = || std::thread::sleep(std::time::Duration::from_millis(10));
    assert!(
        (0..6_000).any(|_| done() || {
            pause();
            false
        }),
        "waited a minute"
    );
}

/// Writes a whole session.
pub fn write(out: &Path, id: &str, limits: StoreLimits, records: Vec<Record>) {
    let writer = create(out, id, limits);
    let last_ms = records.last().map_or(0, |record| record.timestamp_ns / 1_000_000);
    for batch in records.chunks(1_000) {
        writer.push(batch.to_vec());
    }
    // On a busy machine, `close` would give up on a long backlog.
    wait_until(|| writer.queued() <= 2_000);
    finish(writer, last_ms);
}

/// Every file below `dir`, and every folder.
pub fn tree(dir: &Path) -> Vec<std::path::PathBuf> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let below = |path: &Path| if path.is_dir() { tree(path) } else { Vec::new() };
    paths.flat_map(|path| [below(&path), vec![path]].concat()).collect()
}
