//! What each thread was doing, where stacks were read. Processes that are in the same place are told
//! once, and the odd one comes first.

use observer_analysis::Summary;
use observer_analysis::summary::{
    CollectiveArrival, Hang, HangMember, HangOutcome, ProcessSummary, ThreadSummary, member_names,
};
use observer_model::units::{count, if_any, number};
use observer_model::{Frame, blame, wait};

use super::page::TextPage;

/// Of processes: a launcher, eight ranks that all differ, and a few more.
const GROUPS: usize = 12;
/// Kinds of threads in a group that get their stacks, and those that get a line.
const THREADS: (usize, usize) = (6, 8);
/// Of each stack, the innermost.
const FRAMES: usize = 12;
/// Python's own stack says what these do.
const INTERPRETER: &[&str] = &["python", "libpython"];

/// A process, and the thread that stands for it.
struct ProcessThreads<'a> {
    member: HangMember,
    process: &'a ProcessSummary,
    lead: &'a ThreadSummary,
    /// Whether it is a rank, or takes part in a stall.
    matters: bool,
}

pub(super) fn write(page: &mut TextPage, summary: &Summary) {
    // The stacks of a stall that is over would mislead.
    let is_past = |hang: &Hang| hang.outcome == HangOutcome::Resumed;
    if summary.hang.as_ref().is_some_and(is_past) {
        return;
    }
    let subjects: Vec<_> =
        summary.processes.iter().filter_map(|process| subject(process, summary)).collect();
    let mut groups = alike(&subjects, |a, b| {
        (a.matters, a.member.arrival) == (b.matters, b.member.arrival) && is_alike(a.lead, b.lead)
    });
    groups.sort_by_key(|group| {
        let ProcessThreads { member, process, matters, .. } = group[0];
        (!matters, member.arrival, !(process.root || process.gpu.active), group.len())
    });
    let has_waiters =
        subjects.iter().any(|subject| subject.member.arrival == CollectiveArrival::Entered);
    for group in groups.iter().take(GROUPS) {
        page.section(title(group, has_waiters));
        threads(page, group);
    }
    let rest = groups.iter().skip(GROUPS).map(|group| group.len() as u64).sum::<u64>();
    page.section("Other threads");
    page.row("", [if_any(rest, |n| format!("in {}: see `analyze --json`", count(n, "process")))]);
}

fn subject<'a>(process: &'a ProcessSummary, summary: &Summary) -> Option<ProcessThreads<'a>> {
    let threads = process.threads.as_ref()?;
    let stalled =
        summary.hang.iter().flat_map(|hang| &hang.ranks).find(|member| member.pid == process.pid);
    let rank = process.rank.filter(|_| process.leads_rank && summary.hang.is_none());
    let member =
        stalled.cloned().unwrap_or(HangMember { rank, pid: process.pid, ..HangMember::default() });
    let lead = threads.iter().find(|thread| thread.tid == member.tid).or(threads.first())?;
    Some(ProcessThreads { matters: stalled.is_some() || rank.is_some(), member, process, lead })
}

fn title(group: &[&ProcessThreads], has_waiters: bool) -> String {
    let ProcessThreads { member, process, matters, .. } = group[0];
    let who = member_names(group.iter().map(|subject| &subject.member));
    let note = match member.arrival {
        CollectiveArrival::Entered => ": entered".into(),
        _ if *matters && has_waiters => ": did not arrive".into(),
        _ if *matters => String::new(),
        _ => process.command.as_ref().map(|command| format!(": {command}")).unwrap_or_default(),
    };
    format!("Threads of {who}{note}")
}

