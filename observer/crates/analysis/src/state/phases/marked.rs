//! The phases that the job marked, summed by name.

use std::collections::{BTreeMap, BTreeSet};

use observer_model::Phase;
use observer_model::text::clipped;

use super::change::TimeSpan;
use super::stopwatch::Stopwatch;
use super::tally::PhaseTally;
use crate::numbers::LAST_TIME_NS;

/// Thirty names in each of eight ranks. Further names are summed as [`OTHERS`].
const ENTRIES: usize = 256;
pub(super) const OTHERS: &str = "(other names)";
/// Occurrences that are open at once, and ended ones whose ids are remembered.
const OCCURRENCES: usize = 1024;
/// Boundaries that are remembered: more than a burst of snapshots.
const BOUNDARIES: usize = 256;
/// Counters that were read this soon after a marker are those of its boundary.
const SNAPSHOT_NS: u64 = 30_000_000;
/// The snapshot for a marker has been taken by then, also on a loaded machine.
const LATEST_SNAPSHOT_NS: u64 = 100_000_000;

#[derive(Clone, Debug, Default)]
pub(super) struct MarkedPhase {
    pub name: String,
    /// By its place in the list, which is before this one's.
    pub parent: Option<usize>,
    pub rank: Option<u32>,
    pub count: u64,
    /// Of its starts and ends, those at which no counters were read.
    pub unsampled: u64,
    pub stopwatch: Stopwatch,
    pub tally: PhaseTally,
}

#[derive(Clone, Debug, Default)]
pub(super) struct MarkedPhases {
    pub entries: Vec<MarkedPhase>,
    /// Each open occurrence's entry, by id.
    open: BTreeMap<u64, usize>,
    ended: BTreeSet<u64>,
    /// Every id that was forgotten is below this.
    forgotten_below: u64,
    /// By the time at which the marker was read.
    boundaries: BTreeMap<u64, Boundary>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Boundary {
    at_ns: u64,
    is_sampled: bool,
}

impl MarkedPhases {
    pub fn push(&mut self, read_ns: u64, phase: &Phase) {
        let at_ns = phase.end_ns.unwrap_or(phase.start_ns);
        if at_ns.max(phase.start_ns) > LAST_TIME_NS {
            return;
        }
        if !self.open.contains_key(&phase.id) {
            let is_known = phase.id < self.forgotten_below || self.ended.contains(&phase.id);
            if is_known || self.open.len() >= OCCURRENCES {
                return;
            }
            let place = self.place_of(phase);
            self.entries[place].count += 1;
            self.entries[place].unsampled += u64::from(!phase.sampled);
            self.entries[place].stopwatch.start(phase.start_ns);
            self.open.insert(phase.id, place);
        } else if phase.end_ns.is_none() {
            return;
        }
        if phase.end_ns.is_some()
            && let Some(place) = self.open.remove(&phase.id)
        {
            self.entries[place].stopwatch.stop(at_ns);
            self.entries[place].unsampled += u64::from(!phase.sampled);
            self.ended.insert(phase.id);
            if self.ended.len() > OCCURRENCES {
                self.forgotten_below = self.ended.pop_first().map_or(0, |id| id.saturating_add(1));
            }
        }
        let boundary = self.boundaries.entry(read_ns).or_default();
        boundary.at_ns = at_ns.min(read_ns).max(boundary.at_ns);
        boundary.is_sampled |= phase.sampled;
        if self.boundaries.len() > BOUNDARIES {
            self.boundaries.pop_first();
        }
    }

    fn place_of(&mut self, phase: &Phase) -> usize {
        let parent = phase.parent.and_then(|id| self.open.get(&id).copied());
        let (name, rank) = (clipped(&phase.name), phase.rank);
        let is_it = |marked: &MarkedPhase| {
            (marked.parent, marked.rank) == (parent, rank) && marked.name == name
        };
        self.entries.iter().position(is_it).unwrap_or_else(|| {
            if self.entries.len() < ENTRIES {
                self.entries.push(MarkedPhase { name, parent, rank, ..MarkedPhase::default() });
            } else if self.entries.len() == ENTRIES {
                self.entries.push(MarkedPhase { name: OTHERS.into(), ..MarkedPhase::default() });
            }
            self.entries.len() - 1
        })
    }

    /// A moment inside the phases that this rank, or the whole job, has open now.
    pub fn now_open(&self, rank: Option<u32>) -> Option<TimeSpan> {
        let own =
            self.entries.iter().filter(|phase| phase.rank.zip(rank).is_none_or(|(a, b)| a == b));
        own.map(|phase| phase.stopwatch.last_ns())
            .max()
            .map(|at_ns| TimeSpan::between(at_ns, at_ns + 1))
    }

    pub fn is_cut(&self) -> bool {
        self.entries.len() > ENTRIES
    }

    /// Moves the ends of a span to the boundaries that they stand for.
    pub fn sharpen(&self, span: TimeSpan) -> TimeSpan {
        let Some(least_ns) = span.least_ns else { return span };
        let latest = |by_ns| self.boundaries.range(..=by_ns).next_back();
        let snapped = |at_ns: u64| {
            let near = latest(at_ns).filter(|(read_ns, _)| at_ns - *read_ns <= SNAPSHOT_NS);
            let is_recent = |boundary_ns: &u64| at_ns - boundary_ns <= LATEST_SNAPSHOT_NS;
            near.map(|boundary| boundary.1.at_ns).filter(is_recent).unwrap_or(at_ns)
        };
        let earlier = self.boundaries.range(..=span.to_ns.saturating_sub(LATEST_SNAPSHOT_NS)).rev();
        let mut within = earlier.take_while(|boundary| *boundary.0 > span.from_ns);
        let unchanged_ns =
            within.find(|boundary| boundary.1.is_sampled).map_or(0, |boundary| *boundary.0);
        // A wait is counted when it ends, and one that is too long for that began earlier.
        let fits = |ns: &u64| *ns > span.from_ns && least_ns <= (span.to_ns - ns).saturating_mul(2);
        let from_ns = Some(unchanged_ns).filter(fits).unwrap_or(span.from_ns);
        let (from_ns, to_ns) = (snapped(from_ns), snapped(span.to_ns));
        if from_ns < to_ns { TimeSpan::between(from_ns, to_ns) } else { span }
    }
}
