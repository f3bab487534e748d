//! Records and journals for tests. Times are in milliseconds.

use observer_model::*;
use serde_json::json;

use crate::format::{FORMAT, SegmentHeader, VERSION};
use crate::{ReadError, list_sessions};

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

/// A process's traced memory, on its first device.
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

pub fn without_gaps(mut records: Vec<Record>) -> Vec<Record> {
    records.retain(|record| !matches!(record.body, Body::Gap(_)));
    records
}

/// The gaps that have an end.
pub fn gaps(records: &[Record]) -> Vec<&Gap> {
    let gaps = records
        .iter()
        .filter_map(|record| if let Body::Gap(gap) = &record.body { Some(gap) } else { None });
    gaps.filter(|gap| gap.end_ns.is_some()).collect()
}

/// Reads a journal that has the lines `middle` between `start("a")` and `end(1)`. Gives the records
/// and the warnings.
pub fn replay_text(middle: &str) -> Result<(Vec<Record>, Vec<String>), ReadError> {
    replay_version(VERSION, middle)
}

pub(crate) fn replay_version(
    version: u64,
    middle: &str,
) -> Result<(Vec<Record>, Vec<String>), ReadError> {
    let folder = tempfile::tempdir().unwrap();
    let header = SegmentHeader { format: FORMAT.into(), version, ..SegmentHeader::default() };
    let text = format!("{}\n{}\n{middle}\n{}\n", json!(header), json!(start("a")), json!(end(1)));
    let bytes = zstd::encode_all(text.as_bytes(), 1).unwrap();
    std::fs::write(folder.path().join("000001.jsonl.zst"), bytes).unwrap();
    let mut records = Vec::new();
    let warnings = list_sessions(folder.path())?[0].read(|record| records.push(record))?;
    Ok((records, warnings))
}