fn threads(page: &mut TextPage, group: &[&ProcessThreads]) {
    let all = group.iter().flat_map(|subject| subject.process.threads.iter().flatten());
    let mut kinds = alike(all, |a, b| a.name == b.name && is_alike(a, b));
    let is_lead =
        |kind: &[&ThreadSummary]| kind.iter().any(|&thread| std::ptr::eq(thread, group[0].lead));
    kinds.sort_by_key(|kind| (!is_lead(kind), python(kind[0]).is_empty()));
    let (whole, pools): (Vec<_>, Vec<_>) = kinds.iter().partition(|kind| {
        let thread = kind[0];
        is_lead(kind) || !python(thread).is_empty() || thread.state.as_deref() != Some("sleeping")
    });
    for kind in whole.iter().take(THREADS.0) {
        stacks(page, kind);
    }
    let brief: Vec<_> = whole.iter().skip(THREADS.0).chain(&pools).collect();
    let line = |kind: &&&Vec<&ThreadSummary>| {
        let place = blame::frame(python(kind[0])).or(wait::steady_part(native(kind[0])).first());
        let place = place.map(|frame| format!(", in {}", line(frame))).unwrap_or_default();
        format!("{} x {}{place}", number(kind.len() as u64), name(kind[0]))
    };
    let rest = brief.iter().skip(THREADS.1).map(|kind| kind.len() as u64).sum::<u64>();
    let more = if_any(rest, |n| format!("and {} more: see `analyze --json`", number(n)));
    page.list("Others", brief.iter().take(THREADS.1).map(line).chain(more));
}

fn stacks(page: &mut TextPage, kind: &[&ThreadSummary]) {
    let thread = kind[0];
    let wchan = thread.wchan.as_ref().map(|name| format!(" in {name}")).unwrap_or_default();
    page.row(
        &thread.tid.map_or("tid unknown".into(), |tid| format!("tid {tid}")),
        [
            Some(name(thread).into()),
            thread.state.as_ref().map(|state| format!("{state}{wchan}")),
            if_any(kind.len() as u64 - 1, |n| format!("and {} like it", number(n))),
        ],
    );
    let has_python = !python(thread).is_empty();
    let is_shown = |frame: &&Frame| !(has_python && wait::is_from(frame, INTERPRETER));
    let own = blame::frame(python(thread));
    for (label, stack) in [("  Python", python(thread)), ("  Native", native(thread))] {
        let mut frames: Vec<_> = stack.iter().filter(is_shown).collect();
        // Every thread begins in libc.
        frames.truncate(frames.iter().rposition(|frame| !wait::is_system(frame)).unwrap_or(0) + 1);
        let (inner, outer) = frames.split_at(frames.len().min(FRAMES));
        let own = own.filter(|frame| outer.contains(frame) && !inner.contains(frame));
        let more = if_any(outer.len() as u64, |n| format!("and {}", count(n, "outer frame")));
        let among = own.map(|frame| format!("among them {}", line(frame)));
        page.list(label, inner.iter().map(|frame| line(frame)).chain(more).chain(among));
    }
}

/// Without the folders and the parameters, which would push the rest off the line.
fn line(frame: &Frame) -> String {
    let file = frame.file.as_ref().map(|path| match path.rmatch_indices('/').nth(1) {
        Some((at, _)) => path[at + 1..].into(),
        None => path.clone(),
    });
    let function = frame.function.replace("(anonymous namespace)::", "");
    let function =
        function.split('(').next().filter(|name| !name.is_empty()).unwrap_or(&function).into();
    blame::place(&[Frame { function, file, ..frame.clone() }]).unwrap_or_default()
}

fn alike<'a, T>(
    items: impl IntoIterator<Item = &'a T>,
    is_alike: impl Fn(&T, &T) -> bool,
) -> Vec<Vec<&'a T>> {
    let mut groups: Vec<Vec<&T>> = Vec::new();
    for item in items {
        match groups.iter_mut().find(|group| is_alike(group[0], item)) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}

fn is_alike(a: &ThreadSummary, b: &ThreadSummary) -> bool {
    let is_stopped = |thread: &ThreadSummary| thread.state.as_deref() == Some("stopped");
    let functions = |thread| wait::steady_part(native(thread)).iter().map(|frame| &frame.function);
    python(a) == python(b) && is_stopped(a) == is_stopped(b) && functions(a).eq(functions(b))
}

fn name(thread: &ThreadSummary) -> &str {
    thread.name.as_deref().unwrap_or("a Python thread")
}

fn python(thread: &ThreadSummary) -> &[Frame] {
    thread.python_stack.as_deref().unwrap_or_default()
}

fn native(thread: &ThreadSummary) -> &[Frame] {
    thread.native_stack.as_deref().unwrap_or_default()
}
