//! The observer's own CPU and memory once it has settled, beside Stormlog's tracker.

use std::process::Command;
use std::thread;

use anyhow::Result;

use super::rig::{ChildProcess, Estimate, ResultRow, Rig, TargetRange, Training, growth};

const WINDOWS: usize = 3;
const WINDOW_SECONDS: f64 = 5.0;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let mut rows = Vec::new();
    for (ranks, what, percent, mib) in [(1, "one job", 0.8, 40.0), (8, "8 ranks", 2.0, 80.0)] {
        let (job, observer) = Training::observed(rig, ranks)?;
        let [cpu, memory] = measure(rig, &observer.process, what)?;
        let maps = Estimate::single(observer.maps_mib()?);
        job.finish(observer)?;
        rows.extend([
            cpu.target(TargetRange::AtMost(percent)),
            memory.target(TargetRange::AtMost(mib)),
            ResultRow::new(format!("Kernel memory of the eBPF maps, {what}"), maps, " MiB"),
        ]);
    }

    let sink = rig.folder()?;
    let mut command = Command::new(rig.assets.join("stormlog/bin/gpumemprof"));
    command.args(["track", "--telemetry-sink-dir"]).arg(sink.path());
    let tracker = ChildProcess::start(command.env("PYTHONUNBUFFERED", "1"))?;
    tracker.line_starting("Elapsed")?;
    thread::sleep(rig.seconds(2.0));
    let note = "without PyTorch, it samples only its own host memory";
    rows.extend(measure(rig, &tracker, "`gpumemprof track`")?.map(|row| row.beside(note)));
    Ok(rows)
}

fn measure(rig: &Rig, process: &ChildProcess, what: &str) -> Result<[ResultRow; 2]> {
    let ns_a_second = growth(WINDOWS, rig.seconds(WINDOW_SECONDS), || process.cpu_ns())?;
    let percent = Estimate::mean(ns_a_second.iter().map(|ns| 100.0 * ns / 1e9));
    Ok([
        ResultRow::new(format!("Share of a core, {what}"), percent, "%"),
        ResultRow::new(
            format!("Peak RSS, {what}"),
            Estimate::single(process.memory_mib("VmHWM")?),
            " MiB",
        ),
    ])
}
