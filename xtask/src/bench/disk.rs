//! What a one-GPU job writes in a day, at the rate that it keeps after start-up.

use anyhow::{Result, ensure};

use super::rig::{Estimate, ResultRow, Rig, TargetRange, Training, growth};

const WINDOWS: usize = 3;
/// Many flushes, so that one more or less changes little.
const WINDOW_SECONDS: f64 = 12.0;
const SECONDS_A_DAY: f64 = 86_400.0;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let (job, observer) = Training::observed(rig, 1)?;
    // The journal's segments and the sink's. The other files are rewritten, and do not grow.
    let (all, journal) = (|| observer.bytes_in(".jsonl"), || observer.bytes_in(".jsonl.zst"));
    let before = (all()?, journal()?);
    let bytes_a_second = growth(WINDOWS, rig.seconds(WINDOW_SECONDS), all)?;
    let share = 100.0 * (journal()? - before.1) / (all()? - before.0);
    job.finish(observer)?;
    ensure!(0.0 < share && share < 100.0, "the journal or the Stormlog sink did not grow");
    let daily = Estimate::mean(bytes_a_second.iter().map(|bytes| bytes * SECONDS_A_DAY / 1e6));
    let row = ResultRow::new("Written in a day for one GPU", daily, " MB")
        .target(TargetRange::AtMost(200.0));
    Ok(vec![row.beside(format!("{share:.0}% is journal, the rest Stormlog events"))])
}
