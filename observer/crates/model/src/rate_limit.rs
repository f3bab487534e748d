//! Limits on how often something is done or recorded.

use std::collections::BTreeMap;

use crate::SECOND_NS;

/// A name that comes again sooner than this belongs to a loop.
const RARE_AFTER_NS: u64 = 10 * SECOND_NS;
/// More than the parts of one step.
const MAX_RECENT_NAMES: usize = 64;

/// Holds up to `burst` tokens, which can be spent at once and come back at a steady rate.
#[derive(Debug)]
pub struct TokenBucket {
    burst: u64,
    /// How long one token takes to come back.
    period_ns: u64,
    /// When the bucket will be full again if nothing more is spent.
    full_at_ns: u64,
}

impl TokenBucket {
    pub const fn new(burst: u64, period_ns: u64) -> Self {
        Self { burst, period_ns, full_at_ns: 0 }
    }

    pub const fn per_second(burst: u64, tokens: u64) -> Self {
        Self::new(burst, SECOND_NS / tokens)
    }

    pub fn left(&self, now_ns: u64) -> u64 {
        self.burst.saturating_sub(self.full_at_ns.saturating_sub(now_ns).div_ceil(self.period_ns))
    }

    pub fn spend(&mut self, now_ns: u64, tokens: u64) {
        self.full_at_ns =
            self.full_at_ns.max(now_ns).saturating_add(tokens.saturating_mul(self.period_ns));
    }

    /// Replaces an estimate that was `spent` in advance with the real `cost`.
    pub fn correct(&mut self, spent: u64, cost: u64) {
        let full_at_ns = self.full_at_ns.saturating_add(cost.saturating_mul(self.period_ns));
        self.full_at_ns = full_at_ns.saturating_sub(spent.saturating_mul(self.period_ns));
    }

    /// Spends one token if there is one.
    pub fn take(&mut self, now_ns: u64) -> bool {
        self.take_by_rarity(now_ns, true)
    }

    /// Spends one token if there is one. Half the bucket is reserved for rare events, so that
    /// frequent ones cannot use it all up.
    pub fn take_by_rarity(&mut self, now_ns: u64, is_rare: bool) -> bool {
        let has_one = self.left(now_ns) > if is_rare { 0 } else { self.burst / 2 };
        self.spend(now_ns, has_one.into());
        has_one
    }
}

/// Tells the names that come all the time from those that do not.
#[derive(Debug, Default)]
pub struct RecentNames(BTreeMap<String, u64>);

impl RecentNames {
    /// Notes that the name has come. `step 1` and `step 2` count as one name.
    pub fn is_rare(&mut self, name: &str, at_ns: u64) -> bool {
        let is_recent = |came_ns: u64| at_ns.saturating_sub(came_ns) < RARE_AFTER_NS;
        if self.0.len() >= MAX_RECENT_NAMES {
            self.0.clear();
        }
        let stem = name.replace(|character: char| character.is_ascii_digit(), "");
        !self.0.insert(stem, at_ns).is_some_and(is_recent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_common_leaves_half_the_burst_to_what_is_rare() {
        let mut bucket = TokenBucket::new(8, 10);
        let mut taken =
            |(at_ns, is_rare)| (0..20).filter(|_| bucket.take_by_rarity(at_ns, is_rare)).count();
        let turns = [(0, false), (0, true), (25, false), (25, true), (1000, true)];
        assert_eq!(turns.map(&mut taken), [4, 4, 0, 2, 8]);
    }
}
