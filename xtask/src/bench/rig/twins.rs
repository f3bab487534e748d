//! Two copies of a job that share one CPU, of which one is observed at a time.
//!
//! A shared machine's speed wanders by several percent from second to second. Twins take turns every
//! few milliseconds, so both see the same speed, and their CPU time for a call can be compared to a
//! fraction of a percent. Swapping them cancels what their memory layouts differ by.

use std::thread;
use std::time::Instant;

use anyhow::Result;

use super::{Estimate, Observer, ResultRow, Rig, Slice, TargetRange};

/// The default budget.
const SLOWDOWN: TargetRange = TargetRange::AtMost(1.0);
/// By then a new session's burst has been spent, also at a rate just over the budget.
const SETTLE_SECONDS: f64 = 6.0;
const SLICES: usize = 24;

pub struct TwinJob<F> {
    pub pid: u32,
    pub slice: F,
}

pub fn slowdown<F>(rig: &Rig, measure: String, mut twins: [TwinJob<F>; 2]) -> Result<ResultRow>
where
    F: FnMut() -> Result<Slice> + Send,
{
    let (mut ratios, mut accounted) = ([Vec::new(), Vec::new()], Vec::new());
    for ratios in &mut ratios {
        let observer = Observer::attach(rig, &[twins[0].pid], &[])?;
        let [observed, other] = &mut twins;
        let mut ratio = || {
            thread::scope(|scope| {
                let other = scope.spawn(|| (other.slice)());
                let observed = (observed.slice)()?;
                let other =
                    other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                anyhow::Ok(observed.cpu_ns_per_call() / other.cpu_ns_per_call())
            })
        };
        let start = Instant::now();
        while start.elapsed() < rig.seconds(SETTLE_SECONDS) {
            ratio()?;
        }
        for _ in 0..rig.repeats(SLICES) {
            ratios.push(ratio()?);
        }
        let summary = observer.stop()?.summary;
        let figure = |pointer| super::number(&summary, pointer);
        let cpu_ns = figure("/processes/0/cpu/user_ns")? + figure("/processes/0/cpu/system_ns")?;
        accounted.push(100.0 * figure("/overhead/target_added_ns")? / cpu_ns);
        twins.reverse();
    }
    let [first, second] = ratios;
    let slowdowns =
        first.iter().zip(second).map(|(ratio, swapped)| 100.0 * ((ratio * swapped).sqrt() - 1.0));
    let accounted = Estimate::mean(accounted).value;
    Ok(ResultRow::new(measure, Estimate::mean(slowdowns), "%")
        .target(SLOWDOWN)
        .beside(format!("{accounted:.2}% by the session's own account, with its burst")))
}
