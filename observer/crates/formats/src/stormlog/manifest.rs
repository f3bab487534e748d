//! A sink's manifest, which lists its sessions and segments, and its list of attachments.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::COLLECTOR;
use super::json::ascii_line;

const FORMAT: &str = "stormlog.append_only_telemetry_sink";
const ATTACHMENT_KIND: &str = "stormlog_observe_journal";

/// Keys that we do not know are kept, as are the entries of Stormlog's own sessions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SinkManifest {
    format: String,
    #[serde(default)]
    pub sessions: Vec<ManifestSession>,
    pub segments: Vec<ManifestSegment>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ManifestSession {
    pub session_id: String,
    pub source: String,
    pub status: Value,
    pub ended_at_ns: Option<u64>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ManifestSegment {
    pub filename: String,
    pub session_id: Option<String>,
    pub event_count: u64,
    pub size_bytes: u64,
    pub closed: bool,
}

impl Default for SinkManifest {
    fn default() -> Self {
        let (sessions, segments, rest) = Default::default();
        Self { format: FORMAT.into(), sessions, segments, rest }
    }
}

impl SinkManifest {
    /// False for another program's file that happens to have the same keys.
    pub fn is_stormlogs(&self) -> bool {
        self.format == FORMAT
    }

    /// The contents of the file. `None` means that there must be no file, since Stormlog takes a
    /// manifest that lists nothing for an error.
    pub fn text(&self) -> Option<String> {
        let mut manifest = json!(self);
        manifest["schema_version"] = json!(2);
        (!self.sessions.is_empty() || !self.segments.is_empty()).then(|| ascii_line(&manifest))
    }

    /// The new contents of the attachments file: the `old` ones, with an item for each session of
    /// ours. `path` leads from the sink to a session's folder. `None` if there is no item at all.
    pub fn attachments(
        &self,
        mut old: Map<String, Value>,
        path: fn(&str) -> String,
    ) -> Option<String> {
        let mut items =
            old.get("attachments").and_then(Value::as_array).cloned().unwrap_or_default();
        items.retain(|item| item["kind"] != ATTACHMENT_KIND);
        items.extend(self.our_ids().map(|id| {
            json!({
                "title": "stormlog-observe journal and report",
                "kind": ATTACHMENT_KIND,
                "path": path(id),
                "session_id": id,
            })
        }));
        if items.is_empty() {
            return None;
        }
        old.insert("schema_version".into(), json!(1));
        old.insert("format".into(), json!("stormlog.attachments"));
        old.insert("attachments".into(), json!(items));
        Some(ascii_line(&old.into()))
    }

    pub fn our_ids(&self) -> impl Iterator<Item = &String> {
        self.sessions.iter().filter(|session| session.is_ours()).map(|session| &session.session_id)
    }

    pub fn segments_of(&self, id: &str) -> impl Iterator<Item = &ManifestSegment> {
        self.segments.iter().filter(move |segment| segment.is_of(id))
    }

    /// A name that no listed segment has, and that is not among `taken`.
    pub fn next_segment_name(&self, taken: &[String]) -> String {
        let names = taken.iter().chain(self.segments.iter().map(|segment| &segment.filename));
        let last = names.filter_map(|name| segment_number(name)).max().unwrap_or(0);
        format!("segment-{:06}.jsonl", u64::from(last) + 1)
    }
}

impl ManifestSession {
    pub fn is_ours(&self) -> bool {
        self.source == COLLECTOR
    }
}

impl ManifestSegment {
    /// False for a name that we would not have given, since that could be any path.
    pub fn is_of(&self, id: &str) -> bool {
        self.session_id.as_deref() == Some(id) && segment_number(&self.filename).is_some()
    }
}

pub fn segment_number(name: &str) -> Option<u32> {
    name.strip_prefix("segment-")?.strip_suffix(".jsonl")?.parse().ok()
}
