//! `damaged_journal`: part of the journal cannot be read.
//!
//! A session must not pass on the strength of the part that could be read.

use observer_model::units::duration;

use super::input::DetectorInput;
use crate::summary::{Confidence, Finding, FindingKind, Severity, Summary};

pub(super) fn detect(input: &DetectorInput) -> Vec<Finding> {
    Vec::from_iter(damage(input.summary))
}

fn damage(summary: &Summary) -> Option<Finding> {
    let gaps: Vec<_> = summary.coverage.gaps.iter().filter(|gap| gap.is_damage()).collect();
    let (first, last) = (gaps.first()?, gaps.last()?);
    let when = |at_ns: u64| duration(at_ns.saturating_sub(summary.session.start_ns.unwrap_or(0)));
    let end = match Some(last.end_ns) >= summary.session.end_ns {
        true => "the end".into(),
        false => when(last.end_ns),
    };
    let title = "part of the session's journal is lost";
    let finding =
        Finding::new(FindingKind::DamagedJournal, Severity::Warning, Confidence::High, title)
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
