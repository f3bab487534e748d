//! A level of memory over time, in bounded room: the older the past, the coarser it is kept.

use std::collections::BTreeMap;

/// Neighbours merge while together they span at most this fraction of their age. So any stretch that
/// ends now can be cut into 40 slices, and a month takes about a thousand buckets.
const AGE_PER_WIDTH: u64 = 48;
/// Merging waits for this many new buckets, which spreads its cost.
const SLACK: usize = 64;

/// Each reading holds until the next.
#[derive(Debug, Default)]
pub(crate) struct Curve {
    buckets: Vec<Bucket>,
    last_ns: u64,
    merge_at: usize,
}

/// Lasts until the next one starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Bucket {
    pub start_ns: u64,
    pub low: u64,
    pub high: u64,
}

impl Curve {
    pub fn add(&mut self, at_ns: u64, bytes: u64) {
        self.add_range(at_ns, bytes, bytes);
    }

    /// A reading that is not the newest is ignored, as a repeated standing record must be.
    pub fn add_range(&mut self, at_ns: u64, low: u64, high: u64) {
        if at_ns <= self.last_ns {
            return;
        }
        self.last_ns = at_ns;
        if self.buckets.last().is_some_and(|last| (last.low, last.high) == (low, high)) {
            return;
        }
        if self.buckets.len() >= self.merge_at {
            self.merge(at_ns);
            self.merge_at = self.buckets.len() + SLACK;
        }
        self.buckets.push(Bucket { start_ns: at_ns, low, high });
    }

    /// The same for a reading that brings word of a new peak, which is over and does not hold.
    pub fn add_after_peak(&mut self, at_ns: u64, low: u64, high: u64, peak: u64) {
        self.add_range(at_ns, low, peak.max(high));
        self.add_range(at_ns.saturating_add(1), low, high);
    }

    fn merge(&mut self, now_ns: u64) {
        let mut kept = 0;
        for at in 0..self.buckets.len() {
            let bucket = self.buckets[at];
            let end_ns = self.buckets.get(at + 1).map_or(now_ns, |next| next.start_ns);
            match self.buckets[..kept].last_mut() {
                Some(last) if end_ns - last.start_ns <= (now_ns - end_ns) / AGE_PER_WIDTH => {
                    (last.low, last.high) = (last.low.min(bucket.low), last.high.max(bucket.high));
                }
                _ => {
                    self.buckets[kept] = bucket;
                    kept += 1;
                }
            }
        }
        self.buckets.truncate(kept);
    }

    pub fn first_ns(&self) -> Option<u64> {
        self.buckets.first().map(|bucket| bucket.start_ns)
    }

    /// When it was last read.
    pub fn last_ns(&self) -> u64 {
        self.last_ns
    }

    /// Those that overlap `from_ns..to_ns`.
    pub fn buckets(&self, from_ns: u64, to_ns: u64) -> &[Bucket] {
        let first =
            self.buckets.partition_point(|bucket| bucket.start_ns <= from_ns).saturating_sub(1);
        let end = self.buckets.partition_point(|bucket| bucket.start_ns < to_ns);
        &self.buckets[first.min(end)..end]
    }

    pub fn floor(&self, from_ns: u64, to_ns: u64) -> Option<u64> {
        self.buckets(from_ns, to_ns).iter().map(|bucket| bucket.low).min()
    }

    pub fn ceiling(&self, from_ns: u64, to_ns: u64) -> Option<u64> {
        self.buckets(from_ns, to_ns).iter().map(|bucket| bucket.high).max()
    }

    /// By how much the level at `to_ns` is above that at `from_ns`, or else above the first one.
    pub fn gain(&self, from_ns: u64, to_ns: u64) -> u64 {
        match self.buckets(from_ns, to_ns) {
            [first, .., last] => last.high.saturating_sub(first.high),
            _ => 0,
        }
    }
}

/// A curve for each of the first `LIMIT` keys.
#[derive(Debug)]
pub(crate) struct Curves<K, const LIMIT: usize = 64>(BTreeMap<K, Curve>);

impl<K, const LIMIT: usize> Default for Curves<K, LIMIT> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Copy, const LIMIT: usize> Curves<K, LIMIT> {
    pub fn entry(&mut self, key: K) -> Option<&mut Curve> {
        (self.0.len() < LIMIT || self.0.contains_key(&key)).then(|| self.0.entry(key).or_default())
    }

    pub fn get(&self, key: K) -> Option<&Curve> {
        self.0.get(&key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (K, &Curve)> {
        self.0.iter().map(|(&key, curve)| (key, curve))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// `from_ns..to_ns` in equal parts.
pub(crate) fn slices(from_ns: u64, to_ns: u64, count: usize) -> impl Iterator<Item = (u64, u64)> {
    let width_ns = to_ns.saturating_sub(from_ns) / count as u64;
    (0..count as u64).map(move |n| (from_ns + n * width_ns, from_ns + (n + 1) * width_ns))
}

#[cfg(test)]
mod tests {

    use observer_model::SECOND_NS;

    use super::*;

    #[test]
    fn a_month_fits_and_keeps_its_extremes_and_its_last_minute() {
        let (mut curve, seconds) = (Curve::default(), 30 * 86_400);
        let mut second = 1;
        while second <= seconds {
            curve.add(second * SECOND_NS, if second == 5001 { 1 } else { 10 + second });
            second += if second < seconds - 86_400 { 20 } else { 1 };
        }
        assert!(curve.buckets.len() < 1100, "{}", curve.buckets.len());
        assert_eq!(curve.floor(0, u64::MAX), Some(1));
        assert_eq!(curve.ceiling(0, u64::MAX), Some(10 + seconds));
        assert_eq!(curve.floor((seconds - 60) * SECOND_NS, u64::MAX), Some(10 + seconds - 60));
    }

    #[test]
    fn a_reading_holds_until_the_next_and_a_repeated_one_is_ignored() {
        let mut curve = Curve::default();
        for (at_ns, bytes) in [(10, 5), (90, 7), (10, 5)] {
            curve.add(at_ns, bytes);
        }
        let floors = [(0, 10), (40, 50), (95, 99)].map(|(from, to)| curve.floor(from, to));
        assert_eq!(floors, [None, Some(5), Some(7)]);
    }
}
