//! From the counters of single processes to the rates of ranks.
//!
//! A counter is read once a period, and written only if it has moved. So what a record adds is drawn
//! over the time since the reading before it, and never over the silence before that.

use std::collections::BTreeMap;
use std::ops::Range;

use observer_model::{Gap, SECOND_NS};

use super::grid::{Grid, TrackCell};
use super::signal::{TrackOwner, TrackSignal};

/// A time is drawn once no more can come for it: this many of its counters' periods later.
const OPEN_PERIODS: u64 = 3;
/// Rates change only at multiples of this, so that processes that are read together add up.
const STEP_NS: u64 = SECOND_NS / 10;
/// Rates are summed as whole numbers of this part of one a second, so that they return to 0 exactly.
const PARTS: i128 = 1_000_000;
/// With this many processes, procfs may be read less often than once a period.
const CROWD: usize = 64;

type SeriesKey = (TrackSignal, TrackOwner);

/// One process's total of one signal.
#[derive(Clone, Copy, Debug)]
pub(super) struct RateCounter {
    /// When it was last known not to have moved further.
    read_ns: u64,
    /// An estimate can be revised down, and then has to pass its old figure.
    highest: u64,
    last: Option<CounterRise>,
    /// The rate that it counts in. A process's rank can become known late.
    key: Option<SeriesKey>,
}

#[derive(Clone, Copy, Debug)]
struct CounterRise {
    from_ns: u64,
    to_ns: u64,
    amount: u64,
}

impl RateCounter {
    pub fn new(at_ns: u64) -> Self {
        Self { read_ns: at_ns, highest: 0, last: None, key: None }
    }
}

#[derive(Clone, Debug)]
pub(super) struct RateSeries {
    origin_ns: u64,
    /// How often counters are read.
    period_ns: u64,
    /// The first step that has not been drawn.
    next: u64,
    /// What each step adds to each rate, and to the number of its counters.
    changes: BTreeMap<(u64, SeriesKey), (i128, i32)>,
    /// The sums of the changes that have been drawn.
    drawn: BTreeMap<SeriesKey, (i128, i32)>,
    /// The latest time in which nothing was read.
    unseen_ns: Range<u64>,
    /// Of the processes whose CPU time is counted: how many, and the last two rounds of readings.
    processes: usize,
    rounds_ns: [u64; 2],
}

impl RateSeries {
    pub fn new(origin_ns: u64, interval_ns: u64) -> Self {
        let (next, changes, drawn, unseen_ns, processes, rounds_ns) = Default::default();
        let period_ns = interval_ns.max(SECOND_NS);
        Self { origin_ns, period_ns, next, changes, drawn, unseen_ns, processes, rounds_ns }
    }

    /// The nearest.
    fn step(&self, at_ns: u64) -> u64 {
        (at_ns.saturating_sub(self.origin_ns) + STEP_NS / 2) / STEP_NS
    }

    pub fn count(&mut self, key: SeriesKey, counter: &mut RateCounter, at_ns: u64, total: u64) {
        if counter.key != Some(key) {
            self.end(*counter, at_ns);
            (counter.key, counter.last) = (Some(key), None);
            self.change(self.step(counter.read_ns), key, (0, 1));
            self.processes += usize::from(key.0 == TrackSignal::Cpu);
        }
        if key.0 == TrackSignal::Cpu && at_ns > self.rounds_ns[1] + self.period_ns / 2 {
            self.rounds_ns = [self.rounds_ns[1], at_ns];
        }
        // The lower of two sources tells nothing.
        let Some(amount) = total.checked_sub(counter.highest) else { return };
        let to_ns = at_ns.max(counter.read_ns);
        let mut rise =
            CounterRise { from_ns: self.last_reading(key, counter.read_ns, to_ns), to_ns, amount };
        (counter.read_ns, counter.highest) = (to_ns, total);
        if amount == 0 {
            return;
        }
        if let Some(last) = counter.last.filter(|last| self.belong_together(last, &rise)) {
            self.add(key, last, -1);
            rise = CounterRise { from_ns: last.from_ns, to_ns, amount: last.amount + amount };
        }
        self.add(key, rise, 1);
        counter.last = Some(rise);
    }

