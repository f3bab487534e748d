//! What these findings have in common.

use std::collections::BTreeSet;

use observer_model::blame::BlamedLine;

use crate::summary::{Finding, PhaseSummary, Severity, Summary, WallTime, numbered};

/// A line that has less of the time than this is not the cause.
pub(super) const MAIN_LINE: f64 = 0.3;

/// `None` below the first threshold, a note below the second, and else a warning.
pub(super) fn severity(lost: f64, (note, warning): (f64, f64)) -> Option<Severity> {
    (lost >= note).then_some(if lost >= warning { Severity::Warning } else { Severity::Info })
}

/// Such as ` on ranks 0, 1`, or nothing for a job without ranks.
pub(super) fn on_ranks(processes: &[&WallTime]) -> String {
    let ranks: BTreeSet<_> = processes.iter().filter_map(|process| process.rank).collect();
    numbered("rank", ranks).map(|ranks| format!(" on {ranks}")).unwrap_or_default()
}

/// Adds the metrics and the site that all these findings have. The first process is the worst.
pub(super) fn complete(
    finding: Finding,
    processes: &[&WallTime],
    lost: f64,
    line: Option<&str>,
) -> Finding {
    let site = line.map(|line| BlamedLine { place: line.into(), ..BlamedLine::of_call(&[]) });
    let only = processes.first().filter(|_| processes.len() == 1);
    finding
        .metric("pid", processes.first().map(|process| process.pid.0))
        .metric("rank", only.and_then(|process| process.rank))
        .metric("lost_share", (lost * 1e3).round() / 1e3)
        .sites(Vec::from_iter(site))
}

pub(super) fn longest_phase(summary: &Summary) -> Option<&PhaseSummary> {
    let phases = summary.phases.iter().flatten();
    // However long it took to start, the job is judged by its work.
    phases.max_by_key(|phase| (phase.inferred && phase.name == "training", phase.duration_ns))
}

/// The share of that phase in which the job's GPUs had no work, where it has some and that is known.
pub(super) fn gpu_idle(summary: &Summary) -> Option<f64> {
    let busy: Vec<_> =
        longest_phase(summary)?.gpus.iter().filter_map(|gpu| gpu.utilization_percent).collect();
    (!busy.is_empty())
        .then(|| (1.0 - busy.iter().sum::<f64>() / 100.0 / busy.len() as f64).max(0.0))
}
