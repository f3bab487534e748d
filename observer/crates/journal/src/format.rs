//! What a segment holds: one zstd frame of JSON lines.
//!
//! The first line is a [`SegmentHeader`]. The carried records follow, which repeat the latest state
//! from earlier segments. Each other line is a record, or the checksum that ends a flush.

use serde::{Deserialize, Serialize};

pub(crate) const FORMAT: &str = "stormlog.observe.journal";
/// Rises only when an older reader would misread. New record types and keys do not raise it.
pub(crate) const VERSION: u64 = 1;

/// The longest record, as JSON.
pub const MAX_RECORD_BYTES: usize = 1 << 20;
/// The most that a segment may decompress to.
pub const MAX_SEGMENT_TEXT_BYTES: u64 = 1 << 30;

/// The reason given for a gap during which the writer's disk failed.
pub const UNWRITTEN: &str = "the disk did not take its records";

/// Replaces the opening brace of a record that an earlier segment holds too.
pub const CARRIED: &[u8] = br#"{"carried":true,"#;

/// Begins the line that ends each flush.
pub(crate) const CHECKSUM: &[u8] = br#"{"type":"checksum","#;

/// The checksum of the lines since the previous checksum. zstd has its own, but writes it only when
/// a segment is sealed, and it does not tell where the damage is.
pub fn checksum_line(crc: &flate2::Crc) -> String {
    format!("{{\"type\":\"checksum\",\"crc32\":{}}}\n", crc.sum())
}

/// The first line of each segment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, tag = "type", rename = "segment")]
pub struct SegmentHeader {
    pub(crate) format: String,
    pub(crate) version: u64,
    pub(crate) session_id: String,
    pub(crate) started_ns: u64,
    /// Whether each flush ends with a checksum.
    pub(crate) checksums: bool,
}

impl SegmentHeader {
    pub fn new(session_id: String, started_ns: u64) -> Self {
        Self { format: FORMAT.into(), version: VERSION, session_id, started_ns, checksums: true }
    }
}
