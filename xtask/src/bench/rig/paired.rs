//! Slices of one long-lived job, with and without something attached, in ABBA order.
//!
//! One process keeps its memory layout and its caches from slice to slice, and the order cancels a
//! steady drift in the machine's speed.

use anyhow::Result;

use super::{Estimate, Observer, ResultRow, Rig, Slice};

/// Long enough to hold several of the budget's windows.
pub const SLICE_SECONDS: f64 = 0.5;

/// Each is a slice alone, and its neighbour with something attached.
pub struct Pairs(Vec<(Slice, Slice)>);

impl Pairs {
    /// `detach` is told how many calls the job made meanwhile.
    pub fn measure<T>(
        pairs: usize,
        slice: impl Fn() -> Result<Slice>,
        attach: impl Fn() -> Result<T>,
        detach: impl Fn(T, f64) -> Result<()>,
    ) -> Result<Self> {
        let mut all = Vec::new();
        // The slice after each change is not used: it holds the cold start, and the burst that the
        // budget allows a new session.
        slice()?;
        while all.len() < pairs {
            let before = slice()?;
            let attached = attach()?;
            let [unused, first, second] = [slice()?, slice()?, slice()?];
            detach(attached, unused.calls + first.calls + second.calls)?;
            slice()?;
            all.extend([(before, first), (slice()?, second)]);
        }
        Ok(Self(all))
    }

    /// With the observer on `pid`, at its defaults.
    pub fn observed(
        rig: &Rig,
        pairs: usize,
        pid: u32,
        slice: impl Fn() -> Result<Slice>,
    ) -> Result<Self> {
        let attach = || Observer::attach(rig, &[pid], &[]);
        Self::measure(rig.repeats(pairs), slice, attach, |observer, _| observer.stop().map(drop))
    }

    /// The median of `figure(alone, attached)`.
    pub fn median(&self, figure: impl Fn(&Slice, &Slice) -> f64) -> Estimate {
        Estimate::median(self.0.iter().map(|(alone, attached)| figure(alone, attached)))
    }

    /// By wall time. `calls` names what the job does.
    pub fn slowdown(&self, measure: impl Into<String>, calls: &str) -> ResultRow {
        let by = |time: fn(&Slice) -> f64| {
            self.median(|alone, attached| 100.0 * (time(attached) / time(alone) - 1.0))
        };
        let Estimate { value, low, high, .. } = by(Slice::cpu_ns_per_call);
        let rate = self.median(|alone, _| alone.calls_per_second()).value;
        ResultRow::new(measure, by(Slice::wall_ns_per_call), "%").beside(format!(
            "CPU time {value:.2}% ({low:.2} to {high:.2}); {rate:.0} {calls}/s alone"
        ))
    }
}
