//! Stormlog's event, schema version 4. One line that breaks a rule makes Stormlog refuse the whole
//! directory, so every rule is enforced here, whatever the records said.

use std::fmt::Write;

use observer_model::{Rank, SessionStart, Vendor};
use serde_json::{Map, Value, json};

use super::COLLECTOR;
use super::levels::{Place, Reading};

/// The events that say whose job it is. On every sample, that could double a segment's size.
const NAMED_KINDS: [&str; 5] = ["start", "stop", "warning", "critical", "error"];

#[derive(Debug)]
pub(super) struct Event {
    pub kind: &'static str,
    pub timestamp_ns: u64,
    pub reading: Reading,
    pub used_bytes: u64,
    pub traced_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
    /// Since the last event of the same rank and device.
    pub change_bytes: Option<i64>,
    pub context: Option<String>,
    pub metadata: Map<String, Value>,
}

impl Event {
    pub fn new(kind: &'static str, timestamp_ns: u64, reading: &Reading) -> Self {
        Self {
            kind,
            timestamp_ns,
            reading: reading.clone(),
            used_bytes: reading.used().0.now,
            traced_bytes: reading.traced.map(|level| level.now),
            allocated_bytes: reading.allocator.map(|allocator| allocator.allocated.now),
            change_bytes: None,
            context: None,
            metadata: Map::new(),
        }
    }

    /// Adds a key to the metadata.
    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.metadata.insert(key.into(), value);
        self
    }

    pub fn to_json(&self, session: &SessionStart) -> Value {
        let reading = &self.reading;
        // Managed memory can exceed the device.
        let total = reading.total_bytes;
        let used = self.used_bytes.min(total.unwrap_or(u64::MAX));
        let free = total.map(|total| (total - used).min(reading.free_bytes.unwrap_or(u64::MAX)));
        let Rank { rank, local_rank, world_size } = valid_rank(reading.rank);
        json!({
            "schema_version": 4,
            "session_id": session.session_id,
            "timestamp_ns": self.timestamp_ns,
            "event_type": self.kind,
            "collector": COLLECTOR,
            "sampling_interval_ms": session.interval_ms.max(1000),
            "host": host(session),
            "pid": reading.pid.map_or(-1, |pid| i64::from(pid.0)),
            "job_id": job_id(session, reading),
            "rank": rank,
            "local_rank": local_rank,
            "world_size": world_size,
            "device_id": match reading.place {
                Place::Host => -1,
                Place::Device(id) | Place::Ordinal(id) => i64::from(id),
            },
            "allocator_allocated_bytes": self.allocated_bytes,
            "allocator_reserved_bytes": self.reserved_bytes(),
            "allocator_active_bytes": null,
            "allocator_inactive_bytes": null,
            "allocator_change_bytes": self.allocated_bytes.and(self.change_bytes),
            "device_used_bytes": used,
            "device_free_bytes": free,
            "device_total_bytes": total,
            "context": self.context,
            "metadata": self.full_metadata(session),
        })
    }

    /// A peak lay between two readings, so the cache may have been larger than either says.
    fn reserved_bytes(&self) -> Option<u64> {
        Some(self.reading.allocator?.reserved_bytes?.max(self.allocated_bytes?))
    }

    fn full_metadata(&self, session: &SessionStart) -> Map<String, Value> {
        let reading = &self.reading;
        let backend = match (reading.place, reading.vendor) {
            (Place::Host, _) => "cpu",
            (_, Some(Vendor::Amd)) => "rocm",
            _ => "cuda",
        };
        let capabilities = json!({
            "backend": backend,
            "telemetry_collector": COLLECTOR,
            "sampling_source": reading.used().1,
            "supports_allocator_allocated": self.allocated_bytes.is_some(),
            "supports_allocator_reserved": self.reserved_bytes().is_some(),
            "supports_allocator_active": false,
            "supports_allocator_inactive": false,
            "supports_device_used": true,
            "supports_device_free": true,
            "supports_device_total": true,
            "supports_native_allocator_history": false,
            "supports_fragmentation_analysis": false,
            "supports_allocator_attribution": false,
            "supports_bounded_profiling": false,
        });
        let keys = [
            ("backend", json!(backend)),
            ("memory_capabilities", capabilities),
            ("device_uuid", json!(reading.uuid)),
            ("device_guessed", json!(reading.guessed.then_some(true))),
            ("traced_bytes", json!(self.traced_bytes)),
        ];
        let known = keys.into_iter().filter(|(_, value)| !value.is_null());
        let names = NAMED_KINDS.contains(&self.kind).then(|| {
            [
                ("run_id", json!(session.run_id)),
                ("labels", json!(session.labels)),
                ("identity", json!(session.identity)),
            ]
        });
        let ours = known.chain(names.into_iter().flatten());
        ours.map(|(key, value)| (key.into(), value)).chain(self.metadata.clone()).collect()
    }
}

pub(super) fn host(session: &SessionStart) -> &str {
    not_blank(&session.host).unwrap_or("unknown")
}

pub(super) fn job_id<'a>(session: &'a SessionStart, reading: &'a Reading) -> Option<&'a str> {
    session.job_id.iter().chain(&reading.job_id).find_map(|id| not_blank(id))
}

pub(super) fn valid_rank(rank: Rank) -> Rank {
    match rank.rank.max(rank.local_rank) < rank.world_size {
        true => rank,
        false => Rank { rank: 0, local_rank: 0, world_size: 1 },
    }
}

/// Python counts some control characters as white space too.
fn not_blank(text: &str) -> Option<&str> {
    text.contains(|c: char| !c.is_whitespace() && !c.is_control()).then_some(text)
}

/// Appends JSON as one line of ASCII. Stormlog splits lines at U+2028 and its kin, and cannot decode
/// a character that a crash tore in two.
pub(super) fn push_line(json: &Value, out: &mut String) {
    let text = json.to_string();
    let (plain, rest) = text.split_at(if text.is_ascii() { text.len() } else { 0 });
    out.push_str(plain);
    for c in rest.chars() {
        if c.is_ascii() {
            out.push(c);
            continue;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            let _ = write!(out, "\\u{unit:04x}");
        }
    }
    out.push('\n');
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(observer_model::testing::seeded(64))]

        #[test]
        fn any_text_survives_as_one_ascii_line(text in "(?s).*") {
            let (json, mut line) = (json!(format!("{text}\u{2028}\u{1f600}")), String::new());
            push_line(&json, &mut line);
            prop_assert!(line.is_ascii() && line.lines().count() == 1);
            prop_assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), json);
        }
    }

    #[test]
    fn figures_that_stormlog_would_refuse_are_brought_within_its_rules() {
        let reading = Reading {
            rank: Rank { rank: 4, local_rank: 0, world_size: 4 },
            job_id: Some(" \x1f".into()),
            free_bytes: Some(20),
            total_bytes: Some(10),
            ..Reading::default()
        };
        let event = Event { used_bytes: 11, ..Event::new("sample", 0, &reading) };
        let json = event.to_json(&SessionStart::default());
        let keys =
            ["device_used_bytes", "device_free_bytes", "rank", "world_size", "job_id", "host"];
        assert_eq!(json!(keys.map(|key| &json[key])), json!([10, 0, 0, 1, null, "unknown"]));
    }
}
