//! Time by line of code.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use crate::summary::TimeShare;

/// How many lines are kept. Twice as many may gather, so that a newcomer has time to gain weight.
const KEPT: usize = 32;
const LISTED: usize = 10;

/// In all, and asleep.
pub(super) type SplitTime = (u64, u64);

pub(super) fn add_time(sum: &mut SplitTime, time: SplitTime) {
    *sum = (sum.0.saturating_add(time.0), sum.1.saturating_add(time.1));
}

#[derive(Clone, Debug, Default)]
pub(super) struct LineTimes {
    lines: BTreeMap<Arc<str>, SplitTime>,
    /// With the lines that were dropped.
    total_ns: u64,
}

impl LineTimes {
    pub fn add(&mut self, line: &Arc<str>, time: SplitTime) {
        self.total_ns = self.total_ns.saturating_add(time.0);
        add_time(self.lines.entry(line.clone()).or_default(), time);
        if self.lines.len() > 2 * KEPT {
            self.lines = heaviest_first(std::mem::take(&mut self.lines)).take(KEPT).collect();
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (line, &time) in &other.lines {
            self.add(line, time);
        }
    }

    pub fn shares(&self) -> Vec<TimeShare> {
        shares(self.lines.clone(), self.total_ns)
    }
}

fn heaviest_first<K>(times: BTreeMap<K, SplitTime>) -> impl Iterator<Item = (K, SplitTime)> {
    let mut all = Vec::from_iter(times);
    all.sort_by_key(|(_, time)| Reverse(time.0));
    all.into_iter()
}

/// The largest, as shares of `total_ns`.
pub(super) fn shares(times: BTreeMap<Arc<str>, SplitTime>, total_ns: u64) -> Vec<TimeShare> {
    let share = |ns: u64| (ns as f64 / total_ns.max(1) as f64 * 1e4).round() / 1e4;
    let entry = |(name, (all_ns, asleep_ns)): (Arc<str>, SplitTime)| TimeShare {
        name: name.to_string(),
        share: share(all_ns),
        asleep_share: share(asleep_ns),
    };
    heaviest_first(times).take(LISTED).map(entry).collect()
}
