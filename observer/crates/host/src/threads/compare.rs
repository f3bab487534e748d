//! Comparing two snapshots of a process, to tell one that is stuck from one that works.

use observer_model::{
    Activity, Frame, Pid, StalledProcess, Thread, Wait, WaitKind, blame, parts, wait,
};

use super::ProcessStacks;

/// More than a heartbeat or a progress bar writes between two snapshots.
const MOVED_BYTES: u64 = 64 << 10;
/// So that the record of a large job fits the journal.
const MAX_PLACE_CHARS: usize = 400;

/// Parts of the kernel's functions, and of Python's paths, in which a thread waits for a child.
const CHILD_WAITS: [&str; 2] = ["do_wait", "pipe"];
const CHILD_MODULES: [&str; 5] =
    ["/subprocess.py", "/multiprocessing/", "/concurrent/", "/joblib/", "/utils/data/"];

/// One thread in both snapshots.
struct ThreadPair<'a> {
    before: &'a Thread,
    now: &'a Thread,
    woke: bool,
}

pub fn compare(pid: Pid, first: &ProcessStacks, second: Option<&ProcessStacks>) -> StalledProcess {
    let latest = second.unwrap_or(first);
    let pairs = second.iter().flat_map(|stacks| &stacks.threads).filter_map(|now| {
        let before = first.threads.iter().find(|thread| thread.tid == now.tid)?;
        let woke = first.switches.get(&now.tid?) != latest.switches.get(&now.tid?);
        Some(ThreadPair { before, now, woke })
    });
    let pairs: Vec<_> = pairs.collect();
    let mut waiters: Vec<_> = pairs.iter().filter_map(|pair| Some((pair, pair.wait()?))).collect();
    // A worker of gloo's knows which collective it is, and the thread that called has the line.
    let named =
        waiters.iter().map(|(_, wait)| wait).find(|wait| is_named_collective(wait)).cloned();
    waiters.retain(|(_, wait)| wait.kind != WaitKind::Input);
    waiters.sort_by_key(|(pair, wait)| (python(pair.now).is_empty(), wait.kind));
    let main = pairs.iter().find(|pair| pair.now.state.as_deref() != Some("zombie"));

    let mut stalled = StalledProcess {
        pid,
        has_nccl: latest.has_nccl,
        listens: latest
            .threads
            .iter()
            .any(|thread| wait::is_listening(python(thread), native(thread))),
        has_group: (latest.threads.iter().filter_map(|thread| thread.name.as_deref()))
            .any(wait::is_group_thread),
        has_task: (latest.threads.iter().filter_map(|thread| parts::inside_worker(python(thread))))
            .any(|inside| !parts::is_idle_worker(inside)),
        ..StalledProcess::default()
    };
    let key = waiters.first().map(|(pair, _)| *pair).or(main);
    let thread = key.map(|pair| pair.now).or(latest.threads.first());
    stalled.tid = thread.and_then(|thread| thread.tid);
    // Autograd's threads have no Python frames of their own.
    let with_line = [thread, main.map(|pair| pair.now)].into_iter().flatten();
    stalled.place = with_line.min_by_key(|thread| python(thread).is_empty()).and_then(place);
    let Some(key) = key else { return stalled };
    stalled.ignores_children = ignores_children(key.now);
    stalled.wait = key
        .wait()
        .map(|own| if own.function == wait::UNNAMED { named.unwrap_or(own) } else { own });
    stalled.activity = key.activity();
    let moved = latest.moved_bytes.zip(first.moved_bytes).map(|(a, b)| a.saturating_sub(b));
    let computes = |pair: &ThreadPair| is_running(pair.now) && pair.activity() == Activity::Working;
    let works = moved >= Some(MOVED_BYTES) || pairs.iter().any(computes);
    if works && waiters.is_empty() && stalled.activity != Activity::Stopped {
        stalled.activity = Activity::Working;
    }
    stalled
}

impl ThreadPair<'_> {
    fn wait(&self) -> Option<Wait> {
        let of = |thread| wait::of(python(thread), native(thread));
        let is_same_line = python(self.before) == python(self.now);
        of(self.now).filter(|wait| is_same_line && of(self.before).as_ref() == Some(wait))
    }

    fn activity(&self) -> Activity {
        let is_read = |thread: &Thread| thread.native_stack.is_some() || !python(thread).is_empty();
        match self.now.state.as_deref() {
            Some("stopped" | "tracing stop") => Activity::Stopped,
            Some("disk sleep") => Activity::DiskSleep,
            _ if !self.woke && !is_running(self.now) => Activity::Sleeping,
            _ if !is_read(self.before) || !is_read(self.now) => Activity::Unknown,
            _ if self.has_moved() || wait::is_compiling(native(self.now)) => Activity::Working,
            _ if is_running(self.before) && is_running(self.now) => Activity::Spinning,
            _ => Activity::Polling,
        }
    }

    /// Whether the thread is now in another function. A function that has made a call since has not
    /// moved.
    fn has_moved(&self) -> bool {
        let (before, now) = match python(self.now) {
            [] => (wait::steady_part(native(self.before)), wait::steady_part(native(self.now))),
            now => (python(self.before), now),
        };
        // Code without symbols is named by its address.
        let name = |frame: &Frame| frame.function.split("+0x").next().map(String::from);
        before.iter().rev().zip(now.iter().rev()).any(|(a, b)| name(a) != name(b))
    }
}

