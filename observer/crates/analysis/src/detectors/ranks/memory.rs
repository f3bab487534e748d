//! `rank_memory`: the rank whose memory parts from the others' first, for good or for a moment.

use observer_model::SECOND_NS;
use observer_model::units::bytes;

use super::rank::ComparedRank;
use super::usual;
use crate::curve;
use crate::curve::Bucket;
use crate::percentile::lower_median;
use crate::summary::{Confidence, Finding, FindingKind, RankMemoryCurves, Severity};

/// Ranks are compared in slices of time, long enough that their steps need not coincide.
const SLICE_NS: u64 = SECOND_NS / 2;
const SLICES: (u64, u64) = (6, 240);
/// The gap that a rank has in this first part of the time is its own, as rank 0's often is.
const BASELINE_PARTS: usize = 8;
/// Batches of different lengths move a rank by less than this.
const EXCESS_SHARE: f64 = 0.1;
const EXCESS_BYTES: f64 = (128 << 20) as f64;

/// Where a rank leaves the others.
struct MemoryDivergence {
    index: usize,
    at_ns: u64,
    bytes: u64,
    /// It is still apart at the end.
    drifts: bool,
}

pub(super) fn find(ranks: &[ComparedRank]) -> Option<Finding> {
    let device =
        divergence(ranks, |curves| &curves.device).map(|found| ("device", "memory", found));
    let (place, records, MemoryDivergence { index, at_ns, bytes: excess, drifts }) = device
        .or_else(|| Some(("host", "process_sample", divergence(ranks, |curves| &curves.host)?)))?;
    let (rank, excess_bytes) = (&ranks[index], bytes(excess));
    let (what, course) = match drifts {
        true => ("drifts from the others", format!("ended {excess_bytes} further above")),
        false => {
            ("spikes before the others", format!("was for a while {excess_bytes} further above"))
        }
    };
    let finding = rank
        .finding(FindingKind::RankMemory, (Severity::Info, Confidence::Medium), &format!("{what} in {place} memory"))
        .say(format!(
            "{} was the first whose {place} memory parted from the others', at {}. It {course} them \
             than it began.",
            rank.who(),
            rank.when(at_ns),
        ))
        .evidence(records, (at_ns, at_ns), "its level against the median of the other ranks")
        .metric("excess_bytes", excess)
        .next_step("Look at what only this rank does, such as logging, evaluation or a longer batch.");
    Some(finding)
}

fn divergence(
    ranks: &[ComparedRank],
    layer: fn(&RankMemoryCurves) -> &Vec<Bucket>,
) -> Option<MemoryDivergence> {
    let ranks: Vec<_> = ranks
        .iter()
        .enumerate()
        .map(|(index, rank)| (index, rank, layer(&rank.trace.memory)))
        .collect();
    let ranks: Vec<_> = ranks.into_iter().filter(|rank_curve| !rank_curve.2.is_empty()).collect();
    // Ranks load at their own pace, until they first meet or have most of their memory.
    let began = ranks.iter().map(|(_, rank, buckets)| {
        let half = lower_median(buckets.iter().map(|bucket| bucket.high)).unwrap_or(0) / 2;
        let loaded_ns =
            buckets.iter().find(|bucket| bucket.high >= half).map(|bucket| bucket.start_ns);
        rank.common_ns(rank.trace.load_span.map(|span| span.0).or(loaded_ns).unwrap_or(0))
    });
    let ended = ranks.iter().filter_map(|(_, rank, _)| {
        Some(rank.common_ns(rank.process.end_ns.or(rank.summary.session.end_ns)?))
    });
    // They free it at their own pace too.
    let (from_ns, to_ns) = (began.max()?, ended.min()?.saturating_sub(SLICE_NS));
    let count = (to_ns.saturating_sub(from_ns) / SLICE_NS).min(SLICES.1);
    if count < SLICES.0 || ranks.len() < 2 {
        return None;
    }
    let slices: Vec<_> = curve::slices(from_ns, to_ns, count as usize).collect();
    let peaks: Vec<Vec<f64>> = (ranks.iter())
        .map(|(_, rank, buckets)| {
            slices.iter().map(|&slice| peak(rank, buckets, slice) as f64).collect()
        })
        .collect();

    let divergences = peaks.iter().enumerate().filter_map(|(place, own)| {
        let usual: Vec<f64> = (0..own.len())
            .map(|at| usual(&peaks, place, |other| Some(other[at])))
            .collect::<Option<_>>()?;
        let early = own.len().div_ceil(BASELINE_PARTS).max(2);
        let (gap, level) = (
            lower_median((0..early).map(|at| own[at] - usual[at]))?,
            lower_median(own[..early].iter().copied())?,
        );
        // It must have risen itself, and not only seen the others fall.
        let excess = |at: usize| (own[at] - usual[at] - gap).min(own[at] - level);
        let is_apart = |at: &usize| excess(*at) >= EXCESS_BYTES.max(EXCESS_SHARE * level);
        let first = (1..own.len()).find(is_apart)?;
        let drifts = (own.len() - 2..own.len()).all(|at| is_apart(&at));
        // A rise that all make together can fall on either side of the edge of a slice.
        let is_followed =
            first + 1 == own.len() || usual[first + 1] - usual[first] >= excess(first) / 2.0;
        let bytes = if drifts {
            excess(own.len() - 1)
        } else {
            (first..own.len()).map(excess).fold(0.0, f64::max)
        };
        (drifts || !is_followed).then_some(MemoryDivergence {
            index: ranks[place].0,
            at_ns: slices[first].0,
            bytes: bytes as u64,
            drifts,
        })
    });
    divergences.min_by_key(|divergence| (divergence.at_ns, std::cmp::Reverse(divergence.bytes)))
}

fn peak(rank: &ComparedRank, buckets: &[Bucket], (from_ns, to_ns): (u64, u64)) -> u64 {
    let first = buckets
        .partition_point(|bucket| rank.common_ns(bucket.start_ns) <= from_ns)
        .saturating_sub(1);
    let within =
        buckets[first..].iter().take_while(|bucket| rank.common_ns(bucket.start_ns) < to_ns);
    within.map(|bucket| bucket.high).max().unwrap_or(0)
}
