//! Stormlog's OOM bundle: what is known at the moment of an OOM, in a folder of its own.

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use observer_model::{Process, SessionStart, Vendor};
use serde_json::{Value, json};

use super::COLLECTOR;
use super::event::{
    Event, {self},
};
use super::levels::{Allocator, Level, Place, Reading};
use super::manifest::write_value;
use crate::Error;
use crate::dir::Dir;
use crate::format::{BLOCK_BYTES, on_disk};

pub(crate) const DUMPS: &str = "oom_dumps";
pub(crate) const PREFIX: &str = "oom_dump_";
pub(crate) const MANIFEST: &str = "manifest.json";
/// The manifest is first here, and is written last.
pub(crate) const FILES: [&str; 4] = [MANIFEST, "events.json", "metadata.json", "environment.json"];

/// A bundle that was just written.
pub(crate) struct Written {
    pub name: String,
    /// On disk.
    pub bytes: u64,
    /// What must be synced for it to outlive the host.
    pub files: Vec<File>,
}

/// One OOM.
#[derive(Clone, Debug, Default)]
pub struct Dump {
    pub process: Process,
    /// Stormlog groups OOMs by it.
    pub reason: &'static str,
    /// The module and the type, if the job got one.
    pub exception: Option<(&'static str, &'static str)>,
    pub title: String,
    pub message: String,
    /// Its index, or else the process's own number for it. `None` for the host.
    pub device: Option<(Vendor, u32)>,
    pub total_bytes: Option<u64>,
    /// Without what the driver reserves, which is not free either.
    pub usable_bytes: Option<u64>,
    /// The seconds before, oldest first.
    pub before: Vec<DumpRow>,
    pub moment: DumpRow,
    pub finding: Value,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DumpRow {
    pub timestamp_ns: u64,
    pub used_bytes: Option<u64>,
    pub process_bytes: u64,
    pub reserved_bytes: Option<u64>,
    pub allocated_bytes: Option<u64>,
}

impl Dump {
    fn backend(&self) -> &'static str {
        match self.device {
            None => "cpu",
            Some((Vendor::Amd, _)) => "rocm",
            Some((Vendor::Nvidia, _)) => "cuda",
        }
    }

    /// `path` leads from the output directory to the bundle, if it could be written.
    pub(super) fn event(&self, path: Option<&str>) -> Event {
        let level = |now| Level { now, ..Level::default() };
        let moment = self.moment;
        let reading = Reading {
            place: self.device.map_or(Place::Host, |(_, id)| Place::Device(id)),
            rank: self.process.rank.unwrap_or_default(),
            pid: Some(self.process.pid),
            job_id: self.process.job_id.clone(),
            vendor: self.device.map(|(vendor, _)| vendor),
            // Stormlog takes one peak over all devices, so host memory must not stand beside a GPU's.
            device: self.device.and(moment.used_bytes).map(level),
            total_bytes: self.device.and(self.total_bytes),
            processes: self.device.map(|_| level(moment.process_bytes)),
            allocator: moment.allocated_bytes.map(|allocated| Allocator {
                allocated: level(allocated),
                reserved_bytes: moment.reserved_bytes,
            }),
            ..Reading::default()
        };
        let event = Event::new("error", moment.timestamp_ns, &reading)
            .with("oom_reason", json!(self.reason))
            .with("oom_dump_path", json!(path))
            .with("requested_bytes", self.finding["metrics"]["requested_bytes"].clone());
        Event { context: Some(self.title.clone()), ..event }
    }

    /// Makes the bundle. `session` is the session's entry in Stormlog's manifest.
    pub(super) fn write(
        &self,
        root: &Dir,
        start: &SessionStart,
        session: &Value,
        number: u32,
    ) -> Result<Written, Error> {
        let time = UNIX_EPOCH + Duration::from_nanos(self.moment.timestamp_ns);
        let created = humantime::format_rfc3339_seconds(time).to_string();
        let (pid, backend) = (self.process.pid, self.backend());
        let dumps = root.make_child(DUMPS)?;
        let stem = format!("{PREFIX}{}_{pid}_{backend}", created.replace(['-', ':'], ""));
        // Another observer of the same process may have had the name first.
        let (name, folder) = dumps.make_new_child((number..).map(|n| format!("{stem}_{n}")))?;

        let before = self.before.iter().map(|row| self.row(start, "sample", row));
        let rows: Vec<_> = before.chain([self.row(start, "error", &self.moment)]).collect();
        let (session_id, session_status) = (&start.session_id, &session["status"]);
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
        let contents = [manifest, json!(rows), metadata, environment];
        let files = FILES.iter().zip(&contents).rev();
        let sizes = files.map(|(file, json)| write_value(&folder, file, json).map(on_disk));
        let bytes = sizes.sum::<Result<u64, _>>().inspect_err(|_| remove(&dumps, &name))?;
        let files = FILES.iter().rev().map(|file| folder.read(file));
        let handles = files.chain([&folder, &dumps].map(Dir::handle));
        Ok(Written { name, bytes: bytes + BLOCK_BYTES, files: handles.flatten().collect() })
    }

    /// In the form of Stormlog's tracker. Given a relative path, `stormlog query` loads these as
    /// telemetry and lists the session twice, unless `memory_allocated` is null.
    fn row(&self, start: &SessionStart, kind: &str, row: &DumpRow) -> Value {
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

/// Removes the files that we would have written, and the folder if that empties it.
pub(crate) fn remove(dumps: &Dir, name: &str) {
    if let Ok(folder) = dumps.child(name) {
        FILES.iter().for_each(|file| _ = folder.remove(file));
    }
    dumps.remove_if_empty(name);
}
