//! What the manifest of an OOM bundle or a diagnose bundle says.

use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use serde_json::Value;

use super::event::EventOrigin;
use super::scanner::read_json;
use super::syntax::FileSyntax;

pub(super) struct ImportedBundle {
    /// The file in it that has the events.
    pub events: PathBuf,
    pub syntax: FileSyntax,
    pub origin: EventOrigin,
    /// When an allocation failed, and its size.
    pub failed_request: Option<(u64, u64)>,
}

impl ImportedBundle {
    pub fn of(folder: &Path, manifest: &Value) -> Option<Self> {
        let is_oom = manifest["bundle_name"].is_string();
        if !is_oom && !manifest["risk_detected"].is_boolean() {
            return None;
        }
        let (session, metadata) = (&manifest["session"], read_json(&folder.join("metadata.json")));
        let text = |value: &Value| value.as_str().map(String::from);
        let seconds = metadata["custom_metadata"]["sampling_interval_s"].as_f64();
        let origin = EventOrigin {
            session_id: text(&manifest["session_id"]),
            host: text(&session["host"]),
            job_id: text(&session["job_id"]),
            collector: text(&session["source"]),
            pid: session["pid"].as_u64().and_then(|pid| pid.try_into().ok()),
            rank: None,
            interval_ms: (seconds.unwrap_or(0.0) * 1e3) as u64,
        };
        let created = manifest["created_at_utc"].as_str().map(humantime::parse_rfc3339);
        let at_ns = created.and_then(|time| time.ok()?.duration_since(UNIX_EPOCH).ok());
        let bytes = metadata["exception_message"].as_str().and_then(requested_bytes);
        let (name, syntax) = match is_oom {
            true => ("events.json", FileSyntax::Document),
            false => ("telemetry_timeline.json", FileSyntax::Timeline),
        };
        let failed_request = at_ns.map(|at| at.as_nanos() as u64).zip(bytes);
        Some(Self { events: folder.join(name), syntax, origin, failed_request })
    }
}

/// The size in PyTorch's "Tried to allocate 2.00 GiB", which is good to three or four digits.
fn requested_bytes(message: &str) -> Option<u64> {
    let mut words = message.split_once("ried to allocate ")?.1.split(' ');
    let (number, unit) = (words.next()?, words.next()?.trim_end_matches(['.', ',']));
    let size = format!("{number} {}", if unit == "bytes" { "B" } else { unit });
    size.parse::<bytesize::ByteSize>().ok().map(|size| size.0)
}
