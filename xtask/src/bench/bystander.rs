//! What the tracepoints, which run for every process, cost one that is not observed.

use anyhow::Result;

use super::rig::paired::Pairs;
use super::rig::{ResultRow, Rig, SlicedJob, Training};

const PAIRS: usize = 24;
const SLICE_SECONDS: f64 = 0.08;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let idle = Training::waiting(rig, 1, None)?;
    let seconds = rig.seconds(SLICE_SECONDS).as_secs_f64().to_string();
    let mut rows = Vec::new();
    for (kind, one) in [("switches", "context switch"), ("faults", "page fault")] {
        let job = SlicedJob::start(rig.script("python3", "bystander.py").args([kind, &seconds]))?;
        let pairs = Pairs::observed(rig, PAIRS, idle.pids()[0], || job.slice())?;
        let wall = pairs.median(|alone, with| with.wall_ns_per_call() - alone.wall_ns_per_call());
        let cpu = pairs.median(|alone, with| with.cpu_ns_per_call() - alone.cpu_ns_per_call());
        let alone = pairs.median(|alone, _| alone.wall_ns_per_call());
        rows.push(
            ResultRow::new(format!("Added to a {one} of another process"), wall, " ns")
                .beside(format!("CPU time {:.0} ns; one takes {:.0} ns", cpu.value, alone.value)),
        );
    }
    Ok(rows)
}
