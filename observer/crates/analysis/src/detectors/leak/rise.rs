//! Whether the floor of a curve is rising, and does not look like stopping.
//!
//! Stretches of many lengths are tried, all ending where the curve does. A stretch is cut into equal
//! slices, each stands for its lowest reading, and the slices are grouped into five marks. It is a
//! rise if each mark is clearly above the one before, the pace is not dying away, and the floor has
//! not been there before.

use std::array::from_fn;
use std::ops::Range;

use observer_model::SECOND_NS;

use crate::curve::{Bucket, Curve, slices};
use crate::percentile::{lower_median, median};

/// Four gains in a row: one, two or three steps up are not a leak.
const MARKS: usize = 5;
/// How many slices, and how many times the floor's jitter the usual gain must then be. Few slices
/// see under slow teeth and large activations, but know the jitter less well.
const CUTS: [(usize, f64); 4] = [(40, 4.0), (20, 4.0), (10, 5.0), (5, 8.0)];
/// Each stretch is this much of the last, which is fine enough to fit between the steps of a stair.
const SHRINK: f64 = 0.93;
/// The least gain, as a share of the usual one. A stair's gains are one step or two.
const LEAST_GAIN: f64 = 0.4;
/// A gain of this many times the usual one has a step in it, which is no part of the rate.
const STEP_GAIN: f64 = 2.5;
/// Gains this alike come from a stretch with no warm-up and no idle start in it.
const EVEN: f64 = 0.75;
/// A second half with less than this share of the first half's pace is levelling off.
const LEVELLING: f64 = 0.6;
/// So is a pace that fell to this share twice running, as a logarithm's does.
const SLOWING: f64 = 0.88;
/// The same over the whole curve, from each stretch to the next that is half as long again. A
/// logarithm gives 1.5; beyond the range lies the end of a warm-up, after which a leak may go on.
const BEND: Range<f64> = 1.18..3.5;
/// A stretch under half of the curve needs a change of pace by this factor at its start. Otherwise
/// it is only too short to show the bend that made the longer ones fail.
const KNEE: f64 = 3.0;
/// A climb in less than this share of the curve may be the job's last act, such as a checkpoint...
const BRIEF_SHARE: f64 = 0.2;
/// ...unless it goes on for this long...
const BRIEF_NS: u64 = 300 * SECOND_NS;
/// ...or ends in an OOM, and took longer than one oversized step would.
const BRIEF_BEFORE_OOM_NS: u64 = 20 * SECOND_NS;
/// Growth that is under 1% of the level, and would take over 100 days to double it, is drift.
const DRIFT_SHARE: f64 = 0.01;
const DRIFT_DOUBLING_SECONDS: f64 = 100.0 * 86_400.0;
/// Shutting down takes up to this long, or a tenth of the run.
pub(super) const SHUTDOWN_NS: u64 = 3 * SECOND_NS;

/// What a kind of curve can show.
#[derive(Clone, Copy, Debug)]
pub(super) struct CurveResolution {
    /// The time between readings, where they are samples. Narrower slices would only repeat them.
    pub period_ns: u64,
    pub least_ns: u64,
    pub least_bytes: u64,
}

impl CurveResolution {
    /// Counted to the byte by probes.
    pub fn counted(interval_ns: u64) -> Self {
        Self { period_ns: interval_ns, least_ns: 3 * SECOND_NS, least_bytes: 256 << 10 }
    }

    /// The same, seen about once a second.
    pub fn sampled(interval_ns: u64) -> Self {
        Self { period_ns: interval_ns.max(SECOND_NS), ..Self::counted(interval_ns) }
    }

    /// The driver's figure, which moves in pages of 2 MiB.
    pub fn driver(interval_ns: u64) -> Self {
        Self { least_ns: 4 * SECOND_NS, least_bytes: 6 << 20, ..Self::sampled(interval_ns) }
    }

    /// Resident memory, which a healthy heap moves by megabytes.
    pub fn resident(interval_ns: u64) -> Self {
        Self { least_ns: 6 * SECOND_NS, least_bytes: 16 << 20, ..Self::sampled(interval_ns) }
    }
}

/// A steady rise of the lowest level of a memory curve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct FloorRise {
    pub since_ns: u64,
    pub until_ns: u64,
    pub bytes_per_second: f64,
    /// The floor at either end.
    pub from_bytes: u64,
    pub to_bytes: u64,
}

