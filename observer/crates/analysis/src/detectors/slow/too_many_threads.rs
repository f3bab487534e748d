//! `too_many_threads`: more threads compute than the job has cores or quota for.

use observer_model::SECOND_NS;
use observer_model::units::{duration, percent};

use super::wording::{MAIN_LINE, complete, longest_phase, severity};
use crate::summary::{Confidence, Finding, FindingKind, Summary};

/// Of the time in which its threads could run, spent waiting for a CPU: for a note and for a warning.
const QUEUED: (f64, f64) = (0.4, 0.55);
/// It has at least this many threads for each core, and this many too many.
const EXCESS: (f64, f64) = (2.0, 3.0);
/// A job that uses this much of its cores queues behind itself, and not behind others.
const FILLED: f64 = 0.7;
const LEAST_NS: u64 = 3 * SECOND_NS;

pub(super) fn detect(summary: &Summary) -> Option<Finding> {
    let phase = longest_phase(summary).filter(|phase| phase.duration_ns >= LEAST_NS)?;
    let cpu = phase.cpu?;
    let (threads, cores) = (cpu.busy_threads?, cpu.cores?);
    let (running_ns, queued_ns) =
        (cpu.user_ns as f64 + cpu.system_ns as f64, cpu.run_queue_ns? as f64);
    let is_crowded = f64::from(threads) >= (EXCESS.0 * cores).max(cores + EXCESS.1);
    if !is_crowded || running_ns < FILLED * cores * phase.duration_ns as f64 {
        return None;
    }
    let queued = queued_ns / (queued_ns + running_ns);
    let is_quota = summary.cgroups.iter().any(|cgroup| {
        cgroup.cpu_quota_millicores.is_some_and(|millicores| millicores as f64 / 1000.0 == cores)
    });
    let limit = format!(
        "{}{cores} core{}",
        if is_quota { "a quota of " } else { "" },
        if cores == 1.0 { "" } else { "s" }
    );
    let process = summary.wall_time.iter().flatten().next();
    let line =
        process.and_then(|process| process.lines.first()).filter(|line| line.share >= MAIN_LINE);
    let title = format!("{threads} threads share {limit}");
    let finding = Finding::new(FindingKind::TooManyThreads, severity(queued, QUEUED)?, Confidence::High, title)
        .say(format!(
            "In {}, {threads} threads computed on {limit}, and waited for a CPU {} of the time in which they could run.",
            phase.title(),
            percent(queued)
        ))
        .say("The threads of a pool wait for each other, often by spinning, so fewer of them get more done.")
        .say(line.map(|line| format!("The busiest line is {}.", line.name)).unwrap_or_default())
        .next_step(format!(
            "Keep the threads of all processes together to {}, with OMP_NUM_THREADS or torch.set_num_threads, or give the job more cores.",
            cores.floor().max(1.0)
        ))
        .evidence("process_sample", (phase.start_ns, phase.end_ns), format!("{} queued for a CPU", duration(queued_ns as u64)))
        .metric("threads", threads)
        .metric("cores", cores);
    Some(complete(finding, process.as_slice(), queued, line.map(|line| &*line.name)))
}
