//! Filling in the calls that were made between windows.

use observer_ebpf::Group;

use super::reading::{FIGURES, Reading, figures_of};

/// Past this share, the rate without probes is a small difference of large numbers, and mostly noise.
const MAX_PROBE_SHARE: f64 = 0.8;

/// The part of the time that the busiest thread spent outside the chosen groups' probes.
pub(super) fn own_share(start: &Reading, end: &Reading, chosen: impl Fn(Group) -> bool) -> f64 {
    1.0 - MAX_PROBE_SHARE.min(end.spent_since(start, chosen) / end.running_ns_since(start).max(1.0))
}

/// Calls per nanosecond.
#[derive(Clone, Copy)]
pub(super) struct Rates([f64; FIGURES]);

impl Rates {
    /// A thread makes no progress while it is in a probe, so that time is left out: between windows
    /// it runs that much faster.
    pub fn between(start: &Reading, end: &Reading, detachable: impl Fn(Group) -> bool) -> Self {
        let own_ns = end.running_ns_since(start).max(1.0) * own_share(start, end, detachable);
        Self(std::array::from_fn(|figure| end.counted_since(start, figure) / own_ns))
    }
}

/// Where a group was last watched, and how fast it was being called.
#[derive(Clone, Copy)]
pub(super) struct LastSeen {
    pub reading: Reading,
    pub rates: Rates,
    /// The next window is far off, so the calls are taken to go on at these rates until then.
    pub carries_on: bool,
}

#[derive(Clone, Default)]
pub(super) struct Unseen {
    figures: [f64; FIGURES],
    pub time_ns: [f64; Group::COUNT],
}

impl Unseen {
    /// Joins the rate last seen to the one seen next, by a straight line unless it carries on. Calls
    /// that were counted meanwhile, as the probes came and went, are part of that.
    pub fn bridge(&mut self, group: Group, last: &LastSeen, resumed: &Reading, rates: &Rates) {
        self.time_ns[group as usize] += resumed.ns_since(&last.reading).max(1.0);
        let span_ns = resumed.running_ns_since(&last.reading);
        let rates = if last.carries_on { &last.rates } else { rates };
        for figure in figures_of(group) {
            let made = (last.rates.0[figure] + rates.0[figure]) / 2.0 * span_ns;
            self.figures[figure] += made - resumed.counted_since(&last.reading, figure);
        }
    }

    pub fn added_to(&self, reading: &Reading) -> [u64; FIGURES] {
        std::array::from_fn(|it| {
            reading.figures[it].saturating_add(self.figures[it].round() as u64)
        })
    }
}