/// The rise that lasts until `until_ns`. `ran_out` says that memory did then.
pub(super) fn find(
    curve: &Curve,
    resolution: CurveResolution,
    until_ns: u64,
    ran_out: bool,
) -> Option<FloorRise> {
    let first_ns = curve.first_ns()?;
    let life_ns = until_ns.checked_sub(first_ns)?;
    let brief_ns = (life_ns as f64 * BRIEF_SHARE) as u64;
    let least_ns = match ran_out {
        true => (resolution.least_ns / 2).max(brief_ns.min(BRIEF_BEFORE_OOM_NS)),
        false => resolution.least_ns.max(brief_ns.min(BRIEF_NS)),
    };
    let least_ns = least_ns.max(resolution.period_ns.saturating_mul(MARKS as u64 - 1));

    let settling_pace = settling_pace(curve, first_ns, life_ns);

    let mut best: Option<(f64, FloorRise)> = None;
    let lengths = std::iter::successors(Some(life_ns), |&ns| Some((ns as f64 * SHRINK) as u64));
    for length_ns in lengths.take_while(|&ns| ns >= least_ns) {
        let since_ns = until_ns - length_ns;
        let range =
            curve.ceiling(since_ns, until_ns)?.checked_sub(curve.floor(since_ns, until_ns)?);
        if range? < resolution.least_bytes {
            break;
        }
        for (count, clearance) in resolution.cuts(length_ns) {
            let stretch = CurveStretch::new(curve, since_ns, until_ns, count)?;
            let is_rise = stretch.climbs(clearance)
                && stretch.matters(resolution)
                && settling_pace.is_none_or(|pace| stretch.pace(stretch.usual_gain) > pace)
                && !stretch.settles(first_ns)
                && !stretch.has_stopped(resolution)
                && !stretch.is_familiar(first_ns)
                && (ran_out || length_ns >= brief_ns || stretch.sets_a_record(first_ns));
            let evenness = stretch.evenness().min(EVEN);
            if is_rise && best.is_none_or(|(best, _)| evenness > best) {
                best = Some((evenness, stretch.rise()));
            }
        }
        if best.is_some_and(|(evenness, _)| evenness >= EVEN) {
            break;
        }
    }
    best.map(|(_, rise)| rise)
}

/// If the whole curve bends smoothly towards a level, the pace that a new rise would have to beat.
/// Noise can hide the bend in any one stretch, and many are tried.
fn settling_pace(curve: &Curve, first_ns: u64, life_ns: u64) -> Option<f64> {
    let level = |share: f64| {
        let at_ns = |share: f64| first_ns + (life_ns as f64 * share) as u64;
        let floors = slices(at_ns(share - 0.05), at_ns(share + 0.05), MARKS);
        let floors = floors.map(|(from, to)| Some(curve.floor(from, to)? as f64));
        Some(floors.sum::<Option<f64>>()? / MARKS as f64)
    };
    let pace = |from, to| Some((level(to)? - level(from)?) / ((to - from) * seconds(life_ns)));
    let [early, middle, late] = [pace(0.28, 0.42)?, pace(0.42, 0.63)?, pace(0.63, 0.95)?];
    let bends = late > 0.0 && BEND.contains(&(early / middle)) && BEND.contains(&(middle / late));
    bends.then_some(early)
}

/// Where the curve ends, leaving out a final fall: the job freeing everything as it shuts down.
pub(super) fn before_shutdown(curve: &Curve, end_ns: u64) -> u64 {
    let life_ns = end_ns.saturating_sub(curve.first_ns().unwrap_or(end_ns));
    let tail_ns = end_ns - (life_ns / 10).max(SHUTDOWN_NS).min(life_ns / 3);
    let Some(level) = curve.floor(tail_ns - life_ns / 10, tail_ns) else { return end_ns };
    let tail = curve.buckets(tail_ns, end_ns.saturating_add(1));
    if tail.last().is_none_or(|last| last.low >= level) {
        return end_ns;
    }
    let is_falling = |pair: &&[Bucket]| pair[1].low < level.max(pair[0].low);
    tail.windows(2).rev().take_while(is_falling).last().map_or(end_ns, |pair| pair[1].start_ns)
}

/// The fastest that the floor can have been rising without showing it, in bytes per second.
pub(super) fn pace_at_most(
    curve: &Curve,
    resolution: CurveResolution,
    from_ns: u64,
    to_ns: u64,
) -> Option<f64> {
    let length_ns = to_ns.checked_sub(from_ns)?;
    if curve.first_ns()? > from_ns || length_ns < resolution.period_ns.saturating_mul(2) {
        return None;
    }
    let (count, _) = resolution.cuts(length_ns).find(|&(count, _)| count <= 10)?;
    let floors = CurveStretch::new(curve, from_ns, to_ns, count)?.floors;
    let (low, high) = extremes(&floors);
    let largest_fall = floors.windows(2).map(|pair| pair[0] - pair[1]).fold(0.0, f64::max);
    Some((high - low + largest_fall) / seconds(length_ns - length_ns / count as u64))
}

