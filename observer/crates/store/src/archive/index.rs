//! The quota on disk, in a file that no session's owner can change.
//!
//! Each change adds a line, and a session's last line counts. A session that was removed needs no
//! line, since its folder is gone.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{FileExt, MetadataExt};

use observer_journal::layout::is_session_id;

use super::quota::IndexEntry;
use crate::dir::WritableDir;

/// Its name in the folder of all sessions.
pub(super) const AGENT_INDEX: &str = "agent.index";
/// Ten times what the most sessions that we keep come to.
const MAX_BYTES: u64 = 32 << 20;
/// This many stale lines are allowed, so that a small index is not written anew all the time.
const SPARE_LINES: usize = 100;

#[derive(Default)]
pub(super) struct ArchiveIndex {
    file: Option<File>,
    bytes: u64,
    lines: usize,
    /// False once the disk has refused a change.
    pub is_current: bool,
}

/// The sessions that the last agent knew. A line that a crash tore is skipped.
pub(super) fn read(sessions: &WritableDir) -> Vec<IndexEntry> {
    let us = rustix::process::geteuid().as_raw();
    let file = sessions.read(AGENT_INDEX).ok();
    let Some(file) = file.filter(|file| file.metadata().is_ok_and(|metadata| metadata.uid() == us))
    else {
        return Vec::new();
    };
    // Each with the line that settles its place among those that ended in the same second.
    let mut latest = BTreeMap::<String, (usize, IndexEntry)>::new();
    let lines = BufReader::new(file.take(MAX_BYTES)).split(b'\n').map_while(Result::ok);
    for (number, line) in lines.enumerate() {
        let Ok(entry) = serde_json::from_slice::<IndexEntry>(&line) else { continue };
        let before = latest.get(entry.id.as_str()).filter(|(_, before)| before.ended_s.is_some());
        if is_session_id(&entry.id) {
            latest.insert(entry.id.to_string(), (before.map_or(number, |before| before.0), entry));
        }
    }
    let mut entries: Vec<_> = latest.into_values().collect();
    entries.sort_by_key(|(number, entry)| (entry.ended_s.unwrap_or(u64::MAX), *number));
    entries.into_iter().map(|(_, entry)| entry).collect()
}

pub(super) fn text<'a>(entries: impl IntoIterator<Item = &'a IndexEntry>) -> Vec<u8> {
    let mut text = Vec::new();
    for entry in entries {
        // An entry has only numbers and text, and a vector takes any.
        let _ = serde_json::to_writer(&mut text, entry);
        text.push(b'\n');
    }
    text
}

impl ArchiveIndex {
    pub fn append(&mut self, entry: &IndexEntry) {
        let line = text([entry]);
        // What a failed write left is overwritten by the next.
        if self.file.as_ref().is_some_and(|file| file.write_all_at(&line, self.bytes).is_ok()) {
            self.bytes += line.len() as u64;
            self.lines += 1;
        } else {
            self.is_current = false;
        }
    }

    pub fn needs_compacting(&self, sessions: usize) -> bool {
        self.is_current && self.lines > 2 * sessions + SPARE_LINES
    }

    pub fn replace(&mut self, sessions: &WritableDir, text: &[u8]) {
        self.is_current = false;
        if let Ok(file) = sessions.replace_and_keep(AGENT_INDEX, text) {
            let lines = text.iter().filter(|&&byte| byte == b'\n').count();
            *self = Self { file: Some(file), bytes: text.len() as u64, lines, is_current: true };
        }
    }
}
