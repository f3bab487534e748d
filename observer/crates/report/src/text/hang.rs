//! A stall that gave no finding. One that did has its ranks there, as evidence.

use observer_analysis::summary::{HangOutcome, group_members, member_names};
use observer_analysis::{FindingKind, Summary};
use observer_model::units::duration;

use super::TextPage;

const GROUPS: usize = 8;

pub(super) fn write(page: &mut TextPage, summary: &Summary) {
    let is_told = summary.findings.iter().any(|it| it.kind == FindingKind::Hang);
    let Some(stall) =
        summary.hang.as_ref().filter(|it| !is_told && it.outcome != HangOutcome::Resumed)
    else {
        return;
    };
    page.section(format!("No progress was seen for {}", duration(stall.duration_ns)));
    let rows = group_members(stall.ranks.iter()).into_iter().map(|it| {
        (String::new(), format!("{}: {}", member_names(it.iter().copied()), it[0].doing()))
    });
    page.first_rows(GROUPS, rows.collect());
}
