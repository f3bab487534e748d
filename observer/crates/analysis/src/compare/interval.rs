//! How large a difference is, and how far it can be off.

/// Student's t that is exceeded once in 400 times, by its degrees of freedom. That is strict,
/// because a comparison has several measures.
const T: [(usize, f64); 14] = [
    (1, 127.3),
    (2, 14.09),
    (3, 7.453),
    (4, 5.598),
    (5, 4.773),
    (6, 4.317),
    (7, 4.029),
    (8, 3.833),
    (10, 3.581),
    (12, 3.428),
    (15, 3.286),
    (20, 3.153),
    (30, 3.030),
    (60, 2.915),
];
/// One pair in this many is trimmed at each end, so that a disturbed run does not decide. That
/// begins once it trims two.
const TRIMMED: usize = 5;

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    pub difference: f64,
    pub margin: f64,
}

/// Of B less A, from at least two pairs of runs: Tukey and McLaughlin's interval of a trimmed mean.
pub(super) fn paired(mut differences: Vec<f64>) -> Estimate {
    differences.sort_by(f64::total_cmp);
    let count = differences.len();
    let cut = if count >= 2 * TRIMMED { count / TRIMMED } else { 0 };
    let kept = &differences[cut..count - cut];
    let held: Vec<_> =
        differences.iter().map(|value| value.max(kept[0]).min(kept[kept.len() - 1])).collect();
    let error = variance_of_mean(&held).sqrt() * count as f64 / kept.len() as f64;
    Estimate { difference: mean(kept), margin: t(kept.len() - 1) * error }
}

/// The same from at least two runs of each side, which were not made in pairs: Welch's interval.
pub(super) fn unpaired(a: &[f64], b: &[f64]) -> Estimate {
    let sides = [a, b].map(|side| (variance_of_mean(side), side.len() as f64 - 1.0));
    let variance = sides[0].0 + sides[1].0;
    let freedom =
        variance.powi(2) / sides.iter().map(|(own, freedom)| own.powi(2) / freedom).sum::<f64>();
    Estimate { difference: mean(b) - mean(a), margin: t(freedom as usize) * variance.sqrt() }
}

fn t(freedom: usize) -> f64 {
    T.iter().rfind(|row| row.0 <= freedom).unwrap_or(&T[0]).1
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn variance_of_mean(values: &[f64]) -> f64 {
    let (mean, count) = (mean(values), values.len() as f64);
    values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0) / count
}
