//! How long the observer takes to attach to processes that hold the real driver, and to exit.

use anyhow::{Result, ensure};

use super::rig::{Estimate, LaunchFunction, Observer, ResultRow, Rig, TargetRange, Training};

const RUNS: usize = 10;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let driver = rig.real_driver()?;
    let mut rows = Vec::new();
    for (ranks, what) in [(1, "one process"), (8, "8 ranks")] {
        let job = Training::waiting(rig, ranks, Some(&driver))?;
        let pids = job.pids();
        let functions = pids.iter().map(|&pid| LaunchFunction::find(pid, &driver));
        let functions = functions.collect::<Result<Vec<_>>>()?;
        let (mut attaches, mut exits) = (Vec::new(), Vec::new());
        for _ in 0..rig.repeats(RUNS) {
            let observer = Observer::attach(rig, &pids, &[])?;
            for function in &functions {
                ensure!(function.breakpoint()?.is_some(), "it said `observing` before it was");
            }
            attaches.push(observer.attach_time.as_secs_f64() * 1e3);
            exits.push(observer.stop()?.exit_time.as_secs_f64() * 1e3);
            for function in &functions {
                function.wait_until_probed(false)?;
            }
        }
        for (measure, times, most) in
            [("Start until `observing`", attaches, 500.0), ("SIGINT until exit", exits, 1000.0)]
        {
            let slowest = times.iter().copied().fold(0.0, f64::max);
            let row = ResultRow::new(format!("{measure}, {what}"), Estimate::median(times), " ms");
            rows.push(
                row.target(TargetRange::AtMost(most)).beside(format!("slowest {slowest:.0} ms")),
            );
        }
    }
    Ok(rows)
}
