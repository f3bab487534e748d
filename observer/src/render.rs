//! Turns the analysis of a session into the files that are kept beside its journal.

use observer_analysis::timeline::Timeline;
use observer_analysis::{GpuRef, MemoryLevel, OomAlarm, OomSource, Severity, Summary};
use observer_capture::session::Renderer;
use observer_formats::stormlog::{OomDump, OomDumpRow};
use observer_model::Vendor;
use observer_report::{html, report};

pub(super) const RENDERER: Renderer = Renderer { report_json, page, oom_dump };

fn report_json(summary: &Summary, command: &str) -> String {
    report::json(summary, command, Severity::Warning)
}

fn page(summary: &Summary, timeline: &Timeline) -> String {
    html::page(&summary.clone().into(), &timeline.chart(summary))
}

/// The contents of Stormlog's OOM bundle for an OOM that the analysis has seen.
pub(super) fn oom_dump(alarm: OomAlarm) -> OomDump {
    let OomAlarm {
        at_ns,
        process,
        source,
        place,
        is_hip,
        total_bytes,
        usable_bytes,
        level,
        history,
        finding,
    } = alarm;
    let (reason, exception) = match (source, place) {
        // Stormlog's own name for it, so that `query issues` counts the two tools' as one.
        (OomSource::Torch, Some(_)) => {
            ("torch.cuda.OutOfMemoryError", Some(("torch", "OutOfMemoryError")))
        }
        (OomSource::Torch, None) => ("torch_cpu_allocation_failed", None),
        (OomSource::Driver, _) => ("driver_allocation_failed", None),
        (OomSource::Kernel, _) => ("host_oom_kill", None),
    };
    let vendor = if is_hip { Vendor::Amd } else { Vendor::Nvidia };
    OomDump {
        process,
        reason,
        exception,
        device: place.map(|place| match place {
            GpuRef::Device(index) => (vendor, index),
            GpuRef::Ordinal(ordinal) => (vendor, ordinal.unwrap_or(0)),
        }),
        total_bytes,
        usable_bytes,
        before: history.into_iter().map(row).collect(),
        moment: row((at_ns, level)),
        finding: report::whole_finding(&finding),
        title: finding.title,
        message: finding.message,
    }
}

fn row((timestamp_ns, level): (u64, MemoryLevel)) -> OomDumpRow {
    let MemoryLevel { used_bytes, held_bytes, reserved_bytes, allocated_bytes } = level;
    OomDumpRow {
        timestamp_ns,
        used_bytes,
        process_bytes: held_bytes,
        reserved_bytes,
        allocated_bytes,
    }
}