    /// When the counter was read before `at_ns`, given when it was last written.
    fn last_reading(&self, key: SeriesKey, written_ns: u64, at_ns: u64) -> u64 {
        let due_ns = at_ns.saturating_sub(self.period_ns);
        if at_ns - written_ns <= self.period_ns * 3 / 2 {
            written_ns
        } else if due_ns < self.unseen_ns.end && at_ns > self.unseen_ns.start {
            written_ns.max(due_ns.min(self.unseen_ns.start))
        } else if key.0 == TrackSignal::Cpu && self.processes >= CROWD {
            written_ns.max(due_ns.min(self.rounds_ns[0]))
        } else {
            due_ns
        }
    }

    /// Two sources, or the boundary of a phase, can give readings so close that a rate is noise.
    fn belong_together(&self, last: &CounterRise, next: &CounterRise) -> bool {
        let is_short = |rise: &CounterRise| rise.to_ns - rise.from_ns < self.period_ns / 2;
        last.to_ns == next.from_ns
            && (is_short(last) || is_short(next))
            && next.to_ns - last.from_ns <= self.period_ns * 3 / 2
            && self.step(last.from_ns) >= self.next
    }

    fn add(
        &mut self,
        key: SeriesKey,
        CounterRise { from_ns, to_ns, amount }: CounterRise,
        sign: i128,
    ) {
        let per_second = i128::from(amount) * PARTS * i128::from(SECOND_NS);
        let rate = sign * (per_second / i128::from(STEP_NS.max(to_ns - from_ns)));
        let first = self.step(from_ns);
        self.change(first, key, (rate, 0));
        self.change(self.step(to_ns).max(first + 1), key, (-rate, 0));
    }

    fn change(&mut self, step: u64, key: SeriesKey, (rate, counters): (i128, i32)) {
        let sum = self.changes.entry((step.max(self.next), key)).or_default();
        *sum = (sum.0 + rate, sum.1 + counters);
    }

    /// For a process that has ended.
    pub fn end(&mut self, counter: RateCounter, at_ns: u64) {
        if let Some(key) = counter.key {
            self.change(self.step(at_ns), key, (0, -1));
            self.processes -= usize::from(key.0 == TrackSignal::Cpu);
        }
    }

    /// The totals that follow it may have grown at any time in it.
    pub fn note_gap(&mut self, gap: &Gap) {
        self.unseen_ns = gap.start_ns..gap.end_ns.unwrap_or(u64::MAX);
    }

    pub fn advance(&mut self, now_ns: u64, grid: &mut Grid) {
        self.draw(self.step(now_ns.saturating_sub(OPEN_PERIODS * self.period_ns)), grid);
    }

    /// A counter that goes on may be a period behind, so its last silence is not drawn as 0.
    pub fn finish(&mut self, end_ns: u64, grid: &mut Grid) {
        self.draw(self.step(end_ns.saturating_sub(self.period_ns)), grid);
        for (_, counters) in self.drawn.values_mut().chain(self.changes.values_mut()) {
            *counters = 0;
        }
        for key in Vec::from_iter(self.drawn.keys().copied()) {
            self.change(self.next, key, (0, 0));
        }
        self.draw_until(u64::MAX, end_ns, grid);
    }

    fn draw(&mut self, end: u64, grid: &mut Grid) {
        self.draw_until(end, u64::MAX, grid);
    }

    fn draw_until(&mut self, end: u64, last_ns: u64, grid: &mut Grid) {
        while let Some(entry) = self.changes.first_entry().filter(|change| change.key().0 < end) {
            let ((step, key), (rate, counters)) = entry.remove_entry();
            let at_ns = last_ns.min(self.origin_ns + step * STEP_NS);
            let sum = self.drawn.entry(key).or_default();
            *sum = (sum.0 + rate, sum.1 + counters);
            // Time is counted in nanoseconds, and drawn in cores.
            let unit =
                if matches!(key.0, TrackSignal::Cpu | TrackSignal::SyncWait) { 1e9 } else { 1.0 };
            if *sum == (0, 0) {
                self.drawn.remove(&key);
                grid.release(key, at_ns);
            } else {
                grid.put(key, at_ns, TrackCell::GAP, sum.0 as f64 / PARTS as f64 / unit, u64::MAX);
            }
        }
        self.next = self.next.max(end);
    }
}
