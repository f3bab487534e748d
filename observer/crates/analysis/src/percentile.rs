//! Percentiles and medians.
//!
//! There are two definitions, and reports need both. [`interpolated`] is the one that Stormlog and
//! NumPy use, so request latencies can be checked against theirs. [`nearest_rank`] always gives one
//! of the values, which is all that a histogram can give. [`median`] and [`lower_median`] are the
//! same two at one half, for plain lists.

use std::cmp::Ordering;

/// The point `share` of the way through `count` sorted values, on the line between the two nearest.
/// `value_at` gives the value at a position. It is infinite if either of the two is.
pub(crate) fn interpolated(
    count: usize,
    share: f64,
    value_at: impl Fn(usize) -> f64,
) -> Option<f64> {
    let position = share * count.checked_sub(1)? as f64;
    let high = value_at(position.ceil() as usize);
    if high == f64::INFINITY {
        return Some(high);
    }
    let low = value_at(position as usize);
    Some(low + (high - low) * position.fract())
}

/// The lowest value at or below which `share` of the weight lies. Each pair is a value and its weight.
pub(crate) fn nearest_rank(
    weighted: impl IntoIterator<Item = (f64, f64)>,
    share: f64,
) -> Option<f64> {
    let mut weighted = Vec::from_iter(weighted);
    weighted.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut weight_left = share * weighted.iter().map(|&(_, weight)| weight).sum::<f64>();
    for (value, weight) in weighted {
        weight_left -= weight;
        if weight_left <= 0.0 {
            return Some(value);
        }
    }
    None
}

/// The middle value, or the mean of the two middle ones. It is NaN if there are none.
pub(crate) fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    match sorted.len() {
        0 => f64::NAN,
        count => sorted[(count - 1) / 2].midpoint(sorted[count / 2]),
    }
}

/// The middle value, or the lower of the two middle ones.
pub(crate) fn lower_median<T: Copy + PartialOrd>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = Vec::from_iter(values);
    let middle = values.len().checked_sub(1)? / 2;
    let order = |a: &T, b: &T| a.partial_cmp(b).unwrap_or(Ordering::Equal);
    Some(*values.select_nth_unstable_by(middle, order).1)
}

#[cfg(test)]
mod tests {

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_interpolation_gives_a_value_between_two_others() {
        let values = [1.0, 2.0, 4.0, 8.0];
        assert_eq!(interpolated(4, 0.75, |position| values[position]), Some(5.0));
        assert_eq!(nearest_rank(values.map(|value| (value, 1.0)), 0.75), Some(4.0));
        assert_eq!(nearest_rank([(8.0, 7.0), (1.0, 3.0)], 0.5), Some(8.0));
    }

    #[test]
    fn no_values_have_no_percentile() {
        assert_eq!((interpolated(0, 0.5, |_| 1.0), nearest_rank([], 0.5)), (None, None));
        assert!(median(&[]).is_nan() && lower_median::<u64>([]).is_none());
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(200))]

        #[test]
        fn each_median_is_its_percentile_at_one_half(numbers in prop::collection::vec(any::<u16>(), 1..40)) {
            let mut values = Vec::from_iter(numbers.into_iter().map(f64::from));
            let weighted = values.iter().map(|&value| (value, 1.0));
            prop_assert_eq!(lower_median(values.clone()), nearest_rank(weighted, 0.5));
            let middle = median(&values);
            values.sort_by(f64::total_cmp);
            prop_assert_eq!(Some(middle), interpolated(values.len(), 0.5, |position| values[position]));
        }
    }
}
