//! Arithmetic that a damaged journal cannot overflow or divide by zero.

/// In the year 2116. A later record is damage, and would overflow sums of times.
pub(crate) const LAST_TIME_NS: u64 = 1 << 62;

/// `part` of `whole`, which is unknown when there is no whole.
pub(crate) fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// A sum that a damaged journal cannot overflow.
pub fn total(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

/// Adds to a sum of the values that were measured.
pub(crate) fn add_measured(sum: &mut Option<u64>, more: Option<u64>) {
    *sum = [*sum, more].into_iter().flatten().reduce(u64::saturating_add);
}
