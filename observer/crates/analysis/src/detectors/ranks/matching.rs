//! Which rounds of different ranks were one collective. They are matched by communicator, size and
//! time, and never by count: ranks may have been attached at different moments.

use super::are_alike;
use super::rank::ComparedRank;
use crate::summary::TracedRound;

/// Ranks leave a collective together, give or take the time to wake a thread. Their ends may differ
/// by these parts of the wait or of the step, and by this much at any rate.
const WAIT_PARTS: u64 = 4;
const STEP_PARTS: u64 = 10;
const WAKE_NS: u64 = 500_000;
/// How many of the latest matched rounds a round may join.
const OPEN: usize = 64;

/// One rank's part in a collective, on the common clock.
#[derive(Clone, Copy)]
pub(super) struct RankRound {
    /// Its place among the ranks.
    pub index: usize,
    pub host: usize,
    pub round: TracedRound,
    /// How far its clock may be off.
    slack_ns: u64,
}

/// Its parts, in the order of their ends.
pub(super) type MatchedRound = Vec<RankRound>;

pub(super) fn of(ranks: &[ComparedRank]) -> Vec<MatchedRound> {
    let mut parts = Vec::new();
    for (index, rank) in ranks.iter().enumerate() {
        let (host, slack_ns) = (rank.host, rank.offset.map_or(0, |offset| offset.scatter_ns));
        parts.extend(rank.trace.rounds.iter().map(|&(mut round)| {
            round.call.entered_ns = rank.common_ns(round.call.entered_ns);
            round.end_ns = rank.common_ns(round.end_ns);
            RankRound { index, host, round, slack_ns }
        }));
    }
    parts.sort_by_key(|part| part.round.end_ns);
    let mut matched_rounds: Vec<MatchedRound> = Vec::new();
    for part in parts {
        // Without an offset, only the ranks of its own session can be compared with it.
        let is_comparable = |other: &RankRound| {
            other.host == part.host
                || [other, &part].iter().all(|part| ranks[part.index].offset.is_some())
        };
        let first_open = matched_rounds.len().saturating_sub(OPEN);
        let fitting = matched_rounds[first_open..]
            .iter_mut()
            .find(|matched| is_comparable(&matched[0]) && part.fits(matched));
        match fitting {
            Some(matched) => matched.push(part),
            None => matched_rounds.push(vec![part]),
        }
    }
    matched_rounds.retain(|matched| matched.len() > 1);
    matched_rounds
}

impl RankRound {
    pub fn wait_ns(&self) -> u64 {
        self.round.end_ns - self.round.call.entered_ns
    }

    /// Since the end of its previous round.
    pub fn step_ns(&self) -> Option<u64> {
        Some(self.round.away_ns?.saturating_add(self.wait_ns()))
    }

    fn fits(&self, matched: &MatchedRound) -> bool {
        let first = &matched[0];
        let slack_ns = self.slack_ns + first.slack_ns;
        let leeway_ns = |part: &RankRound| {
            (part.wait_ns() / WAIT_PARTS).max(part.step_ns().unwrap_or(0) / STEP_PARTS)
        };
        // Nobody leaves before the last has come.
        self.round.call.entered_ns <= first.round.end_ns.saturating_add(slack_ns)
            && matched.iter().all(|other| {
                other.index != self.index && are_alike(&other.round.call, &self.round.call)
            })
            && (self.round.end_ns - first.round.end_ns).saturating_sub(slack_ns)
                <= matched.iter().chain([self]).map(leeway_ns).fold(WAKE_NS, u64::max)
    }
}
