//! The mean and peak of a reading that is written when it changes, and seldom otherwise.

use observer_model::SECOND_NS;

use crate::summary::MeanAndPeak;

/// Sources repeat an unchanged value well within this, so a longer silence is a source that hung.
const LONGEST_HOLD_NS: u64 = 30 * SECOND_NS;

#[derive(Clone, Debug, Default)]
pub(crate) struct TimeWeightedGauge {
    /// The value that holds now, and since when.
    held: Option<(u64, f64)>,
    measured_ns: f64,
    integral: f64,
    peak: Option<f64>,
}

impl TimeWeightedGauge {
    /// `None` ends the last value, and begins a stretch that does not count.
    pub fn add(&mut self, at_ns: u64, reading: Option<f64>) {
        if let Some((since_ns, value)) = self.held {
            let held_ns = at_ns.saturating_sub(since_ns).min(LONGEST_HOLD_NS) as f64;
            self.measured_ns += held_ns;
            self.integral += value * held_ns;
        }
        self.held = reading.map(|value| (at_ns, value));
        self.peak = [self.peak, reading].into_iter().flatten().reduce(f64::max);
    }

    pub fn level(&self) -> Option<MeanAndPeak> {
        let peak = self.peak?;
        let mean = if self.measured_ns > 0.0 { self.integral / self.measured_ns } else { peak };
        Some(MeanAndPeak { mean, peak })
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    fn mean(readings: &[(u64, Option<f64>)]) -> Option<f64> {
        let mut gauge = TimeWeightedGauge::default();
        for &(second, value) in readings {
            gauge.add(second * SECOND_NS, value);
        }
        gauge.level().map(|level| level.mean)
    }

    #[test]
    fn a_value_weighs_as_long_as_it_held() {
        assert_eq!(mean(&[(0, Some(100.0)), (9, Some(0.0)), (10, Some(0.0))]), Some(90.0));
        assert_eq!(mean(&[(0, Some(7.0))]), Some(7.0));
    }

    #[test]
    fn time_without_a_reading_does_not_count() {
        assert_eq!(mean(&[(0, Some(8.0)), (1, None), (20, Some(4.0)), (21, None)]), Some(6.0));
        assert_eq!(mean(&[(0, Some(8.0)), (9000, Some(4.0)), (9030, None)]), Some(6.0));
        assert_eq!(mean(&[(0, None), (1, None)]), None);
    }
}
