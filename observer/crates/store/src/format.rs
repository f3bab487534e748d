//! What the journal's writer and its readers agree on.

use serde::{Deserialize, Serialize};

pub(super) const FORMAT: &str = "stormlog.observe.journal";
/// Rises only when an older reader would misread. New record types and keys do not raise it.
pub(super) const VERSION: u64 = 1;

/// The folder of sessions, inside the output directory.
pub(super) const SESSIONS: &str = "observe";
pub(super) const LOCK: &str = "lock";
pub(super) const STATUS: &str = "status.json";
pub(super) const SPARE_STATUS: &str = "status.json.tmp";
pub(super) const REPORT: &str = "report.json";
pub const PAGE: &str = "report.html";
/// For `stormlog infer analyze`: requests, and samples of the server. Not `.jsonl`, which Stormlog
/// would take for a segment of the sink that they are in.
pub const INFER: [&str; 2] = ["infer.ndjson", "server-telemetry.ndjson"];
/// What is made from the journal when a session ends, and goes before any of it.
pub(super) const DERIVED: [&str; 3] = [PAGE, INFER[0], INFER[1]];
/// Beside the sessions of an agent's directory, and so the sign of one.
pub(super) const AGENT_LOCK: &str = "agent.lock";
pub(super) const AGENT_INDEX: &str = "agent.index";

/// The block of nearly every Linux file system.
pub(super) const BLOCK_BYTES: u64 = 4096;

/// The room that a file of this length takes.
pub(super) fn on_disk(length: u64) -> u64 {
    length.div_ceil(BLOCK_BYTES).saturating_mul(BLOCK_BYTES)
}

/// The longest record, as JSON.
pub(super) const MAX_RECORD_BYTES: usize = 1 << 20;
/// The most that a segment may decompress to.
pub(super) const MAX_SEGMENT_TEXT_BYTES: u64 = 1 << 30;

/// The reason for a gap in a journal.
pub(super) const UNWRITTEN: &str = "the disk did not take its records";

/// Stands in place of the opening brace of a record that an earlier segment holds too.
pub(super) const CARRIED: &[u8] = br#"{"carried":true,"#;

/// Begins the line that ends each flush.
pub(super) const CHECKSUM: &[u8] = br#"{"type":"checksum","#;

/// For the lines since the last such line. zstd's own checksum comes only when a segment is
/// sealed, and does not tell where the damage is.
pub(super) fn checksum_line(crc: &flate2::Crc) -> String {
    format!("{{\"type\":\"checksum\",\"crc32\":{}}}\n", crc.sum())
}

/// The first line of each segment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, tag = "type", rename = "segment")]
pub(super) struct Header {
    pub format: String,
    pub version: u64,
    pub session_id: String,
    pub started_ns: u64,
    /// Whether each flush ends with a checksum.
    pub checksums: bool,
}

impl Header {
    pub fn new(session_id: String, started_ns: u64) -> Self {
        Self { format: FORMAT.into(), version: VERSION, session_id, started_ns, checksums: true }
    }
}

/// One file of a journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SegmentName {
    pub number: u32,
    pub sealed: bool,
}

impl SegmentName {
    pub fn parse(name: &str) -> Option<Self> {
        let number = name.split('.').next()?.parse().ok()?;
        let parsed = Self { number, sealed: !name.ends_with(".part") };
        (parsed.file() == name).then_some(parsed)
    }

    pub fn file(self) -> String {
        format!("{:06}.jsonl.zst{}", self.number, if self.sealed { "" } else { ".part" })
    }
}

pub fn is_journal_file(path: &std::path::Path) -> bool {
    path.file_name().and_then(|name| SegmentName::parse(name.to_str()?)).is_some()
}

/// Whether a session id is fit to be a folder's name, and to be printed.
pub(super) fn is_session_id(id: &str) -> bool {
    id.starts_with(|c: char| c.is_ascii_alphanumeric())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
