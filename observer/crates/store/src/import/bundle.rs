//! Stormlog's OOM and diagnose bundles.

use std::io::{
    BufRead, Read, {self},
};
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use serde::Deserialize;
use serde_json::{Value, json};

use super::event::{Row, Who};
use super::scan::{
    Form, MAX_SKIPPED_BYTES, Scan, cause, {self},
};

pub(super) struct Bundle {
    /// The file in it that has the events.
    pub file: (&'static str, Form),
    pub who: Who,
    /// When an allocation failed, and its size.
    pub request: Option<(u64, u64)>,
}

/// A small file, whole. Null if it is missing or is no JSON.
pub(super) fn json(path: &Path) -> Value {
    let text = scan::open(path, &Arc::default()).ok();
    text.and_then(|it| serde_json::from_reader(it.take(MAX_SKIPPED_BYTES)).ok()).unwrap_or_default()
}

impl Bundle {
    pub fn of(folder: &Path, manifest: &Value) -> Option<Self> {
        let is_oom = manifest["bundle_name"].is_string();
        if !is_oom && !manifest["risk_detected"].is_boolean() {
            return None;
        }
        let (session, metadata) = (&manifest["session"], json(&folder.join("metadata.json")));
        let text = |value: &Value| value.as_str().map(String::from);
        let seconds = metadata["custom_metadata"]["sampling_interval_s"].as_f64();
        let who = Who {
            session_id: text(&manifest["session_id"]),
            host: text(&session["host"]),
            job_id: text(&session["job_id"]),
            collector: text(&session["source"]),
            pid: session["pid"].as_u64().and_then(|it| it.try_into().ok()),
            rank: None,
            interval_ms: (seconds.unwrap_or(0.0) * 1e3) as u64,
        };
        let created = manifest["created_at_utc"].as_str().map(humantime::parse_rfc3339);
        let at_ns = created.and_then(|it| it.ok()?.duration_since(UNIX_EPOCH).ok());
        let bytes = metadata["exception_message"].as_str().and_then(requested_bytes);
        let file = match is_oom {
            true => ("events.json", Form::Document),
            false => ("telemetry_timeline.json", Form::Timeline),
        };
        Some(Self { file, who, request: at_ns.map(|it| it.as_nanos() as u64).zip(bytes) })
    }
}

/// From PyTorch's "Tried to allocate 2.00 GiB", so good to three or four digits.
fn requested_bytes(message: &str) -> Option<u64> {
    let mut words = message.split_once("ried to allocate ")?.1.split(' ');
    let (number, unit) = (words.next()?, words.next()?.trim_end_matches(['.', ',']));
    let size = format!("{number} {}", if unit == "bytes" { "B" } else { unit });
    size.parse::<bytesize::ByteSize>().ok().map(|it| it.0)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Timeline {
    timestamps: Vec<f64>,
    allocated: Vec<Option<f64>>,
    reserved: Vec<Option<f64>>,
}

/// A diagnose bundle has three columns, and the rest in its summary.
pub(super) fn read_timeline(text: impl BufRead, scan: &mut Scan) -> io::Result<()> {
    let timeline: Timeline = serde_json::from_reader(text.take(MAX_SKIPPED_BYTES))?;
    let summary = json(&scan.path.with_file_name("diagnostic_summary.json"));
    let mut emit = |mut keys: Value| {
        (keys["backend"], keys["total_bytes"]) =
            (summary["backend"].clone(), summary["total_bytes"].clone());
        scan.row(1, Row::deserialize(&keys).map_err(cause))
    };
    for (at, timestamp) in timeline.timestamps.iter().enumerate() {
        let [allocated, reserved] =
            [&timeline.allocated, &timeline.reserved].map(|it| it.get(at).copied().flatten());
        emit(
            json!({ "timestamp": timestamp, "memory_allocated": allocated, "memory_reserved": reserved }),
        )?;
    }
    let Some(timestamp) = timeline.timestamps.last() else {
        return Err(io::Error::other("the timeline is empty; give diagnose a --duration"));
    };
    if summary["num_ooms"].as_u64().is_some_and(|it| it > 0) {
        emit(json!({ "timestamp": timestamp, "type": "error", "metadata_oom_reason": "torch" }))?;
    }
    emit(json!({ "timestamp": timestamp, "type": "stop" }))
}
