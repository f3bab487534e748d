//! Where `--cpu-profile` found the busiest processes.

use observer_analysis::Summary;
use observer_analysis::summary::ProfileEntry;
use observer_model::units::{count, duration, if_any, number, percent};

use super::TextPage;

const PROCESSES: usize = 4;
const ENTRIES: usize = 5;
/// Less than this is a sample or two in a short run.
const LEAST_SHARE: f64 = 0.01;

pub(super) fn write(page: &mut TextPage, summary: &Summary) {
    let Some(profile) = &summary.profile else { return };
    page.section("CPU profile");
    if profile.perturbed {
        let warning = "sampling slows the job, so do not compare this run's timings with others";
        page.row("Perturbed", [Some(warning.into())]);
        let lost = if_any(profile.lost_samples, |n| format!("{} lost", number(n)));
        page.row("Samples", [Some(number(profile.samples)), lost]);
    }
    page.row("Problem", [profile.problem.clone()]);
    let rest = profile.processes.len().saturating_sub(PROCESSES) as u64;
    page.row(
        "Not shown",
        [if_any(rest, |n| format!("{}: see `analyze --json`", count(n, "process")))],
    );
    for process in profile.processes.iter().take(PROCESSES) {
        let rank = process.rank.map(|rank| format!(" (rank {rank})")).unwrap_or_default();
        page.section(format!(
            "CPU time of pid {}{rank}: {}",
            process.pid,
            duration(process.cpu_ns)
        ));
        if process.threads.len() > 1 {
            page.row(
                "Threads",
                top(&process.threads)
                    .map(|thread| Some(format!("{} {}", thread.name, percent(thread.share)))),
            );
        }
        for (label, entries) in [
            ("Python", &process.python_functions),
            ("Own lines", &process.own_lines),
            ("Native", &process.native_functions),
        ] {
            page.list(
                label,
                top(entries)
                    .map(|entry| format!("{:>4}  {}", percent(entry.share), short(&entry.name))),
            );
        }
    }
}

fn top(entries: &[ProfileEntry]) -> impl Iterator<Item = &ProfileEntry> {
    entries.iter().take(ENTRIES).filter(|entry| entry.share >= LEAST_SHARE)
}

/// A Python file without all but the last of its folders.
pub(crate) fn short(name: &str) -> &str {
    let path = name.split_once(" in ").map_or("", |(path, _)| path);
    path.rmatch_indices('/').nth(1).map_or(name, |(at, _)| &name[at + 1..])
}
