//! Whether the observer's memory stays flat over ten times the usual run.

use std::thread;

use anyhow::Result;

use super::rig::{Estimate, ResultRow, Rig, TargetRange, Training};

const USUAL_SECONDS: f64 = 8.0;
/// Not 0, since fixed buffers, such as the compressor's window, become resident only as they fill.
const GROWTH_PERCENT: f64 = 5.0;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let (job, observer) = Training::observed(rig, 1)?;
    let after = |runs: u32| {
        thread::sleep(runs * rig.seconds(USUAL_SECONDS));
        observer.process.memory_mib("VmRSS")
    };
    let [one, five, ten] = [after(1)?, after(4)?, after(5)?];
    job.finish(observer)?;
    let growth = Estimate::single(100.0 * (ten / one - 1.0));
    let usual = rig.seconds(USUAL_SECONDS).as_secs_f64();
    let row =
        ResultRow::new(format!("Growth of RSS from {usual} s to {} s", 10.0 * usual), growth, "%");
    let readings = format!("{one:.2} MiB, {five:.2} MiB halfway, then {ten:.2} MiB");
    Ok(vec![row.target(TargetRange::AtMost(GROWTH_PERCENT)).beside(readings)])
}
