//! A figure and its spread.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
    pub samples: usize,
    /// Whether `low` and `high` are a 95% confidence interval, and not just the range.
    pub confident: bool,
}

impl Estimate {
    pub fn single(value: f64) -> Self {
        Self::mean([value])
    }

    /// For costs that come in rare lumps, which a median would leave out.
    pub fn mean(samples: impl IntoIterator<Item = f64>) -> Self {
        let all = sorted(samples);
        let value = all.iter().sum::<f64>() / all.len() as f64;
        let (samples, n) = (all.len(), all.len() as f64);
        if samples < 16 {
            return Self { value, low: all[0], high: all[samples - 1], samples, confident: false };
        }
        let variance = all.iter().map(|sample| (sample - value).powi(2)).sum::<f64>() / (n - 1.0);
        // Student's t for 16 samples, which errs on the wide side for more.
        let margin = 2.13 * (variance / n).sqrt();
        Self { value, low: value - margin, high: value + margin, samples, confident: true }
    }

    /// The interval is the sign test's, which assumes nothing about the shape of the noise.
    pub fn median(samples: impl IntoIterator<Item = f64>) -> Self {
        let all = sorted(samples);
        let n = all.len();
        // `rank` grows while at most that many samples fall below the median in 2.5% of runs.
        let mut chance = 0.5_f64.powi(n as i32);
        let (mut rank, mut tail) = (0, chance);
        while tail <= 0.025 {
            chance *= (n - rank) as f64 / (rank + 1) as f64;
            (rank, tail) = (rank + 1, tail + chance);
        }
        let outside = rank.saturating_sub(1);
        let value = (all[(n - 1) / 2] + all[n / 2]) / 2.0;
        Self {
            value,
            low: all[outside],
            high: all[n - 1 - outside],
            samples: n,
            confident: rank > 0,
        }
    }
}

fn sorted(samples: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut all: Vec<f64> = samples.into_iter().collect();
    all.sort_by(f64::total_cmp);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_of_a_median_has_the_ranks_of_the_sign_test() {
        let of = |n: u32| {
            let median = Estimate::median((1..=n).rev().map(f64::from));
            (median.low, median.value, median.high, median.confident)
        };
        assert_eq!(of(5), (1.0, 3.0, 5.0, false));
        assert_eq!(of(6), (1.0, 3.5, 6.0, true));
        assert_eq!(of(20), (6.0, 10.5, 15.0, true));
        assert_eq!(of(100), (40.0, 50.5, 61.0, true));
    }
}
