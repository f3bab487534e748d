//! From the system's counters to counts since observation began.

use std::collections::BTreeMap;

/// A counter that never goes back, even when the system's counter under it is reset.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RebasedCounter {
    last: Option<u64>,
    total: u64,
}

impl RebasedCounter {
    /// For something that began during observation. The default counts from its first reading.
    pub const FROM_ZERO: Self = Self { last: Some(0), total: 0 };

    /// Takes a reading, and returns the growth since the one before.
    pub fn step(&mut self, reading: u64) -> u64 {
        let last = self.last.replace(reading).unwrap_or(reading);
        let growth = reading.checked_sub(last).unwrap_or(reading);
        self.total = self.total.saturating_add(growth);
        growth
    }

    /// Takes a reading, if there is one, and returns the total.
    pub fn advance(&mut self, reading: Option<u64>) -> Option<u64> {
        self.step(reading?);
        Some(self.total)
    }

    pub fn total(self) -> u64 {
        self.total
    }
}

/// Counters by name, each from its first reading.
#[derive(Default)]
pub(super) struct RebasedCounters(BTreeMap<&'static str, RebasedCounter>);

impl RebasedCounters {
    pub fn advance(&mut self, name: &'static str, reading: Option<u64>) -> Option<u64> {
        self.0.entry(name).or_default().advance(reading)
    }

    /// As [`Self::advance`], for a counter in some larger unit.
    pub fn scaled(&mut self, name: &'static str, reading: Option<u64>, unit: u64) -> Option<u64> {
        Some(self.advance(name, reading)?.saturating_mul(unit))
    }

    pub fn any_moved(&self) -> bool {
        self.0.values().any(|counter| counter.total > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_survives_a_missed_reading_and_a_reset() {
        let mut counter = RebasedCounter::default();
        let totals = [Some(100), Some(130), None, Some(150), Some(5)]
            .map(|reading| counter.advance(reading));
        assert_eq!(totals, [Some(0), Some(30), None, Some(50), Some(55)]);
    }
}
