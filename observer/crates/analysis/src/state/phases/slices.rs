//! The whole session in a few slices, from which phases are inferred.
//!
//! Slices are short at both ends, where load, warm-up and shutdown are, and long between.

use super::tally::PhaseTally;

/// About as fine as counters that come once a second allow.
const FINEST_NS: u64 = 500_000_000;
/// In a month, each is then about two thirds as long as its distance from the nearer end.
const SLICES: usize = 56;
/// After a longer silence one slice covers all but this much of it.
const CATCH_UP_NS: u64 = 8 * FINEST_NS;

#[derive(Clone, Debug, Default)]
pub(super) struct TimeSlice {
    pub from_ns: u64,
    pub to_ns: u64,
    pub tally: PhaseTally,
}

#[derive(Clone, Debug, Default)]
pub(super) struct SliceHistory {
    /// In order, with no gap.
    pub slices: Vec<TimeSlice>,
}

impl SliceHistory {
    /// Makes sure that there are slices from `start_ns` until after `to_ns`.
    pub fn cover(&mut self, start_ns: u64, to_ns: u64) {
        loop {
            let from_ns = self.slices.last().map_or(start_ns, |last| last.to_ns);
            if from_ns >= to_ns && !self.slices.is_empty() {
                return;
            }
            let to_ns = (from_ns + FINEST_NS).max(to_ns.saturating_sub(CATCH_UP_NS));
            self.slices.push(TimeSlice { from_ns, to_ns, tally: PhaseTally::default() });
            if self.slices.len() > SLICES {
                self.join_two(start_ns, to_ns);
            }
        }
    }

    /// Those that are the shortest for their distance from the ends.
    fn join_two(&mut self, start_ns: u64, end_ns: u64) {
        let coarseness = |pair: &[TimeSlice]| {
            let (from_ns, to_ns) = (pair[0].from_ns, pair[1].to_ns);
            let distance_ns = from_ns.saturating_sub(start_ns).min(end_ns - to_ns) + FINEST_NS;
            (to_ns - from_ns) as f64 / distance_ns as f64
        };
        let pairs = self.slices.windows(2).map(coarseness).enumerate();
        let Some((place, _)) = pairs.min_by(|a, b| a.1.total_cmp(&b.1)) else { return };
        let later = self.slices.remove(place + 1);
        self.slices[place].to_ns = later.to_ns;
        self.slices[place].tally.merge(&later.tally);
    }
}