impl CurveResolution {
    fn cuts(self, length_ns: u64) -> impl Iterator<Item = (usize, f64)> {
        let readings = length_ns / self.period_ns.max(1);
        CUTS.into_iter().filter(move |&(count, _)| count == MARKS || count as u64 <= readings)
    }
}

/// A part of a curve that is being tested for a rise.
struct CurveStretch<'a> {
    curve: &'a Curve,
    since_ns: u64,
    until_ns: u64,
    /// Of each slice.
    floors: Vec<f64>,
    marks: [f64; MARKS],
    /// From each mark to the next.
    gains: [f64; MARKS - 1],
    usual_gain: f64,
}

impl<'a> CurveStretch<'a> {
    fn new(curve: &'a Curve, since_ns: u64, until_ns: u64, count: usize) -> Option<Self> {
        let floors = slices(since_ns, until_ns, count).map(|(from, to)| curve.floor(from, to));
        let floors: Vec<_> = floors.map(|floor| Some(floor? as f64)).collect::<Option<_>>()?;
        // A mark is one of its slices and never a mean, which would make two gains of one step.
        let group = count / MARKS;
        let marks: [f64; MARKS] =
            from_fn(|n| lower_median(floors[n * group..][..group].iter().copied()).unwrap_or(0.0));
        let gains: [f64; MARKS - 1] = from_fn(|n| marks[n + 1] - marks[n]);
        Some(Self { curve, since_ns, until_ns, floors, marks, gains, usual_gain: median(&gains) })
    }

    fn length_ns(&self) -> u64 {
        self.until_ns - self.since_ns
    }

    fn slice_ns(&self) -> u64 {
        self.length_ns() / self.floors.len() as u64
    }

    /// A gain as bytes per second.
    fn pace(&self, gain: f64) -> f64 {
        gain * MARKS as f64 / seconds(self.length_ns())
    }

