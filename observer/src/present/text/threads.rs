//! What each thread was doing, where `diagnose` has read that. Threads that are alike are told once.

use super::page::Page;
use crate::analysis::summary::Thread;
use crate::analysis::{Summary, blame};
use crate::record::Frame;
use crate::units::{count, if_any, number};

/// A launcher, its eight ranks, and a few more.
const PROCESSES: usize = 12;
const GROUPS: usize = 12;
/// Of each stack, the innermost.
const FRAMES: usize = 10;

pub(super) fn write(page: &mut Page, summary: &Summary) {
    let mut processes: Vec<_> =
        summary.processes.iter().filter_map(|it| Some((it, it.threads.as_ref()?))).collect();
    processes.sort_by_key(|(it, _)| !(it.root || it.leads_rank || it.gpu.active));
    for (process, threads) in processes.iter().take(PROCESSES) {
        page.section(format!("{} of pid {}", count(threads.len() as u64, "thread"), process.pid));
        let mut groups: Vec<(&Thread, u64)> = Vec::new();
        for thread in *threads {
            match groups.iter_mut().find(|(first, _)| is_alike(first, thread)) {
                Some((_, others)) => *others += 1,
                None => groups.push((thread, 0)),
            }
        }
        // Pools of idle native workers come last.
        groups.sort_by_key(|(it, _)| it.python_stack.as_ref().is_none_or(Vec::is_empty));
        for &(thread, others) in groups.iter().take(GROUPS) {
            group(page, thread, others);
        }
        let rest = groups.iter().skip(GROUPS).map(|(_, others)| others + 1).sum::<u64>();
        page.row("", [if_any(rest, |n| format!("and {} more: see `analyze --json`", number(n)))]);
    }
    let rest = processes.len().saturating_sub(PROCESSES) as u64;
    page.section("Other threads");
    page.row("", [if_any(rest, |n| format!("in {}: see `analyze --json`", count(n, "process")))]);
}

fn is_alike(a: &Thread, b: &Thread) -> bool {
    (&a.state, &a.wchan, &a.python_stack, &a.native_stack)
        == (&b.state, &b.wchan, &b.python_stack, &b.native_stack)
}

fn group(page: &mut Page, thread: &Thread, others: u64) {
    let wchan = thread.wchan.as_ref().map(|name| format!(" in {name}")).unwrap_or_default();
    page.row(
        &thread.tid.map_or("tid unknown".into(), |tid| format!("tid {tid}")),
        [
            Some(thread.name.clone().unwrap_or("a Python thread".into())),
            thread.state.as_ref().map(|state| format!("{state}{wchan}")),
            if_any(others, |n| format!("and {} like it", number(n))),
        ],
    );
    for (label, stack) in [("  Python", &thread.python_stack), ("  Native", &thread.native_stack)] {
        let stack: &[Frame] = stack.as_deref().unwrap_or_default();
        let lines = stack.chunks(1).take(FRAMES).filter_map(blame::place);
        let more = stack.len().saturating_sub(FRAMES) as u64;
        page.list(label, lines.chain(if_any(more, |n| format!("and {}", count(n, "outer frame")))));
    }
}
