//! A journal that lacks records. Damage is a finding of its own, and what happened in a gap is taken
//! from the `report.json` that the session wrote while it still knew.

use std::collections::BTreeMap;

use observer_model::KINDS;
use observer_model::text::clipped;
use observer_model::units::duration;
use serde::Deserialize;
use serde_json::Value;

use super::summary::GapSummary;
use super::{Confidence, Finding, Severity, Summary, job_failure};

/// Findings that rest on single records. The others follow from totals, which a gap does not cost.
const EVENTS: [&str; 7] =
    ["oom", "host_oom_kill", "hang", "leak", "rank_failure", "server_failure", job_failure::KIND];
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
    kind: String,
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
pub(super) fn saved_findings(report: &Value) -> Vec<Finding> {
    let details = &report["payload"]["finding_details"];
    let findings = report["findings"].as_array().into_iter().flatten().take(MAX_FINDINGS);
    findings.enumerate().filter_map(|(place, it)| saved(it, &details[place])).collect()
}

fn saved(finding: &Value, details: &Value) -> Option<Finding> {
    let saved =
        SavedFinding::deserialize(finding).ok().filter(|it| it.severity > Severity::Info)?;
    let (kind, evidence) = (EVENTS.iter().find(|it| **it == saved.kind)?, saved.evidence.first()?);
    let record = KINDS.iter().find(|it| **it == evidence.kind)?;
    let confidence = Confidence::deserialize(&details["confidence"]).ok()?;
    let mut finding = Finding::new(kind, saved.severity, confidence, clipped(&saved.title))
        .say(saved.message.split(" Confidence: ").next()?)
        .say("This is from the session's report.json, since the journal has lost its records.")
        .next_step(clipped(details["next_step"].as_str()?))
        .evidence(record, (evidence.start_ns, evidence.end_ns), clipped(&evidence.description));
    for name in METRICS {
        let value = saved.metrics.get(name).filter(|it| it.is_number() || it.is_null());
        finding.metrics.extend(value.map(|it| (name, it.clone())));
    }
    Some(finding)
}

/// Adds each of `saved` that lies in a gap of the journal, and that the rest did not give.
pub(super) fn complete(findings: &mut Vec<Finding>, saved: &[Finding], summary: &Summary) {
    for finding in saved {
        let (start_ns, end_ns) = finding.span().unwrap_or_default();
        let is_in = |gap: &GapSummary| {
            let is_last = Some(gap.end_ns) >= summary.session.end_ns;
            gap.signal == observer_model::Gap::JOURNAL
                && end_ns >= gap.start_ns
                && (start_ns <= gap.end_ns || is_last)
        };
        let is_same = |it: &Finding| {
            it.kind == finding.kind && it.metrics.get("pid") == finding.metrics.get("pid")
        };
        if summary.coverage.gaps.iter().any(is_in) {
            // Without its sequel, it may have seemed harmless.
            findings.retain(|it| !is_same(it) || it.severity >= finding.severity);
            if !findings.iter().any(is_same) {
                findings.push(finding.clone());
            }
        }
    }
}

pub(super) fn is_damage(gap: &GapSummary) -> bool {
    gap.signal == observer_model::Gap::JOURNAL
        && [observer_model::Gap::DAMAGED, observer_model::Gap::MISSING]
            .contains(&gap.reason.as_str())
}

/// A session must not pass on the strength of the part that could be read.
pub(super) fn damage(summary: &Summary) -> Option<Finding> {
    let gaps: Vec<_> = summary.coverage.gaps.iter().filter(|it| is_damage(it)).collect();
    let (first, last) = (gaps.first()?, gaps.last()?);
    let when = |at_ns: u64| duration(at_ns.saturating_sub(summary.session.start_ns.unwrap_or(0)));
    let end = match Some(last.end_ns) >= summary.session.end_ns {
        true => "the end".into(),
        false => when(last.end_ns),
    };
    let title = "part of the session's journal is lost";
    let finding = Finding::new("damaged_journal", Severity::Warning, Confidence::High, title)
        .say(format!(
            "Records between {} and {end} cannot be read: {}.",
            when(first.start_ns),
            first.reason
        ))
        .say("Whatever went wrong then may not show.")
        .next_step("If this is a copy, copy the session's folder again.")
        .evidence("gap", (first.start_ns, last.end_ns), &first.reason);
    Some(finding)
}
