//! What each thread of a process is doing, read from `/proc`. Nothing is stopped or signalled.

mod native;

use std::collections::BTreeMap;

use self::native::Unwinder;
use crate::{
    python::Interpreter,
    record::{Frame, Pid, Thread},
    target::{Mappings, View},
};

/// A rank of a large job has a few hundred.
const MAX_THREADS: usize = 1024;
/// Where glibc keeps a thread's id, in what its `pthread_t` points to.
const PTHREAD_TID: u64 = if cfg!(target_arch = "aarch64") { 0xd0 } else { 0x2d0 };

pub(crate) struct Threads {
    pub threads: Vec<Thread>,
    /// What is missing from them, and why.
    pub problem: Option<&'static str>,
}

pub(crate) fn read(pid: Pid) -> Threads {
    let mut views: Vec<_> = View::threads(pid).take(MAX_THREADS + 1).collect();
    let are_too_many = views.split_off(views.len().min(MAX_THREADS)).pop().is_some();
    let space = View::live(pid)
        .filter(|view| std::fs::File::open(view.path("mem")).is_ok())
        .and_then(|view| Some((view, Mappings::read(view).ok()?)));
    let mut python = space.as_ref().and_then(|(view, mappings)| python_stacks(*view, mappings));
    let mut unwinder = space.as_ref().map(|(view, mappings)| Unwinder::new(*view, mappings));

    let (mut threads, mut stacks) = (Vec::new(), Vec::new());
    for view in views {
        let Some((thread, inner_tid)) = describe(pid, view) else { continue };
        let python_stack = python.as_mut().map(|it| it.remove(&inner_tid).unwrap_or_default());
        stacks.push(unwinder.as_mut().and_then(|it| it.stack(view)));
        threads.push(Thread { python_stack, ..thread });
    }
    for (thread, stack) in threads.iter_mut().zip(native::frames(&stacks)) {
        thread.native_stack = stack;
    }
    let unmatched = python.into_iter().flat_map(BTreeMap::into_values).filter(|it| !it.is_empty());
    let room = MAX_THREADS - threads.len();
    threads.extend(unmatched.take(room).map(|it| Thread {
        pid,
        python_stack: Some(it),
        ..Thread::default()
    }));
    let problem = match space {
        None if threads.is_empty() => Some("it had exited"),
        None => Some("its memory cannot be read, which takes root or CAP_SYS_PTRACE"),
        Some(_) => are_too_many.then_some("it has over 1,024 threads, and the rest were not read"),
    };
    Threads { threads, problem }
}

/// With the id that the thread has in its own namespace. `None` if it has gone.
fn describe(pid: Pid, view: View) -> Option<(Thread, u64)> {
    let text = |name| Some(String::from_utf8_lossy(&view.read(name, 16384).ok()?).into_owned());
    let status = text("status")?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
    let state = field("State").and_then(|it| it.split_once('(')?.1.strip_suffix(')'));
    let inner_tid = field("NSpid").and_then(|ids| ids.split('\t').next_back()?.parse().ok());
    let thread = Thread {
        pid,
        tid: Some(view.tid),
        name: field("Name").map(String::from),
        state: state.map(String::from),
        wchan: text("wchan").filter(|name| !name.is_empty() && name != "0"),
        ..Thread::default()
    };
    Some((thread, inner_tid.unwrap_or(view.tid.into())))
}

/// By the id that each thread has in its own namespace, as far as that can be told.
fn python_stacks(view: View, mappings: &Mappings) -> Option<BTreeMap<u64, Vec<Frame>>> {
    let interpreter = Interpreter::find(view, mappings)?.ok()?;
    let tid_of = |pthread: u64| {
        let bytes = view.memory(pthread.checked_add(PTHREAD_TID)?, 4).ok()?;
        Some(u32::from_ne_bytes(bytes.try_into().ok()?)).filter(|&tid| tid != 0)
    };
    let mut stacks = BTreeMap::<_, Vec<_>>::new();
    for (id, frames) in interpreter.threads(view) {
        let id = if interpreter.minor > 10 { id } else { tid_of(id).map_or(id, u64::from) };
        // A thread has a state in each interpreter that it has entered.
        let stack = stacks.entry(id).or_default();
        if stack.is_empty() {
            *stack = frames;
        }
    }
    Some(stacks)
}
