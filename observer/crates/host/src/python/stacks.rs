//! The frames of an interpreter's threads.

use std::collections::{BTreeMap, HashMap};

use observer_ebpf::PythonFrame;
use observer_model::Frame;

use super::{CodeObject, Interpreter, ProcessMemory};
use crate::target::ProcView;

const MAX_THREADS: usize = 4096;
/// Deep enough to reach a program's own code from inside a framework.
const MAX_DEPTH: usize = 128;
/// The code objects of a training step take about a tenth of this.
const MAX_REMEMBERED_BYTES: usize = 1 << 20;
/// Where glibc keeps a thread's id, in what its `pthread_t` points to.
const PTHREAD_TID: u64 = if cfg!(target_arch = "aarch64") { 0xd0 } else { 0x2d0 };

/// Threads are named by the id that they have in their own namespace. Frames are innermost first.
pub(crate) struct PythonStacks {
    interpreter: Interpreter,
    memory: ProcessMemory,
    /// By address and stamp.
    codes: HashMap<(u64, u64), CodeObject>,
    code_bytes: usize,
}

impl PythonStacks {
    pub fn new(interpreter: Interpreter, view: ProcView) -> Option<Self> {
        let memory = ProcessMemory::open(view)?;
        Some(Self { interpreter, memory, codes: HashMap::new(), code_bytes: 0 })
    }

    /// False once the process has started another program, or exited.
    pub fn is_current(&self) -> bool {
        self.memory.value::<u64>(self.interpreter.layout.interpreters).is_some()
    }

    pub fn all(&mut self) -> BTreeMap<u64, Vec<Frame>> {
        let mut stacks = BTreeMap::<_, Vec<_>>::new();
        for (id, state) in self.states().collect::<Vec<_>>() {
            let stack = stacks.entry(id).or_default();
            if stack.is_empty() {
                *stack = self.describe(self.walk(state));
            }
        }
        stacks
    }

    pub fn of(&mut self, thread: u64) -> Vec<Frame> {
        let stacks =
            self.states().filter(|(id, _)| *id == thread).map(|(_, state)| self.walk(state));
        let stack = { stacks }.find(|stack| !stack.is_empty());
        self.describe(stack.unwrap_or_default())
    }

    /// A thread has a state in each interpreter that it has entered.
    fn states(&self) -> impl Iterator<Item = (u64, u64)> {
        let Interpreter { layout, objects, minor, .. } = self.interpreter;
        let interpreters = self.list(self.word(layout.interpreters), layout.interpreter_next);
        let states = interpreters.take(MAX_THREADS).flat_map(move |interpreter| {
            self.list(
                self.word(interpreter.wrapping_add(layout.interpreter_threads)),
                layout.thread_next,
            )
        });
        states.take(MAX_THREADS).map(move |state| {
            let id = self.word(state.wrapping_add(objects.thread_number));
            // Python 3.10 keeps only the thread's `pthread_t`.
            let tid = (minor == 10).then(|| self.memory.value::<u32>(id.checked_add(PTHREAD_TID)?));
            (tid.flatten().filter(|&tid| tid != 0).map_or(id, u64::from), state)
        })
    }

    /// As few reads as can be, since a running thread's frames change meanwhile.
    fn walk(&self, state: u64) -> Vec<(u64, u64)> {
        let (layout, word) = (&self.interpreter.layout, |address| self.word(address));
        let mut next = layout.top_frame(state, word);
        let step = || {
            let (code, position, previous) =
                layout.frame(Some(next).filter(|&address| address != 0)?, word);
            next = previous;
            Some((code, position))
        };
        std::iter::from_fn(step).take(MAX_DEPTH).collect()
    }

    fn describe(&mut self, stack: Vec<(u64, u64)>) -> Vec<Frame> {
        stack.into_iter().filter_map(|(code, position)| self.frame(code, position)).collect()
    }

    fn frame(&mut self, code: u64, position: u64) -> Option<Frame> {
        let words = self.memory.value(code.checked_add(self.interpreter.layout.code_stamp)?)?;
        let stamp = observer_ebpf::stamp(&words);
        if !self.codes.contains_key(&(code, stamp)) {
            let frame = PythonFrame { code, position, stamp };
            let read = CodeObject::read(&self.interpreter, &self.memory, &frame)?;
            self.code_bytes += read.bytes();
            if self.code_bytes > MAX_REMEMBERED_BYTES {
                (self.codes, self.code_bytes) = (HashMap::new(), read.bytes());
            }
            self.codes.insert((code, stamp), read);
        }
        self.codes[&(code, stamp)].frame(position)
    }

    fn word(&self, address: u64) -> u64 {
        self.memory.value(address).unwrap_or(0)
    }

    fn list(&self, first: u64, next: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(first), move |node| self.memory.member(*node, next))
            .take_while(|&node| node != 0)
    }
}
