//! The offset between two hosts' clocks. All ranks leave a collective at nearly the same moment, so
//! the differences between the ends of like calls pile up at the offset.

use std::collections::VecDeque;

use super::are_alike;
use crate::percentile::lower_median;
use crate::summary::{RankTrace, TracedRound};

/// Pairs of ranks that are tried for two hosts, and how many rounds show their communicators.
const PAIRS: usize = 2;
const LATEST: usize = 32;
/// Rounds of the other host that are held against all of the first's.
const SAMPLES: usize = 128;
/// A job's rhythm makes piles one step apart. The true one is the sharpest, at some width.
const WIDTHS_NS: [i64; 6] = [30_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000];
/// Fewer agreeing ends than this could be chance.
const LEAST_AGREEING: usize = 5;
/// A pile that is this high beside the highest cannot be ruled out.
const RIVAL_SHARE: f64 = 0.9;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct ClockOffset {
    pub ahead_ns: i64,
    /// How far the ends of one collective scatter about that.
    pub scatter_ns: u64,
    pub uncertainty_ns: u64,
}

/// Of each host, against the first. `None` where it has too few rounds in common with any that is
/// known: a host may share no communicator with the first, and one with a third that does.
pub(super) fn offsets(hosts: &[&[RankTrace]]) -> Vec<Option<ClockOffset>> {
    let mut offsets = vec![None; hosts.len()];
    offsets[0] = Some(ClockOffset::default());
    let mut solved = VecDeque::from([(0, ClockOffset::default())]);
    while let Some((known, base)) = solved.pop_front() {
        for (host, offset) in offsets.iter_mut().enumerate().filter(|(_, offset)| offset.is_none())
        {
            *offset = partners(hosts[known], hosts[host])
                .find_map(|(ours, theirs)| between(ours, theirs))
                .map(|relative| ClockOffset {
                    ahead_ns: base.ahead_ns.saturating_add(relative.ahead_ns),
                    scatter_ns: base.scatter_ns.saturating_add(relative.scatter_ns),
                    uncertainty_ns: base.uncertainty_ns.saturating_add(relative.uncertainty_ns),
                });
            solved.extend(offset.map(|offset| (host, offset)));
        }
    }
    offsets
}

/// The rounds of pairs of ranks that may be in one communicator.
fn partners<'a>(
    first: &'a [RankTrace],
    other: &'a [RankTrace],
) -> impl Iterator<Item = (&'a [TracedRound], &'a [TracedRound])> {
    let latest = |rounds: &'a [TracedRound]| rounds.iter().rev().take(LATEST);
    let pairs = first
        .iter()
        .flat_map(|ours| other.iter().map(|theirs| (&ours.rounds[..], &theirs.rounds[..])));
    let are_partners = move |&(ours, theirs): &_| {
        latest(ours).any(|ours| latest(theirs).any(|theirs| are_alike(&ours.call, &theirs.call)))
    };
    pairs.filter(are_partners).take(PAIRS)
}

fn between(first: &[TracedRound], other: &[TracedRound]) -> Option<ClockOffset> {
    let samples = other.iter().step_by(other.len().div_ceil(SAMPLES).max(1));
    // Each difference, with the shorter of the two waits.
    let mut pairs: Vec<(i64, u64)> = samples
        .flat_map(|theirs| {
            let wait_ns = |round: &TracedRound| round.end_ns - round.call.entered_ns;
            let alike = first.iter().filter(|ours| are_alike(&ours.call, &theirs.call));
            alike.map(move |ours| {
                (theirs.end_ns as i64 - ours.end_ns as i64, wait_ns(ours).min(wait_ns(theirs)))
            })
        })
        .collect();
    pairs.sort_unstable();
    let near = |centre_ns: i64, width_ns: i64| {
        let start = pairs.partition_point(|pair| pair.0 < centre_ns - width_ns);
        &pairs[start..pairs.partition_point(|pair| pair.0 <= centre_ns + width_ns)]
    };
    let heights: Vec<usize> = pairs
        .iter()
        .map(|pair| WIDTHS_NS.iter().map(|&width| near(pair.0, width).len()).sum())
        .collect();
    let (&height, &(peak_ns, _)) =
        heights.iter().zip(&pairs).max_by_key(|candidate| candidate.0)?;

    let step_ns = lower_median(
        first.windows(2).map(|rounds| rounds[1].end_ns.saturating_sub(rounds[0].end_ns)),
    )?;
    let widest_ns = WIDTHS_NS[WIDTHS_NS.len() - 1];
    let pile = near(peak_ns, (step_ns as i64 / 4).clamp(WIDTHS_NS[1], widest_ns));
    if pile.len() < LEAST_AGREEING {
        return None;
    }
    let ahead_ns = pile[pile.len() / 2].0;
    let mut strays: Vec<u64> = pile.iter().map(|pair| pair.0.abs_diff(ahead_ns)).collect();
    strays.sort_unstable();
    let scatter_ns = strays[strays.len() * 9 / 10];
    // One host may always leave first, by as much as the exchange itself takes.
    let exchange_ns = lower_median(pile.iter().map(|pair| pair.1))?;
    let rivals = heights
        .iter()
        .zip(&pairs)
        .filter(|candidate| *candidate.0 as f64 >= RIVAL_SHARE * height as f64);
    let farthest_ns = rivals.map(|(_, pair)| pair.0.abs_diff(ahead_ns)).max()?;
    let uncertainty_ns = scatter_ns.saturating_add(exchange_ns).saturating_add(farthest_ns);
    Some(ClockOffset { ahead_ns, scatter_ns, uncertainty_ns })
}
