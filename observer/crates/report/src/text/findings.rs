//! What the detectors found, which comes before the figures that it rests on.

use observer_analysis::Summary;

use super::page::TextPage;

/// A job of many ranks can have the same finding in each.
const SHOWN: usize = 8;

pub(super) fn write(page: &mut TextPage, Summary { findings, .. }: &Summary) {
    for finding in findings.iter().take(SHOWN) {
        page.section(format!("{}: {}", finding.severity.name(), finding.title));
        page.row("Finding", [Some(finding.message.clone())]);
        for (number, evidence) in finding.evidence.iter().enumerate() {
            let label = if number == 0 { "Evidence" } else { "" };
            page.row(label, [Some(evidence.description.clone())]);
        }
        page.row("Confidence", [Some(finding.confidence.name().into())]);
        page.row("Next step", [Some(finding.next_step.clone())]);
    }
    page.section("More findings");
    let rest = findings
        .iter()
        .skip(SHOWN)
        .map(|finding| (finding.kind.to_string(), finding.title.clone()));
    page.first_rows(SHOWN, rest.collect());
}
