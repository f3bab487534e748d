//! `brief_peak`: a moment that needs far more device memory than the rest, and so decides what fits.

use observer_model::SECOND_NS;
use observer_model::units::bytes;

use super::input::{DetectorInput, ProcessView, gpu};
use crate::curve::{Curve, slices};
use crate::numbers::MIB;
use crate::summary::{Confidence, Finding, FindingKind};

/// The run is cut into this many slices, and the usual peak is the highest that is left once
/// the top tenth of them is set aside. Each step's own peak is therefore usual.
const SLICES: usize = 40;
/// Less than this, or than a fifth above the usual, would not buy a larger batch.
const EXCESS_BYTES: u64 = 256 * MIB;
const EXCESS_SHARE: f64 = 0.2;
/// A shorter run has no usual level.
const LEAST_NS: u64 = 3 * SECOND_NS;

pub(super) fn detect(_: &DetectorInput, view: &ProcessView) -> Option<Finding> {
    let history = view.history;
    let tensors = history.tensors.iter().filter(|(ordinal, _)| ordinal.is_some());
    let layers: [(_, Vec<_>); 3] = [
        ("allocator", tensors.map(|(at, curve)| (view.index_of(at), curve)).collect()),
        ("memory", history.ledger.iter().map(|(at, curve)| (view.index_of(at), curve)).collect()),
        ("device_process", history.driver.iter().map(|(at, curve)| (Some(at), curve)).collect()),
    ];
    let (records, curves) = layers.into_iter().find(|(_, curves)| !curves.is_empty())?;
    let peaks =
        curves.iter().filter_map(|&(at, curve)| Some((at, MemoryPeak::of(curve, view.end_ns())?)));
    let (index, MemoryPeak { span, bytes: peak, usual }) =
        peaks.max_by_key(|(_, peak)| peak.bytes - peak.usual)?;
    if history.ran_out_on_device().last_ns.is_some() {
        return None;
    }
    let (who, place) = (view.who(), gpu(index));
    let title = format!("{who} briefly needs {} more than usual on {place}", bytes(peak - usual));
    let finding = (view.note(FindingKind::BriefPeak, Confidence::Medium, title))
        .say(format!(
            "It held {} at about {} into the session, and was seen above {} in at most a tenth of \
             the run. That moment decides what fits.",
            bytes(peak),
            view.when(span.0),
            bytes(usual),
        ))
        .next_step(
            "See what ran then. Loading, autotuning, evaluation and saving can often be done in \
             smaller pieces.",
        )
        .evidence(records, span, format!("the peak of {} lies in this time", bytes(peak)));
    Some(finding.metric("device", index).metric("peak_bytes", peak).metric("usual_bytes", usual))
}

struct MemoryPeak {
    span: (u64, u64),
    bytes: u64,
    usual: u64,
}

impl MemoryPeak {
    fn of(curve: &Curve, end_ns: u64) -> Option<Self> {
        let first_ns = curve.first_ns().filter(|&ns| end_ns.saturating_sub(ns) >= LEAST_NS)?;
        let high = |(from, to)| Some((curve.ceiling(from, to)?, (from, to)));
        let mut highs: Vec<_> =
            slices(first_ns, end_ns, SLICES).map(high).collect::<Option<_>>()?;
        let last = highs[SLICES - 1].0;
        highs.sort_unstable();
        let ((bytes, span), (usual, _)) = (highs[SLICES - 1], highs[SLICES - 1 - SLICES / 10]);
        let least = EXCESS_BYTES.max((usual as f64 * EXCESS_SHARE) as u64);
        // One that has not come down yet may be a step up.
        (bytes - usual >= least && bytes - last >= least).then_some(Self { span, bytes, usual })
    }
}

#[cfg(test)]
mod tests {
    use observer_model::MemoryTotals;

    use crate::fixture::{GIB, RecordStream, holding};
    use crate::summary::FindingKind;

    #[test]
    fn a_peak_between_two_readings_is_brief() {
        let totals = MemoryTotals { peak_bytes: 14 * GIB, ..holding(10 * GIB) };
        let mut stream = RecordStream::new(true);
        stream.device_memory(1, 10 * GIB).at(5.0).totals(1, totals, MemoryTotals::default());
        let metrics = stream.at(60.0).exit(1, 0).finding(FindingKind::BriefPeak).metrics;
        assert_eq!([&metrics["peak_bytes"], &metrics["usual_bytes"]], [14 * GIB, 10 * GIB]);
    }

    #[test]
    fn the_peak_of_every_step_and_a_late_step_up_are_not() {
        for level in [|seconds: f64| seconds.fract() < 0.05, |seconds: f64| seconds > 58.0] {
            let mut stream = RecordStream::new(true);
            stream.during(0..60, |stream, seconds| {
                _ = stream.device_memory(1, if level(seconds) { 14 } else { 10 } * GIB)
            });
            assert_eq!(stream.findings(FindingKind::BriefPeak), []);
        }
    }
}
