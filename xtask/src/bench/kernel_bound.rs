//! Jobs that do little but allocate, switch threads, start threads or start processes.

use std::process::Command;

use anyhow::{Result, ensure};

use super::rig::paired::SLICE_SECONDS;
use super::rig::{Estimate, ResultRow, Rig, SlicedJob, TargetRange, twins};

const ALLOCATIONS_A_SECOND: f64 = 100_000.0;
const SHORT_PROCESSES: &str = "60";
const SHORT_PAIRS: usize = 30;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    // Each allocation has its free.
    let work = SlicedJob::work_for(rig, 1e9 / ALLOCATIONS_A_SECOND / 2.0)?;
    let seconds = rig.seconds(SLICE_SECONDS).as_secs_f64();
    let mut rows = Vec::new();
    for (what, flags) in [
        ("at 100k plain allocations/s", format!("--op alloc --work {work}")),
        ("of two threads that only switch", "--op switch".into()),
        ("of a loop that only starts threads", "--op thread".into()),
    ] {
        let start = || SlicedJob::rate(rig, &format!("{flags} --seconds {seconds}"), None);
        let both = [start()?, start()?].map(SlicedJob::into_twin);
        rows.push(twins::slowdown(rig, format!("Slowdown {what}"), both)?);
    }
    rows.push(short_processes(rig)?);
    Ok(rows)
}

/// Each observed run is a new session, so that what it spends at its start is counted.
fn short_processes(rig: &Rig) -> Result<ResultRow> {
    let job = || {
        let mut command = rig.script("python3", "short.py");
        command.arg(SHORT_PROCESSES);
        command
    };
    let observed = || {
        let (out, job, mut command) = (rig.folder()?, job(), rig.command(&rig.observer));
        command.args(["run", "--out"]).arg(out.path()).arg("--");
        elapsed_ns(command.arg(job.get_program()).args(job.get_args()))
    };
    let (mut slowdowns, mut alone_ms) = (Vec::new(), Vec::new());
    for _ in 0..rig.repeats(SHORT_PAIRS) / 2 {
        let [before, first, second] = [elapsed_ns(&mut job())?, observed()?, observed()?];
        for (alone, with) in [(before, first), (elapsed_ns(&mut job())?, second)] {
            slowdowns.push(100.0 * (with / alone - 1.0));
            alone_ms.push(alone / 1e6);
        }
    }
    let measure = format!("Slowdown of {SHORT_PROCESSES} short Python processes, by the clock");
    Ok(ResultRow::new(measure, Estimate::median(slowdowns), "%")
        .target(TargetRange::AtMost(3.0))
        .beside(format!("{:.0} ms alone", Estimate::median(alone_ms).value)))
}

fn elapsed_ns(command: &mut Command) -> Result<f64> {
    let output = command.output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() && !said.contains("no GPU calls will be seen"), "{said}");
    Ok(String::from_utf8_lossy(&output.stdout).trim().parse()?)
}
