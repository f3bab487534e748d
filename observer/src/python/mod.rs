//! Reading a CPython interpreter from outside: 3.10 to 3.14, stripped or not.
//!
//! Its memory changes while we read, and may be hostile. Whatever does not check out gives no frame,
//! never a wrong one.

mod code;
mod layout;
mod lines;

use std::{fs::File, os::unix::fs::FileExt};

use observer_ebpf::{PythonFrame, PythonLayout};

pub(crate) use self::code::Code;
use self::layout::Objects;
use crate::{
    elf::Elf,
    record::Frame,
    target::{Mapping, Mappings, View},
};

const MAX_THREADS: usize = 4096;
/// Deep enough to reach a program's own code from inside a framework.
const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct Interpreter {
    /// The `x` of 3.x.
    pub minor: u8,
    pub layout: PythonLayout,
    objects: Objects,
    code_type: u64,
}

/// An interpreter that we cannot read, with its version if it tells.
pub(crate) struct Unknown(pub Option<u8>);

/// A process's memory.
pub(crate) struct Memory(File);

impl Memory {
    pub fn open(view: View) -> Option<Self> {
        File::open(view.path("mem")).ok().map(Self)
    }

    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact_at(&mut bytes, address).ok().map(|()| bytes)
    }

    fn value<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        self.bytes(address, size_of::<T>()).map(|it| bytemuck::pod_read_unaligned(&it))
    }

    fn member(&self, object: u64, offset: u64) -> Option<u64> {
        self.value(object.checked_add(offset)?)
    }
}

impl Interpreter {
    /// `None` in a process that has no interpreter.
    pub fn find(view: View, mappings: &Mappings) -> Option<Result<Self, Unknown>> {
        let is_named =
            |it: &&Mapping| it.file_name().trim_start_matches("lib").starts_with("python");
        // A program of any name can have the interpreter linked in.
        let program = std::fs::read_link(view.path("exe")).ok()?;
        let is_program = |it: &&Mapping| program.to_string_lossy().starts_with(&*it.path);
        let mut files = mappings.files().filter(|it| is_named(it) || is_program(it)).take(8);
        files.find_map(|mapping| Self::in_file(view, mapping))
    }

    fn in_file(view: View, mapping: &Mapping) -> Option<Result<Self, Unknown>> {
        let elf = Elf::parse(mapping.open(view).ok()?).ok()?;
        let bias = mapping.range.start.wrapping_sub(elf.address_at(0)?);
        let names = [
            "Py_GetVersion",
            "_PyRuntime",
            "PyCode_Type",
            "Py_Version",
            "PyAIter_Check",
            "_Py_RefTotal",
        ];
        let [any, runtime, code_type, version, new_in_3_10, is_debug] =
            elf.exports(names).map(|address| Some(address?.wrapping_add(bias)));
        any?;
        let memory = Memory::open(view)?;
        let minor = match version {
            Some(address) => {
                memory.value::<u32>(address).filter(|it| it >> 24 == 3).map(|it| (it >> 16) as u8)
            }
            None => new_in_3_10.map(|_| 10),
        };
        let known = || {
            let (minor, code_type) = (minor?, code_type?);
            // A debug build can put more in every object, and says so only since 3.13.
            let (layout, objects) = layout::of(minor, runtime?, &memory)
                .filter(|_| is_debug.is_none() || minor >= 13)?;
            Some(Self { minor, layout, objects, code_type })
        };
        Some(known().ok_or(Unknown(minor)))
    }

    /// Each thread's frames, innermost first, by the id that the thread has in its own namespace.
    /// Python 3.10 does not keep that id, and gives the thread's `pthread_t`.
    pub fn threads(&self, view: View) -> Vec<(u64, Vec<Frame>)> {
        let Some(memory) = Memory::open(view) else { return Vec::new() };
        let (layout, memory) = (&self.layout, &memory);
        let word = |address| memory.value(address).unwrap_or(0);
        let list = move |first: u64, next: u64| {
            std::iter::successors(Some(first), move |it| memory.member(*it, next))
                .take_while(|&it| it != 0)
        };
        let interpreters =
            list(word(layout.interpreters), layout.interpreter_next).take(MAX_THREADS);
        let threads = interpreters.flat_map(|it| {
            list(word(it.wrapping_add(layout.interpreter_threads)), layout.thread_next)
        });
        let describe = |frame| {
            let (code, position, _) = layout.frame(frame, word);
            let stamp = observer_ebpf::stamp(&memory.value(code.checked_add(layout.code_stamp)?)?);
            let frame = PythonFrame { code, position, stamp };
            Code::read(self, memory, &frame)?.frame(position)
        };
        let frames =
            |thread| list(layout.top_frame(thread, word), layout.frame_previous).take(MAX_DEPTH);
        (threads.take(MAX_THREADS))
            .map(|it| {
                (
                    word(it.wrapping_add(self.objects.thread_number)),
                    frames(it).filter_map(describe).collect(),
                )
            })
            .collect()
    }
}