fn ignores_children(thread: &Thread) -> bool {
    let sleeps_in = |call| thread.wchan.as_ref().is_some_and(|wchan| wchan.contains(call));
    let mut library = python(thread).iter().take_while(|frame| !blame::is_users(frame));
    let is_in_wait = |frame: &Frame| {
        CHILD_MODULES
            .iter()
            .any(|module| frame.file.as_ref().is_some_and(|file| file.contains(module)))
    };
    !python(thread).is_empty()
        && !CHILD_WAITS.into_iter().any(sleeps_in)
        && !library.any(is_in_wait)
}

fn is_named_collective(wait: &Wait) -> bool {
    wait.kind == WaitKind::Collective && wait.function != wait::UNNAMED
}

fn is_running(thread: &Thread) -> bool {
    thread.state.as_deref() == Some("running")
}

fn python(thread: &Thread) -> &[Frame] {
    thread.python_stack.as_deref().unwrap_or_default()
}

fn native(thread: &Thread) -> &[Frame] {
    thread.native_stack.as_deref().unwrap_or_default()
}

fn place(thread: &Thread) -> Option<String> {
    let own = wait::steady_part(native(thread)).iter();
    let own: Vec<_> =
        own.filter(|frame| !wait::is_from(frame, &[super::unwind::PROBES])).cloned().collect();
    let place = blame::place(python(thread)).or_else(|| blame::place(&own))?;
    Some(place.chars().take(MAX_PLACE_CHARS).collect())
}

#[cfg(test)]
mod tests {
    use observer_model::testing::native;

    use super::*;

    fn snapshot(state: &str, switches: u64, stack: &str) -> ProcessStacks {
        let (state, native_stack) = (Some(state.into()), Some(native(stack)));
        ProcessStacks {
            threads: vec![Thread { tid: Some(1), state, native_stack, ..Thread::default() }],
            switches: [(1, switches)].into(),
            moved_bytes: Some(0),
            ..ProcessStacks::default()
        }
    }

    #[test]
    fn two_snapshots_tell_sleeping_polling_spinning_and_working_apart() {
        let compared = |first, second| compare(Pid(1), &first, Some(&second)).activity;
        let (nap, other) = ("nanosleep@libc.so.6 nap@app main@app", "sum@app main@app");
        assert_eq!(
            compared(snapshot("sleeping", 5, nap), snapshot("sleeping", 5, nap)),
            Activity::Sleeping
        );
        assert_eq!(
            compared(snapshot("sleeping", 5, nap), snapshot("sleeping", 9, nap)),
            Activity::Polling
        );
        assert_eq!(
            compared(snapshot("sleeping", 5, nap), snapshot("running", 9, other)),
            Activity::Working
        );
        let outer = snapshot("running", 5, "main@app");
        assert_eq!(compared(outer, snapshot("running", 5, other)), Activity::Spinning);
        let writer = ProcessStacks { moved_bytes: Some(1 << 20), ..snapshot("sleeping", 9, nap) };
        assert_eq!(compared(snapshot("sleeping", 5, nap), writer), Activity::Working);
    }

    #[test]
    fn only_a_wait_that_a_child_could_end_is_taken_for_one() {
        let ignores = |file, wchan: &str| {
            let python_stack = Some(vec![observer_model::testing::python_frame(file, 1, "wait")]);
            ignores_children(&Thread {
                python_stack,
                wchan: Some(wchan.into()),
                ..Thread::default()
            })
        };
        assert!(ignores("train.py", "hrtimer_nanosleep"));
        assert!(!ignores("train.py", "do_wait"));
        assert!(!ignores("/usr/lib/python3.12/subprocess.py", "hrtimer_nanosleep"));
    }

    #[test]
    fn only_a_call_that_both_snapshots_found_is_a_wait() {
        let sync = "cuStreamSynchronize@libcuda.so.1 step@app";
        let compared = |first: &str| {
            compare(Pid(1), &snapshot("running", 1, first), Some(&snapshot("running", 1, sync)))
        };
        let stuck = compared(&format!("now@[vdso] {sync}"));
        assert_eq!(stuck.wait.unwrap().function, "cuStreamSynchronize");
        assert_eq!((stuck.activity, &*stuck.place.unwrap()), (Activity::Spinning, "step (app)"));
        assert_eq!(compared("step@app").wait, None);
        assert_eq!(
            compare(Pid(1), &snapshot("running", 1, sync), None).activity,
            Activity::Unknown
        );
    }
}
