//! What a summary may not claim of a time in which the observer did not run.

use observer_model::units::duration;

use crate::numbers::total;
use crate::summary::{Confidence, GapSummary, Summary};

/// A mean or a verdict from the lesser part of a time says little of the whole.
pub(super) fn qualify(summary: &mut Summary) {
    let Summary { coverage, session, devices, phases, .. } = summary;
    let mostly_unseen = |start_ns: u64, end_ns: u64| {
        let stops = coverage.gaps.iter().filter(|gap| gap.signal == observer_model::Gap::OBSERVER);
        let overlap_ns =
            |gap: &GapSummary| gap.end_ns.min(end_ns).saturating_sub(gap.start_ns.max(start_ns));
        Some(total(stops.map(overlap_ns)))
            .filter(|&unseen_ns| unseen_ns > end_ns.saturating_sub(start_ns) / 2)
    };
    if mostly_unseen(session.start_ns.unwrap_or(0), session.end_ns.unwrap_or(0)).is_some() {
        for device in devices.iter_mut() {
            (device.utilization_percent, device.power_watts) = (None, None);
        }
    }
    for phase in phases.iter_mut().flatten() {
        if let Some(unseen_ns) = mostly_unseen(phase.start_ns, phase.end_ns) {
            phase.confidence = Confidence::Low;
            phase.why += &format!(" The observer did not run for {} of it.", duration(unseen_ns));
        }
    }
}
