//! Findings that only the session's `report.json` still has, because the journal has lost their
//! records.

use std::collections::BTreeMap;

use observer_model::KINDS;
use observer_model::text::clipped;
use serde::Deserialize;
use serde_json::Value;

use super::input::DetectorInput;
use crate::summary::{Confidence, Finding, FindingKind, GapSummary, Severity};

/// Those that other parts of the program read.
const METRICS: [&str; 9] = [
    "pid",
    "rank",
    "device",
    "count",
    "requested_bytes",
    "free_bytes",
    "bytes_per_second",
    "exit_code",
    "signal",
];
const MAX_FINDINGS: usize = 64;

#[derive(Deserialize)]
struct SavedFinding {
    kind: FindingKind,
    severity: Severity,
    title: String,
    message: String,
    metrics: BTreeMap<String, Value>,
    evidence: Vec<SavedEvidence>,
}

#[derive(Deserialize)]
struct SavedEvidence {
    kind: String,
    start_ns: u64,
    end_ns: u64,
    description: String,
}

/// The warnings and critical findings of a `report.json`.
pub(crate) fn from_report(report: &Value) -> Vec<Finding> {
    let details = &report["payload"]["finding_details"];
    let findings = report["findings"].as_array().into_iter().flatten().take(MAX_FINDINGS);
    findings.enumerate().filter_map(|(place, finding)| saved(finding, &details[place])).collect()
}

fn saved(finding: &Value, details: &Value) -> Option<Finding> {
    let saved =
        SavedFinding::deserialize(finding).ok().filter(|saved| saved.severity > Severity::Info)?;
    let (kind, evidence) =
        (Some(saved.kind).filter(|kind| kind.rests_on_events())?, saved.evidence.first()?);
    let record = KINDS.iter().find(|kind| **kind == evidence.kind)?;
    let confidence = Confidence::deserialize(&details["confidence"]).ok()?;
    let mut finding = Finding::new(kind, saved.severity, confidence, clipped(&saved.title))
        .say(saved.message.split(" Confidence: ").next()?)
        .say("This is from the session's report.json, since the journal has lost its records.")
        .next_step(clipped(details["next_step"].as_str()?))
        .evidence(record, (evidence.start_ns, evidence.end_ns), clipped(&evidence.description));
    for name in METRICS {
        let value = saved.metrics.get(name).filter(|value| value.is_number() || value.is_null());
        finding.metrics.extend(value.map(|value| (name, value.clone())));
    }
    Some(finding)
}

/// Adds each saved finding that lies in a gap of the journal, unless a detector has found it anyway.
pub(super) fn review(input: &DetectorInput, findings: &mut Vec<Finding>) {
    let DetectorInput { summary, saved, .. } = *input;
    for finding in saved {
        let (start_ns, end_ns) = finding.span().unwrap_or_default();
        let is_in = |gap: &GapSummary| {
            let is_last = Some(gap.end_ns) >= summary.session.end_ns;
            gap.signal == observer_model::Gap::JOURNAL
                && end_ns >= gap.start_ns
                && (start_ns <= gap.end_ns || is_last)
        };
        let is_same = |other: &Finding| {
            other.kind == finding.kind && other.metrics.get("pid") == finding.metrics.get("pid")
        };
        if summary.coverage.gaps.iter().any(is_in) {
            // Without its sequel, it may have seemed harmless.
            findings.retain(|other| !is_same(other) || other.severity >= finding.severity);
            if !findings.iter().any(is_same) {
                findings.push(finding.clone());
            }
        }
    }
}
