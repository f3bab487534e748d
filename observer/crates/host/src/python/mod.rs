//! Reading a CPython interpreter from outside: 3.10 to 3.14, stripped or not, with or without the GIL.
//!
//! Its memory changes while we read, and may be hostile. Whatever does not check out gives no frame,
//! never a wrong one.

mod code;
mod layout;
mod lines;
mod pages;
mod stacks;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use observer_ebpf::PythonLayout;

pub use self::code::CodeObject;
use self::layout::ObjectOffsets;
pub(crate) use self::stacks::{PythonStacks, RawStack};
use crate::elf::Elf;
use crate::target::{Mapping, Mappings, ProcView};
use crate::timeout::{BlockingResource, with_timeout};

#[derive(Clone, Copy)]
pub struct Interpreter {
    /// The `x` of 3.x.
    pub minor: u8,
    pub layout: PythonLayout,
    objects: ObjectOffsets,
    code_type: u64,
}

/// An interpreter that we cannot read, with its minor version if that is known.
pub struct UnsupportedInterpreter(pub Option<u8>);

/// A process's memory.
pub struct ProcessMemory {
    file: Arc<File>,
    tid: u32,
}

impl ProcessMemory {
    pub fn open(view: ProcView) -> Option<Self> {
        Some(Self { file: File::open(view.path("mem")).ok()?.into(), tid: view.tid })
    }

    fn bytes(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let (file, mut bytes) = (self.file.clone(), vec![0; length]);
        let read = move || file.read_exact_at(&mut bytes, address).map(|()| bytes);
        with_timeout(BlockingResource::Memory(self.tid), read).ok()
    }

    fn value<T: bytemuck::Pod>(&self, address: u64) -> Option<T> {
        self.bytes(address, size_of::<T>()).map(|bytes| bytemuck::pod_read_unaligned(&bytes))
    }

    fn member(&self, object: u64, offset: u64) -> Option<u64> {
        self.value(object.checked_add(offset)?)
    }
}

impl Interpreter {
    /// `None` in a process that has no interpreter.
    pub fn find(
        view: ProcView,
        mappings: &Mappings,
    ) -> Option<Result<Self, UnsupportedInterpreter>> {
        let is_named = |mapping: &&Mapping| {
            mapping.file_name().trim_start_matches("lib").starts_with("python")
        };
        // A program of any name can have the interpreter linked in.
        let program = std::fs::read_link(view.path("exe")).ok()?;
        let is_program = |mapping: &&Mapping| program.to_string_lossy().starts_with(&*mapping.path);
        let mut files =
            mappings.files().filter(|mapping| is_named(mapping) || is_program(mapping)).take(8);
        files.find_map(|mapping| Self::in_file(view, mapping))
    }

    fn in_file(view: ProcView, mapping: &Mapping) -> Option<Result<Self, UnsupportedInterpreter>> {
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
        let memory = ProcessMemory::open(view)?;
        let minor = match version {
            Some(address) => memory
                .value::<u32>(address)
                .filter(|version| version >> 24 == 3)
                .map(|version| (version >> 16) as u8),
            None => new_in_3_10.map(|_| 10),
        };
        let known = || {
            let (minor, code_type) = (minor?, code_type?);
            // A debug build can put more in every object, and says so only since 3.13.
            let (layout, objects) = layout::of(minor, runtime?, &memory)
                .filter(|_| is_debug.is_none() || minor >= 13)?;
            Some(Self { minor, layout, objects, code_type })
        };
        Some(known().ok_or(UnsupportedInterpreter(minor)))
    }
}
