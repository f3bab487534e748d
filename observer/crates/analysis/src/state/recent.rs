//! The last half minute of a reading.

use std::collections::VecDeque;

use observer_model::SECOND_NS;

/// Several steps of a slow training loop.
const WINDOW_NS: u64 = 30 * SECOND_NS;
/// Readings within one such step replace each other, so at most 121 are kept.
const STEP_NS: u64 = SECOND_NS / 4;

#[derive(Debug)]
pub(crate) struct RecentReadings<T>(VecDeque<(u64, T)>);

impl<T> Default for RecentReadings<T> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T: Copy> RecentReadings<T> {
    /// A reading that is older than the latest is left out.
    pub fn add(&mut self, at_ns: u64, value: T) {
        match self.0.back() {
            Some(&(last_ns, _)) if at_ns < last_ns => return,
            Some(&(last_ns, _)) if at_ns / STEP_NS == last_ns / STEP_NS => _ = self.0.pop_back(),
            _ => {}
        }
        self.0.push_back((at_ns, value));
        while self.0.front().is_some_and(|&(first_ns, _)| at_ns - first_ns > WINDOW_NS) {
            self.0.pop_front();
        }
    }

    pub fn latest(&self) -> Option<T> {
        self.0.back().map(|&(_, value)| value)
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (u64, T)> {
        self.0.iter().copied()
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn an_hour_of_readings_leaves_the_last_half_minute() {
        let mut recent = RecentReadings::default();
        for tick in 0..=360_000 {
            recent.add(tick * SECOND_NS / 100, tick);
        }
        recent.add(0, 0);
        assert_eq!((recent.iter().count(), recent.latest()), (121, Some(360_000)));
        assert!(recent.iter().all(|(at_ns, _)| at_ns >= 3570 * SECOND_NS));
    }
}
