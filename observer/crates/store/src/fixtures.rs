//! Records and shortcuts for the store's tests. Times are in milliseconds.

use std::path::Path;

use observer_host::Clock;
use observer_model::*;

use super::{Limits, SessionEntry, Writer, list_sessions, read_session};

pub fn at(ms: u64, body: Body) -> Record {
    Record { timestamp_ns: ms * 1_000_000, body }
}

pub fn start(id: &str) -> Record {
    let start = SessionStart { session_id: id.into(), host: "node".into(), ..Default::default() };
    at(0, Body::SessionStart(start.into()))
}

pub fn end(ms: u64) -> Record {
    at(ms, Body::SessionEnd(EndReason::Exited.into()))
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

pub fn expiring_at_once() -> Limits {
    Limits { max_age: std::time::Duration::ZERO, is_age_given: true, ..Limits::default() }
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

pub fn without_gaps(mut records: Vec<Record>) -> Vec<Record> {
    records.retain(|it| !matches!(it.body, Body::Gap(_)));
    records
}

/// Those that have an end.
pub fn gaps(records: &[Record]) -> Vec<&Gap> {
    let gaps = records
        .iter()
        .filter_map(|it| if let Body::Gap(gap) = &it.body { Some(gap) } else { None });
    gaps.filter(|it| it.end_ns.is_some()).collect()
}

pub fn json(path: &Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// A process's ledger, on its first device.
pub fn memory(ms: u64, pid: u32, live_bytes: u64, peak_bytes: u64) -> Record {
    let totals = MemoryTotals { live_bytes, peak_bytes, ..Default::default() };
    let by_device = vec![DeviceMemory { ordinal: Some(0), totals }];
    at(
        ms,
        Body::Memory(
            Memory { pid: Pid(pid), device: totals, by_device, ..Default::default() }.into(),
        ),
    )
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
pub fn write(out: &Path, id: &str, limits: Limits, records: Vec<Record>) {
    let writer = create(out, id, limits);
    let last_ms = records.last().map_or(0, |record| record.timestamp_ns / 1_000_000);
    records.chunks(1_000).for_each(|batch| writer.push(batch.to_vec()));
    // On a busy machine, `finish` would give up on a long backlog.
    wait_until(|| writer.queued() <= 2_000);
    writer.finish(vec![end(last_ms)], |_| "{}".into()).unwrap();
}

/// Every file below `dir`, and every folder.
pub fn tree(dir: &Path) -> Vec<std::path::PathBuf> {
    let paths = std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let below = |path: &Path| if path.is_dir() { tree(path) } else { Vec::new() };
    paths.flat_map(|path| [below(&path), vec![path]].concat()).collect()
}
