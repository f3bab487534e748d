//! Records and shortcuts for the store's tests. Times are in milliseconds.

use std::path::Path;

use super::{Limits, SessionEntry, Writer, list_sessions, read_session};
use crate::record::*;

pub fn at(ms: u64, body: Body) -> Record {
    Record { timestamp_ns: ms * 1_000_000, body }
}

pub fn start(id: &str) -> Record {
    let start = SessionStart { session_id: id.into(), host: "node".into(), ..Default::default() };
    at(0, Body::SessionStart(start.into()))
}

pub fn end(ms: u64) -> Record {
    at(ms, Body::SessionEnd(SessionEnd { reason: EndReason::Exited }))
}

pub fn process(ms: u64, pid: u32) -> Record {
    at(ms, Body::Process(Process { pid: Pid(pid), ..Default::default() }.into()))
}

pub fn exit(ms: u64, pid: u32) -> Record {
    at(ms, Body::Exit(Exit { pid: Pid(pid), ..Default::default() }))
}

/// Its address compresses badly, so that these fill segments.
pub fn free(ms: u64) -> Record {
    at(
        ms,
        Body::Free(Free { address: ms.wrapping_mul(0x9e37_79b9_7f4a_7c15), ..Default::default() }),
    )
}

pub fn create(out: &Path, id: &str, limits: Limits) -> Writer {
    Writer::create(out, &start(id), Clock::start(), limits, None).unwrap()
}

pub fn session(dir: &Path, id: &str) -> SessionEntry {
    list_sessions(dir).unwrap().into_iter().find(|session| session.id == id).unwrap()
}

/// The records, and the warnings.
pub fn read(dir: &Path, id: &str) -> (Vec<Record>, Vec<String>) {
    let mut records = Vec::new();
    let warnings = read_session(&session(dir, id), |record| records.push(record)).unwrap();
    (records, warnings)
}

pub fn json(path: &Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}