    fn changes(&self) -> Vec<f64> {
        self.floors.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    /// How far a slice's floor strays, leaving out a few steps and dips.
    fn jitter(&self) -> f64 {
        let changes = self.changes();
        let usual = median(&changes);
        let squares =
            sorted(&changes.iter().map(|change| (change - usual).powi(2)).collect::<Vec<_>>());
        let kept = &squares[..squares.len() - squares.len() / 8];
        (kept.iter().sum::<f64>() / kept.len() as f64 / 2.0).sqrt()
    }

    fn climbs(&self, clearance: f64) -> bool {
        // An uneven stair is all jitter by that measure, but noise would also go down.
        let never_falls =
            || self.floors.len() >= 20 && self.changes().iter().all(|&change| change >= 0.0);
        self.gains.iter().all(|&gain| gain > 0.0 && gain >= LEAST_GAIN * self.usual_gain)
            && (self.usual_gain >= clearance * self.jitter() || never_falls())
    }

    fn matters(&self, resolution: CurveResolution) -> bool {
        let (growth, level) = (self.usual_gain * MARKS as f64, self.marks[0]);
        growth >= resolution.least_bytes as f64
            && (growth >= DRIFT_SHARE * level
                || self.pace(self.usual_gain) * DRIFT_DOUBLING_SECONDS >= level)
    }

    fn evenness(&self) -> f64 {
        let (least, most) = extremes(&self.gains);
        least / most
    }

    /// Whether the pace is dying away, as in a warm-up or a cache that is filling.
    fn settles(&self, first_ns: u64) -> bool {
        let [a, b, c, d] = self.gains;
        let (early, late) = (self.pace(a + b) / 2.0, self.pace(c + d) / 2.0);
        let before = self.pace_before(first_ns);
        let is_short = self.length_ns() < (self.until_ns - first_ns) / 2;
        let goes_on = |before: f64| (early / KNEE..early * KNEE).contains(&before);
        late < LEVELLING * early
            || before.is_some_and(|before| late < SLOWING * early && early < SLOWING * before)
            || (is_short && before.is_some_and(goes_on) && late < early / SLOWING)
    }

    /// Over as long a time as half of the gains cover, where the curve has that much.
    fn pace_before(&self, first_ns: u64) -> Option<f64> {
        let span_ns = (self.length_ns() / MARKS as u64 * 2).min(self.since_ns - first_ns);
        let from_ns = self.since_ns - span_ns;
        let floor = self.curve.floor(from_ns, from_ns.saturating_add(self.slice_ns()))? as f64;
        (span_ns > 0).then(|| (self.floors[0] - floor) / seconds(span_ns))
    }

    /// Wide slices hide a flat end, so the last quarter gets a closer look.
    fn has_stopped(&self, resolution: CurveResolution) -> bool {
        pace_at_most(self.curve, resolution, self.until_ns - self.length_ns() / 4, self.until_ns)
            .is_some_and(|pace| pace < LEAST_GAIN / 2.0 * self.pace(self.usual_gain))
    }

    /// Whether the floor was this high before for a comparable time, as under a sawtooth's last tooth.
    fn is_familiar(&self, first_ns: u64) -> bool {
        let earlier = self.curve.buckets(first_ns, self.since_ns);
        let (mut high_ns, mut from_ns, mut floor) = (0, first_ns, u64::MAX);
        for (at, bucket) in earlier.iter().enumerate() {
            let to_ns = earlier.get(at + 1).map_or(self.since_ns, |next| next.start_ns);
            floor = floor.min(bucket.low);
            if to_ns - from_ns >= self.slice_ns() {
                high_ns += if floor as f64 >= self.marks[1] { to_ns - from_ns } else { 0 };
                (from_ns, floor) = (to_ns, u64::MAX);
            }
        }
        high_ns >= self.length_ns() / 4
    }

    /// The distant past is too coarse to show an earlier climb as brief as this one, but it keeps the
    /// peak. The start is left out, since loading has peaks of its own.
    fn sets_a_record(&self, first_ns: u64) -> bool {
        let settled_ns = first_ns + (self.since_ns - first_ns) / 10;
        let earlier = self.curve.ceiling(settled_ns, self.since_ns).unwrap_or(0) as f64;
        let now = self.curve.ceiling(self.since_ns, self.until_ns).unwrap_or(0) as f64;
        now >= earlier + 2.0 * self.usual_gain
    }

    fn rise(&self) -> FloorRise {
        let start = self.floors[0].min(self.marks[0]);
        let idle = self.floors.iter().skip(1).take_while(|&&floor| floor <= start).count();
        let has_step = self.gains.iter().any(|&gain| gain > STEP_GAIN * self.usual_gain);
        let slope = self.slope(idle).filter(|&slope| slope > 0.0 && !has_step);
        let bytes_per_second = slope.unwrap_or(self.pace(self.usual_gain));
        let idle_ns = idle as u64 * self.slice_ns();
        // A rising slice is mostly lowest where it begins, so the last one may have more to add.
        let last = self.floors[self.floors.len() - 1].max(self.marks[MARKS - 1]);
        let by_pace = start + bytes_per_second * seconds(self.length_ns() - idle_ns);
        let end = by_pace.min(last + bytes_per_second * seconds(self.slice_ns())).max(last) as u64;
        FloorRise {
            since_ns: self.since_ns + idle_ns,
            until_ns: self.until_ns,
            bytes_per_second,
            from_bytes: start as u64,
            to_bytes: end.min(self.curve.ceiling(self.since_ns, self.until_ns).unwrap_or(end)),
        }
    }

    /// Theil and Sen's: the median over all pairs of slices. Each low is dated by when it was reached,
    /// which puts the corners of a stair or a sawtooth on one line.
    fn slope(&self, skipped: usize) -> Option<f64> {
        let lowest =
            |(from, to)| self.curve.buckets(from, to).iter().min_by_key(|bucket| bucket.low);
        let cut = slices(self.since_ns, self.until_ns, self.floors.len());
        let mut lows: Vec<_> = cut.skip(skipped).filter_map(lowest).collect();
        lows.dedup();
        let pairs = lows
            .iter()
            .enumerate()
            .flat_map(|(n, later)| lows[..n].iter().map(move |earlier| (earlier, later)));
        let slopes: Vec<_> = pairs
            .map(|(earlier, later)| {
                (later.low as f64 - earlier.low as f64) / seconds(later.start_ns - earlier.start_ns)
            })
            .collect();
        (!slopes.is_empty()).then(|| median(&slopes))
    }
}

pub(super) fn seconds(ns: u64) -> f64 {
    ns as f64 / SECOND_NS as f64
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_unstable_by(f64::total_cmp);
    values
}

fn extremes(values: &[f64]) -> (f64, f64) {
    values
        .iter()
        .fold((f64::MAX, f64::MIN), |(low, high), &value| (low.min(value), high.max(value)))
}
