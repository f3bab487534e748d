//! The timeline of a diagnose bundle, which has three columns. The rest is in the bundle's summary.

use std::io;
use std::io::BufRead;

use serde::Deserialize;
use serde_json::{Value, json};

use super::event::EventRow;
use super::scanner::{MAX_SKIPPED_BYTES, RowScanner, cause, read_json};

#[derive(Default, Deserialize)]
#[serde(default)]
struct TimelineColumns {
    timestamps: Vec<f64>,
    allocated: Vec<Option<f64>>,
    reserved: Vec<Option<f64>>,
}

pub(super) fn read(text: impl BufRead, scanner: &mut RowScanner) -> io::Result<()> {
    let timeline: TimelineColumns = serde_json::from_reader(text.take(MAX_SKIPPED_BYTES))?;
    let summary = read_json(&scanner.path.with_file_name("diagnostic_summary.json"));
    let mut emit = |mut keys: Value| {
        (keys["backend"], keys["total_bytes"]) =
            (summary["backend"].clone(), summary["total_bytes"].clone());
        scanner.row(1, EventRow::deserialize(&keys).map_err(cause))
    };
    for (at, timestamp) in timeline.timestamps.iter().enumerate() {
        let [allocated, reserved] = [&timeline.allocated, &timeline.reserved]
            .map(|column| column.get(at).copied().flatten());
        emit(
            json!({ "timestamp": timestamp, "memory_allocated": allocated, "memory_reserved": reserved }),
        )?;
    }
    let Some(timestamp) = timeline.timestamps.last() else {
        return Err(io::Error::other("the timeline is empty; give diagnose a --duration"));
    };
    if summary["num_ooms"].as_u64().is_some_and(|count| count > 0) {
        emit(json!({ "timestamp": timestamp, "type": "error", "metadata_oom_reason": "torch" }))?;
    }
    emit(json!({ "timestamp": timestamp, "type": "stop" }))
}
