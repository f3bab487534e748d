//! What each thread of a process is doing. Nothing is stopped or signalled.

mod compare;
mod native;
pub mod profile;
mod sampler;
mod unwind;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use observer_model::{Frame, Pid, Thread, wait};

pub use self::compare::compare;
use self::unwind::{Detail, Unwinder};
use crate::python::{Interpreter, Stacks};
use crate::target::{Mappings, View};

/// A rank of a large job has a few hundred.
const MAX_THREADS: usize = 1024;
/// A running thread can be caught at an instruction that cannot be unwound.
const ATTEMPTS: usize = 3;
/// For all running threads of a process to get a CPU, on a machine that is oversubscribed.
const SAMPLING: Duration = Duration::from_secs(1);

/// One process at one moment.
#[derive(Default)]
pub struct Threads {
    pub threads: Vec<Thread>,
    /// What is missing from them, and why.
    pub problem: Option<&'static str>,
    /// How often each thread has left a CPU.
    switches: BTreeMap<u32, u64>,
    /// Read and written by system calls, whether or not a disk had a part in it.
    moved_bytes: Option<u64>,
    has_nccl: bool,
}

pub struct Reader {
    unwinder: Unwinder,
    /// Whether it may open perf events.
    samples: bool,
}

impl Reader {
    pub fn new(samples: bool) -> Self {
        Self { unwinder: Unwinder::new(Detail::Lines), samples }
    }

    pub fn read(&mut self, pid: Pid) -> Threads {
        let mut views: Vec<_> = View::threads(pid).take(MAX_THREADS + 1).collect();
        let are_too_many = views.split_off(views.len().min(MAX_THREADS)).pop().is_some();
        let space = View::live(pid)
            .filter(|view| std::fs::File::open(view.path("mem")).is_ok())
            .and_then(|view| Some((view, Mappings::read(view).ok()?)));
        let space = space.as_ref().map(|(view, mappings)| (*view, mappings));
        let mut python = space.and_then(python_stacks);
        let sample_until = self.samples.then(|| Instant::now() + SAMPLING);

        let (mut threads, mut stacks, mut switches) = (Vec::new(), Vec::new(), BTreeMap::new());
        for view in views {
            let Some(status) = Status::of(view) else { continue };
            let python_stack =
                python.as_mut().map(|it| it.remove(&status.inner_tid).unwrap_or_default());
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
                wchan: text(view, "wchan").filter(|name| !name.is_empty() && name != "0"),
                python_stack,
                ..Thread::default()
            });
        }
        self.unwinder.name(stacks.iter().flatten());
        for (thread, stack) in threads.iter_mut().zip(&stacks) {
            thread.native_stack = stack.as_ref().map(|it| self.unwinder.frames(it));
        }
        let unmatched =
            python.into_iter().flat_map(BTreeMap::into_values).filter(|it| !it.is_empty());
        let room = MAX_THREADS - threads.len();
        threads.extend(unmatched.take(room).map(|it| Thread {
            pid,
            python_stack: Some(it),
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
            mappings.files().any(|it| wait::is_collective_library(it.file_name()))
        });
        let moved_bytes = moved_bytes(pid).map(|(read, written)| read.saturating_add(written));
        Threads { threads, problem, switches, moved_bytes, has_nccl }
    }
}

/// What a process has read and written, to files, pipes and terminals alike.
pub fn moved_bytes(pid: Pid) -> Option<(u64, u64)> {
    let io = procfs::process::Process::new(pid.0.try_into().ok()?).ok()?.io().ok()?;
    Some((io.rchar, io.wchar))
}

fn text(view: View, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&view.read(name, 16384).ok()?).into_owned())
}

struct Status {
    name: Option<String>,
    state: Option<String>,
    /// The id that the thread has in its own namespace.
    inner_tid: u64,
    switches: u64,
}

impl Status {
    /// `None` if the thread has gone.
    fn of(view: View) -> Option<Self> {
        let status = text(view, "status")?;
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
        let last_number = |name| field(name)?.split('\t').next_back()?.parse::<u64>().ok();
        let state = field("State").and_then(|it| it.split_once('(')?.1.strip_suffix(')'));
        let switches = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(last_number);
        Some(Self {
            name: field("Name").map(String::from),
            state: state.map(String::from),
            inner_tid: last_number("NSpid").unwrap_or(view.tid.into()),
            switches: switches.into_iter().flatten().sum(),
        })
    }
}

/// By the id that each thread has in its own namespace, as far as that can be told.
fn python_stacks((view, mappings): (View, &Mappings)) -> Option<BTreeMap<u64, Vec<Frame>>> {
    Some(Stacks::new(Interpreter::find(view, mappings)?.ok()?, view)?.all())
}
