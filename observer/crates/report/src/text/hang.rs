//! A stall that gave no finding. One that did has its ranks there, as evidence.

use observer_analysis::summary::{HangOutcome, group_members, member_names};
use observer_analysis::{FindingKind, Summary};
use observer_model::units::duration;

use super::TextPage;

const GROUPS: usize = 8;

pub(super) fn write(page: &mut TextPage, summary: &Summary) {
    let is_told = summary.findings.iter().any(|finding| finding.kind == FindingKind::Hang);
    let Some(stall) =
        summary.hang.as_ref().filter(|hang| !is_told && hang.outcome != HangOutcome::Resumed)
    else {
        return;
    };
    page.section(format!("No progress was seen for {}", duration(stall.duration_ns)));
    let rows = group_members(stall.ranks.iter()).into_iter().map(|group| {
        (String::new(), format!("{}: {}", member_names(group.iter().copied()), group[0].doing()))
    });
    page.first_rows(GROUPS, rows.collect());
}
