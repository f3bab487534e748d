//! The server under load, and a row for each case.

use observer_analysis::Summary;

use super::TextPage;
use crate::cases;

pub(super) fn write(page: &mut TextPage, summary: &Summary) {
    let (Some(serving), Some(all)) = (&summary.serving, &summary.cases) else { return };
    page.section("Under load");
    for (label, facts) in cases::setup(serving) {
        page.row(label, facts.into_iter().map(Some));
    }
    page.table(&cases::latencies(all));
    page.table(&cases::work(all));
    page.list("Notes", cases::notes(all).into_iter().map(String::from));
}
