//! A supply that can be spent in a burst, and comes back slowly.

use std::collections::BTreeMap;

use crate::SECOND_NS;

/// A name that comes again sooner than this belongs to a loop.
const RARE_AFTER_NS: u64 = 10 * SECOND_NS;
/// More than the parts of one step.
const MAX_RECENT_NAMES: usize = 64;

#[derive(Debug)]
pub struct Ration {
    burst: u64,
    /// How long one unit takes to come back.
    period_ns: u64,
    whole_at_ns: u64,
}

impl Ration {
    pub const fn new(burst: u64, period_ns: u64) -> Self {
        Self { burst, period_ns, whole_at_ns: 0 }
    }

    pub const fn per_second(burst: u64, units: u64) -> Self {
        Self::new(burst, SECOND_NS / units)
    }

    pub fn left(&self, now_ns: u64) -> u64 {
        self.burst.saturating_sub(self.whole_at_ns.saturating_sub(now_ns).div_ceil(self.period_ns))
    }

    pub fn spend(&mut self, now_ns: u64, units: u64) {
        self.whole_at_ns =
            self.whole_at_ns.max(now_ns).saturating_add(units.saturating_mul(self.period_ns));
    }

    /// For what was spent before its cost was known.
    pub fn correct(&mut self, spent: u64, cost: u64) {
        let whole_at_ns = self.whole_at_ns.saturating_add(cost.saturating_mul(self.period_ns));
        self.whole_at_ns = whole_at_ns.saturating_sub(spent.saturating_mul(self.period_ns));
    }

    /// Spends one unit if there is one.
    pub fn take(&mut self, now_ns: u64) -> bool {
        self.take_by_rarity(now_ns, true)
    }

    /// The same, but half the burst is kept for what is rare, so that it is not crowded out by what
    /// comes all the time.
    pub fn take_by_rarity(&mut self, now_ns: u64, is_rare: bool) -> bool {
        let has_one = self.left(now_ns) > if is_rare { 0 } else { self.burst / 2 };
        self.spend(now_ns, has_one.into());
        has_one
    }
}

/// Tells the names that come all the time from those that do not.
#[derive(Debug, Default)]
pub struct Rarity(BTreeMap<String, u64>);

impl Rarity {
    /// Notes that the name has come. `step 1` and `step 2` count as one name.
    pub fn is_rare(&mut self, name: &str, at_ns: u64) -> bool {
        let is_recent = |came_ns: u64| at_ns.saturating_sub(came_ns) < RARE_AFTER_NS;
        if self.0.len() >= MAX_RECENT_NAMES {
            self.0.clear();
        }
        let stem = name.replace(|it: char| it.is_ascii_digit(), "");
        !self.0.insert(stem, at_ns).is_some_and(is_recent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_common_leaves_half_the_burst_to_what_is_rare() {
        let mut ration = Ration::new(8, 10);
        let mut taken =
            |(at_ns, is_rare)| (0..20).filter(|_| ration.take_by_rarity(at_ns, is_rare)).count();
        let turns = [(0, false), (0, true), (25, false), (25, true), (1000, true)];
        assert_eq!(turns.map(&mut taken), [4, 4, 0, 2, 8]);
    }
}
