//! Stormlog's OOM bundle: what is known at the moment of an OOM, in a folder of its own.

use std::time::{Duration, UNIX_EPOCH};

use observer_model::{Process, SessionStart, Vendor};
use serde::Deserialize;
use serde_json::{Value, json};

use super::event::SinkEvent;
use super::json::ascii_line;
use super::manifest::ManifestSession;
use super::memory::{BytesAndPeak, MemoryLocation, RankMemory, TorchBytes};
use super::{COLLECTOR, MANIFEST, event};

/// The folder of bundles, beside the sink.
pub const DUMPS: &str = "oom_dumps";
/// Begins the name of each bundle.
pub const PREFIX: &str = "oom_dump_";
pub const FILES: [&str; 4] = [MANIFEST, "events.json", "metadata.json", "environment.json"];

/// One OOM.
#[derive(Clone, Debug, Default)]
pub struct OomDump {
    pub process: Process,
    /// Stormlog groups OOMs by their reason.
    pub reason: &'static str,
    /// The module and the type of the exception, if the job got one.
    pub exception: Option<(&'static str, &'static str)>,
    pub title: String,
    pub message: String,
    /// The device's index, or else the process's own number for it. `None` for the host.
    pub device: Option<(Vendor, u32)>,
    pub total_bytes: Option<u64>,
    /// The total without what the driver reserves for itself.
    pub usable_bytes: Option<u64>,
    /// The seconds before, oldest first.
    pub before: Vec<OomDumpRow>,
    pub moment: OomDumpRow,
    pub finding: Value,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct OomDumpRow {
    pub timestamp_ns: u64,
    pub used_bytes: Option<u64>,
    pub process_bytes: u64,
    pub reserved_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
}

impl OomDump {
    fn backend(&self) -> &'static str {
        match self.device {
            None => "cpu",
            Some((Vendor::Amd, _)) => "rocm",
            Some((Vendor::Nvidia, _)) => "cuda",
        }
    }

    /// `bundle` is the name of its bundle, if that could be written.
    pub(super) fn event(&self, bundle: Option<&str>) -> SinkEvent {
        let level = |now| BytesAndPeak { now, ..BytesAndPeak::default() };
        let moment = self.moment;
        let reading = RankMemory {
            location: self
                .device
                .map_or(MemoryLocation::Host, |(_, id)| MemoryLocation::Device(id)),
            rank: self.process.rank.unwrap_or_default(),
            pid: Some(self.process.pid),
            job_id: self.process.job_id.clone(),
            vendor: self.device.map(|(vendor, _)| vendor),
            // Stormlog takes one peak over all devices, so host memory must not stand beside a GPU's.
            device: self.device.and(moment.used_bytes).map(level),
            total_bytes: self.device.and(self.total_bytes),
            processes: self.device.map(|_| level(moment.process_bytes)),
            allocator: moment.allocated_bytes.map(|allocated| TorchBytes {
                allocated: level(allocated),
                reserved_bytes: moment.reserved_bytes,
            }),
            ..RankMemory::default()
        };
        let event = SinkEvent::new("error", moment.timestamp_ns, &reading)
            .with("oom_reason", json!(self.reason))
            .with("oom_dump_path", json!(bundle.map(|name| format!("{DUMPS}/{name}"))))
            .with("requested_bytes", self.finding["metrics"]["requested_bytes"].clone());
        SinkEvent { context: Some(self.title.clone()), ..event }
    }

    fn created(&self) -> String {
        let time = UNIX_EPOCH + Duration::from_nanos(self.moment.timestamp_ns);
        humantime::format_rfc3339_seconds(time).to_string()
    }

    /// The names to try for the session's bundle of this number, in order. Another observer of the
    /// same process may have taken the first.
    pub fn folder_names(&self, number: u32) -> impl Iterator<Item = String> + use<> {
        let time = self.created().replace(['-', ':'], "");
        let stem = format!("{PREFIX}{time}_{}_{}", self.process.pid, self.backend());
        (number..).map(move |number| format!("{stem}_{number}"))
    }

    /// The contents of each of [`FILES`], for the bundle called `name`.
    pub fn contents(
        &self,
        name: &str,
        start: &SessionStart,
        session: &ManifestSession,
    ) -> [String; 4] {
        let (created, pid, backend) = (self.created(), self.process.pid, self.backend());
        let before = self.before.iter().map(|row| self.row(start, "sample", row));
        let rows: Vec<_> = before.chain([self.row(start, "error", &self.moment)]).collect();
        let (session_id, session_status) = (&start.session_id, &session.status);
        let manifest = json!({
            "schema_version": 2,
            "bundle_name": name,
            "created_at_utc": created,
            "reason": self.reason,
            "backend": backend,
            "event_count": rows.len(),
            "session_id": session_id,
            "session_status": session_status,
            "session": session,
            "files": FILES,
            "collector": COLLECTOR,
        });
        let metadata = json!({
            "reason": self.reason,
            "exception_module": self.exception.map(|(module, _)| module),
            "exception_type": self.exception.map(|(_, name)| name),
            "exception_message": self.message,
            "context": self.title,
            "backend": backend,
            "captured_event_count": rows.len(),
            "session_id": session_id,
            "session_status": session_status,
            "session": session,
            "custom_metadata": { "finding": self.finding },
        });
        let environment = json!({
            "pid": pid,
            "cwd": null,
            "command": self.process.command,
            "device_variables": self.process.device_variables,
            "system": {
                "platform": "Linux",
                "hostname": start.host,
                "kernel": start.kernel,
                "observer_version": start.observer_version,
            },
        });
        [manifest, json!(rows), metadata, environment].each_ref().map(ascii_line)
    }

    /// In the form of Stormlog's tracker. Given a relative path, `stormlog query` loads these as
    /// telemetry and lists the session twice, unless `memory_allocated` is null.
    fn row(&self, start: &SessionStart, kind: &str, row: &OomDumpRow) -> Value {
        let rank = event::valid_rank(self.process.rank.unwrap_or_default());
        let usable_bytes = self.usable_bytes.or(self.total_bytes);
        let free = usable_bytes.zip(row.used_bytes).map(|(all, used)| all.saturating_sub(used));
        json!({
            "timestamp": row.timestamp_ns as f64 / 1e9,
            "event_type": kind,
            "session_id": start.session_id,
            "memory_allocated": null,
            "memory_reserved": row.reserved_bytes,
            "memory_change": null,
            "active_memory": null,
            "inactive_memory": null,
            "device_id": self.device.map_or(-1, |(_, id)| i64::from(id)),
            "device_used": row.used_bytes,
            "device_free": free,
            "device_total": self.total_bytes,
            "context": (kind == "error").then_some(&self.title),
            "job_id": start.job_id.as_ref().or(self.process.job_id.as_ref()),
            "rank": rank.rank,
            "local_rank": rank.local_rank,
            "world_size": rank.world_size,
            "metadata": { "process_bytes": row.process_bytes, "allocated_bytes": row.allocated_bytes },
            "backend": self.backend(),
        })
    }
}

/// The session that a bundle with this manifest belongs to. `None` if we did not write the bundle.
pub fn session_id(manifest: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct BundleManifest {
        collector: String,
        session_id: String,
    }
    let BundleManifest { collector, session_id } = serde_json::from_slice(manifest).ok()?;
    (collector == COLLECTOR).then_some(session_id)
}
