//! The figure in words, with its numbers.

use std::collections::BTreeSet;

use observer_analysis::Severity;
use observer_model::text::printable;
use observer_model::units::{count, duration};

use super::FigureData;

const FINDINGS: usize = 2;

pub(super) fn of(FigureData { summary, chart, panels }: &FigureData) -> String {
    let titles: Vec<_> = panels.iter().map(|panel| panel.0.title()).collect();
    let ranks = Some(chart.ranks().len() as u64).filter(|&ranks| ranks > 1);
    let is_used = |index| chart.tracks.iter().any(|track| track.owner.gpu() == Some(index));
    let devices =
        summary.hosts().flat_map(|host| &host.devices).filter(|device| is_used(device.index));
    let models: BTreeSet<_> = devices.filter_map(|device| device.name.as_deref()).collect();
    let mut sentences = vec![format!(
        "{} over {}{}{}.",
        titles.join(", "),
        duration(chart.end_ns - chart.start_ns),
        ranks.map(|ranks| format!(" of {}", count(ranks, "rank"))).unwrap_or_default(),
        if models.is_empty() {
            String::new()
        } else {
            format!(" on {}", Vec::from_iter(models).join(" and "))
        },
    )];
    for (panel, tracks) in panels {
        let peaks = tracks.iter().filter_map(|track| {
            let (column, value) = track.peak()?;
            let of = track
                .limit
                .map(|limit| format!(" of {}", panel.unit().say(limit as f64)))
                .unwrap_or_default();
            let when = duration(chart.time_ns(column).saturating_sub(chart.origin_ns));
            Some(format!("{}{of} ({}, at {when})", panel.unit().say(value), track.signal.label()))
        });
        sentences.push(format!(
            "{} peaked at {}.",
            panel.title(),
            peaks.collect::<Vec<_>>().join(", ")
        ));
    }
    let mut kinds = BTreeSet::new();
    let severe = summary
        .findings
        .iter()
        .filter(|finding| finding.severity > Severity::Info && kinds.insert(finding.kind));
    sentences.extend(severe.take(FINDINGS).map(|finding| format!("Finding: {}.", finding.title)));
    let across = if ranks.is_some() { ", over all ranks" } else { "" };
    sentences.push(format!(
        "Lines are the highest value in each {}{across}, and shading reaches down to the lowest.",
        duration(chart.step_ns)
    ));
    if !chart.gaps.is_empty() {
        sentences.push("Hatched stretches were not measured.".into());
    }
    printable(&sentences.join(" ")) + "\n"
}
