//! Reading the stacks of every thread of a process.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use observer_model::{Frame, Pid, Thread, wait};

use super::status::{ThreadStatus, read_text};
use super::unwind::{FrameDetail, Unwinder};
use super::{ProcessStacks, moved_bytes, native};
use crate::python::{Interpreter, PythonStacks};
use crate::target::{Mappings, ProcView};

/// A rank of a large job has a few hundred.
const MAX_THREADS: usize = 1024;
/// A running thread can be caught at an instruction that cannot be unwound.
const ATTEMPTS: usize = 3;
/// For all running threads of a process to get a CPU, on a machine that is oversubscribed.
const SAMPLING: Duration = Duration::from_secs(1);

pub struct StackReader {
    unwinder: Unwinder,
    /// Whether it may open perf events.
    samples: bool,
}

impl StackReader {
    pub fn new(samples: bool) -> Self {
        Self { unwinder: Unwinder::new(FrameDetail::Lines), samples }
    }

    pub fn read(&mut self, pid: Pid) -> ProcessStacks {
        let mut views: Vec<_> = ProcView::threads(pid).take(MAX_THREADS + 1).collect();
        let are_too_many = views.split_off(views.len().min(MAX_THREADS)).pop().is_some();
        let space = ProcView::live(pid)
            .filter(|view| std::fs::File::open(view.path("mem")).is_ok())
            .and_then(|view| Some((view, Mappings::read(view).ok()?)));
        let space = space.as_ref().map(|(view, mappings)| (*view, mappings));
        let mut python = space.and_then(python_stacks);
        let sample_until = self.samples.then(|| Instant::now() + SAMPLING);

        let (mut threads, mut stacks, mut switches) = (Vec::new(), Vec::new(), BTreeMap::new());
        for view in views {
            let Some(status) = ThreadStatus::of(view) else { continue };
            let python_stack = python
                .as_mut()
                .map(|by_thread| by_thread.remove(&status.inner_tid).unwrap_or_default());
            stacks.push(space.and_then(|space| {
                let copies = std::iter::from_fn(|| native::copy(view, sample_until)).take(ATTEMPTS);
                let mut last = None;
                for (top, bytes) in copies {
                    if last.insert(self.unwinder.unwind(space, top, &bytes)).has_caller() {
                        break;
                    }
                }
                last
            }));
            switches.insert(view.tid, status.switches);
            threads.push(Thread {
                pid,
                tid: Some(view.tid),
                name: status.name,
                state: status.state,
                wchan: read_text(view, "wchan").filter(|name| !name.is_empty() && name != "0"),
                python_stack,
                ..Thread::default()
            });
        }
        self.unwinder.name(stacks.iter().flatten());
        for (thread, stack) in threads.iter_mut().zip(&stacks) {
            thread.native_stack = stack.as_ref().map(|stack| self.unwinder.frames(stack));
        }
        let unmatched =
            python.into_iter().flat_map(BTreeMap::into_values).filter(|stack| !stack.is_empty());
        let room = MAX_THREADS - threads.len();
        threads.extend(unmatched.take(room).map(|stack| Thread {
            pid,
            python_stack: Some(stack),
            ..Thread::default()
        }));
        let problem = match space {
            None if threads.is_empty() => Some("it had exited"),
            None => Some("its memory cannot be read, which takes root or CAP_SYS_PTRACE"),
            Some(_) => {
                are_too_many.then_some("it has over 1,024 threads, and the rest were not read")
            }
        };
        let has_nccl = space.is_some_and(|(_, mappings)| {
            mappings.files().any(|mapping| wait::is_collective_library(mapping.file_name()))
        });
        let moved_bytes = moved_bytes(pid).map(|(read, written)| read.saturating_add(written));
        ProcessStacks { threads, problem, switches, moved_bytes, has_nccl }
    }
}

/// By the id that each thread has in its own namespace, as far as that can be told.
fn python_stacks((view, mappings): (ProcView, &Mappings)) -> Option<BTreeMap<u64, Vec<Frame>>> {
    Some(PythonStacks::new(Interpreter::find(view, mappings)?.ok()?, view)?.all())
}
