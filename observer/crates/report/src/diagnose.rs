//! The files of Stormlog's diagnose bundle.

use std::collections::BTreeMap;

use observer_analysis::{FindingKind, Severity, Summary, total};
use observer_formats::stormlog::DiagnoseBundle;
use observer_model::{Body, Pid, Record};
use serde::Serialize;
use serde_json::{Value, json};

use super::{report, text};

/// Stormlog's own threshold for its `high_utilization` flag.
const HIGH_UTILIZATION: f64 = 0.85;
/// A quarter of an hour of one process, or two minutes of eight.
const MAX_POINTS: usize = 10_000;

/// PyTorch's memory on all GPUs together, over time.
#[derive(Default, Serialize)]
pub struct AllocatorTimeline {
    /// Unix time in seconds.
    timestamps: Vec<f64>,
    allocated: Vec<u64>,
    reserved: Vec<u64>,
    #[serde(skip)]
    latest: BTreeMap<(Pid, u32), (u64, u64)>,
}

impl AllocatorTimeline {
    pub fn push(&mut self, record: &Record) {
        match &record.body {
            _ if self.timestamps.len() >= MAX_POINTS => {}
            Body::Exit(exit) => self.latest.retain(|&(pid, _), _| pid != exit.pid),
            Body::Allocator(allocator) => {
                let Some((ordinal, reserved)) = allocator.ordinal.zip(allocator.reserved_bytes)
                else {
                    return;
                };
                self.latest.insert((allocator.pid, ordinal), (allocator.allocated_bytes, reserved));
                self.timestamps.push(record.timestamp_ns as f64 / 1e9);
                self.allocated.push(total(self.latest.values().map(|bytes| bytes.0)));
                self.reserved.push(total(self.latest.values().map(|bytes| bytes.1)));
            }
            _ => {}
        }
    }
}

pub fn bundle(summary: &Summary, timeline: &AllocatorTimeline, exit_code: u8) -> DiagnoseBundle {
    let session = &summary.session;
    let environment = json!({
        "system": {
            "platform": "Linux",
            "hostname": session.host,
            "kernel": session.kernel,
            "observer_version": session.observer_version,
        },
        "gpu": { "devices": summary.devices },
        "fragmentation": {},
    });
    let roots = summary
        .processes
        .iter()
        .filter(|process| process.root)
        .map(|process| process.pid.to_string());
    DiagnoseBundle {
        session_id: session.id.clone().unwrap_or_default(),
        created_ns: session.end_ns.unwrap_or(0),
        command_line: format!(
            "stormlog-observe diagnose --pid {}",
            roots.collect::<Vec<_>>().join(",")
        ),
        risk_detected: summary.exit_code(Severity::Warning) != 0,
        exit_code,
        files: vec![
            ("environment.json", report::pretty(&environment)),
            ("telemetry_timeline.json", report::pretty(timeline)),
            ("diagnostic_summary.json", report::pretty(&risks(summary))),
            ("summary.txt", text::summary(summary)),
            ("report.json", report::json(summary, "diagnose", Severity::Warning)),
        ],
    }
}

fn risks(summary: &Summary) -> Value {
    let processes = || summary.processes.iter();
    let allocators = || {
        processes()
            .flat_map(|process| process.memory.allocator.iter().flatten())
            .filter(|allocator| allocator.ordinal.is_some())
    };
    let sum = |figures: Vec<u64>| figures.into_iter().reduce(u64::saturating_add);
    let allocated = sum(allocators().map(|allocator| allocator.allocated_bytes).collect());
    let reserved = sum(allocators().filter_map(|allocator| allocator.reserved_bytes).collect());

    let is_used = |index| {
        processes()
            .flat_map(|process| &process.memory.layers)
            .any(|layers| layers.index == Some(index))
    };
    let devices = || summary.devices.iter().filter(|device| is_used(device.index));
    let shares =
        devices().filter_map(|device| Some(device.peak_bytes? as f64 / device.total_bytes? as f64));
    let utilization = shares.reduce(f64::max);
    let backend = match devices().find_map(|device| device.vendor) {
        Some(observer_model::Vendor::Amd) => "rocm",
        _ if processes().any(|process| process.gpu.active) => "cuda",
        _ => "cpu",
    };

    let ooms = || {
        summary.findings.iter().filter(|finding| {
            finding.kind == FindingKind::Oom || finding.kind == FindingKind::HostOomKill
        })
    };
    json!({
        "backend": backend,
        "allocated_bytes": allocated,
        "reserved_bytes": reserved,
        "peak_bytes": sum(allocators().map(|allocator| allocator.peak_allocated_bytes).collect()),
        "total_bytes": sum(devices().filter_map(|device| device.total_bytes).collect()),
        "allocator_gap_bytes": reserved.zip(allocated).map(|(all, used)| all.saturating_sub(used)),
        "utilization_ratio": utilization,
        "fragmentation_ratio": null,
        "num_ooms": ooms().count(),
        "risk_flags": {
            "oom_occurred": ooms().next().is_some(),
            "high_utilization": utilization >= Some(HIGH_UTILIZATION),
            "fragmentation_warning": ooms().any(|oom| oom.metrics.get("fragmented") == Some(&json!(1))),
        },
        "suggestions": report::recommendations(&summary.findings),
    })
}
