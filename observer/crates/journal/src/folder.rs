//! What a session's folder tells without its journal being read.

use std::io;
use std::io::{BufReader, ErrorKind, Read};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::dir::Dir;
use crate::layout::{AGENT_LOCK, LOCK, REPORT, STATUS, SegmentName, is_session_id};

/// A session's folder is not read past this many entries, which is a terabyte of segments.
const MAX_FOLDER_ENTRIES: usize = 100_000;
/// Our `status.json` is under 1 kB.
const MAX_STATUS_BYTES: u64 = 64 << 10;
/// If `report.json` is larger than this, the journal is read instead.
const MAX_REPORT_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SessionStatus {
    Running,
    Completed,
    /// Its writer is gone, and did not write the end.
    Interrupted,
}

impl SessionStatus {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Completed => "completed",
            Self::Interrupted => "interrupted",
        }
    }
}

pub fn status(folder: &Dir) -> io::Result<SessionStatus> {
    // The lock is tested first. Otherwise a session that ends in between would seem interrupted.
    let live = is_live(folder);
    Ok(match (segments(folder)?.last().is_some_and(|last| last.sealed), live) {
        (true, _) => SessionStatus::Completed,
        (false, true) => SessionStatus::Running,
        (false, false) => SessionStatus::Interrupted,
    })
}

/// Whether a writer has locked the session. When we cannot tell, it is safer to say that one has.
pub fn is_live(folder: &Dir) -> bool {
    match folder.read(LOCK) {
        Ok(file) => file.try_lock_shared().is_err(),
        Err(cause) => cause.kind() != ErrorKind::NotFound,
    }
}

/// The names in a session's folder, up to a limit.
pub fn names(folder: &Dir) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
    folder.names(MAX_FOLDER_ENTRIES)
}

/// The segments of a session's journal, in order.
pub fn segments(folder: &Dir) -> io::Result<Vec<SegmentName>> {
    let mut segments = Vec::new();
    for name in names(folder)? {
        segments.extend(SegmentName::parse(&name?));
    }
    segments.sort();
    segments.dedup_by_key(|segment| segment.number);
    Ok(segments)
}

/// The names in the folder of all sessions that could be session ids.
pub fn session_ids(sessions: &Dir) -> io::Result<Vec<String>> {
    let mut names = sessions.names(usize::MAX)?.collect::<io::Result<Vec<_>>>()?;
    names.retain(|name| is_session_id(name));
    Ok(names)
}

/// Whether an agent has used this folder of all sessions.
pub fn is_agents(sessions: &Dir) -> bool {
    sessions.file_info(AGENT_LOCK).is_some()
}

/// What `status.json` tells of how far the journal went.
#[derive(Deserialize)]
pub(crate) struct LastHeartbeat {
    pub heartbeat_ns: u64,
    /// The number of the last segment, if the session has ended.
    pub last_segment: Option<u32>,
}

pub(crate) fn last_heartbeat(folder: &Dir) -> Option<LastHeartbeat> {
    serde_json::from_reader(BufReader::new(folder.read(STATUS).ok()?.take(MAX_STATUS_BYTES))).ok()
}

pub(crate) fn saved_report(folder: &Dir) -> Option<Value> {
    serde_json::from_reader(BufReader::new(folder.read(REPORT).ok()?.take(MAX_REPORT_BYTES))).ok()
}
