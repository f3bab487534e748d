//! From addresses in a process to files and function names.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::rc::Rc;
use std::{fmt, io};

use observer_model::Frame;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Mapping, ProcView};
use crate::elf::Elf;

/// Each costs a descriptor. Calls to a GPU come through a handful of files.
const MAX_OPEN_FILES: usize = 128;
/// Longer than all but a few of PyTorch's kernels, which are cut here.
const MAX_DEMANGLED: usize = 4096;
/// It has a few pages.
const MAX_VDSO_BYTES: u64 = 256 << 10;

/// A place in a file. It stays valid after the process has gone.
#[derive(Clone)]
pub struct CodeLocation {
    pub elf: Rc<Elf>,
    pub path: Rc<str>,
    /// The link-time address.
    pub address: u64,
}

#[derive(Default)]
pub struct Symbolizer {
    files: HashMap<(u64, u64, Rc<str>), Rc<Elf>>,
}

impl Symbolizer {
    pub fn locate(
        &mut self,
        view: ProcView,
        mapping: &Mapping,
        address: u64,
    ) -> Option<CodeLocation> {
        let key = (mapping.device, mapping.inode, mapping.path.clone());
        if !self.files.contains_key(&key) {
            let file = if mapping.is_vdso() { copy(view, mapping) } else { mapping.open(view) };
            let elf = Elf::parse(file.ok()?).ok()?;
            if self.files.len() >= MAX_OPEN_FILES {
                self.files.clear();
            }
            self.files.insert(key.clone(), Rc::new(elf));
        }
        let elf = self.files[&key].clone();
        let address =
            elf.address_at((address - mapping.range.start).checked_add(mapping.offset)?)?;
        Some(CodeLocation { elf, path: key.2, address })
    }

    /// An open file keeps its disk space and its mount in use.
    pub fn close_unused(&mut self) {
        self.files.retain(|_, elf| Rc::strong_count(elf) > 1);
    }
}

impl Mapping {
    /// The kernel's own library, in which a thread that spins on the clock is mostly found.
    pub fn is_vdso(&self) -> bool {
        *self.path == *"[vdso]"
    }
}

/// Copies a library that has no file into one.
fn copy(view: ProcView, mapping: &Mapping) -> io::Result<File> {
    let length = (mapping.range.end - mapping.range.start).min(MAX_VDSO_BYTES);
    let mut file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC)?);
    file.write_all(&view.memory(mapping.range.start, length as usize)?)?;
    Ok(file)
}

impl CodeLocation {
    /// The function at each location, with one pass over each file's symbols.
    pub fn functions(locations: &[&Self]) -> Vec<Option<String>> {
        Self::by_file(locations, Elf::names_at)
    }

    /// With their source lines, where there is debug information.
    pub fn frames(locations: &[&Self]) -> Vec<Frame> {
        let lines =
            Self::by_file(locations, |elf, addresses| elf.lines_at(addresses).unwrap_or_default());
        let frames = Self::frames_without_lines(locations).into_iter().zip(lines);
        let frames = frames.map(|(frame, line)| {
            let (file, line) = line.unzip();
            Frame { file, line, ..frame }
        });
        frames.collect()
    }

    pub fn frames_without_lines(locations: &[&Self]) -> Vec<Frame> {
        let frames =
            locations.iter().zip(Self::functions(locations)).map(|(location, name)| Frame {
                function: name
                    .map_or_else(|| location.file_and_offset(), |symbol| demangle(&symbol)),
                module: Some(location.path.to_string()),
                ..Frame::default()
            });
        frames.collect()
    }

    fn by_file<T: Clone>(
        locations: &[&Self],
        look_up: impl Fn(&Elf, &[u64]) -> Vec<Option<T>>,
    ) -> Vec<Option<T>> {
        let mut order: Vec<usize> = (0..locations.len()).collect();
        let file = |index: usize| Rc::as_ptr(&locations[index].elf);
        order.sort_by_key(|&index| file(index));
        let mut answers = vec![None; locations.len()];
        for same_file in order.chunk_by(|&a, &b| file(a) == file(b)) {
            let addresses: Vec<u64> =
                same_file.iter().map(|&index| locations[index].address).collect();
            let found = look_up(&locations[same_file[0]].elf, &addresses);
            for (&index, answer) in same_file.iter().zip(found) {
                answers[index] = answer;
            }
        }
        answers
    }

    pub fn is_code(&self) -> bool {
        self.elf.code_offset(self.address).is_some()
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// For a place that has no symbol: `libfoo.so+0x1234`, which `addr2line` understands.
    pub fn file_and_offset(&self) -> String {
        format!("{}+{:#x}", self.file_name(), self.address)
    }
}

/// A C++ symbol as its source spells it. Any other text is given back as it is.
pub fn demangle(symbol: &str) -> String {
    let mut text = BoundedText(String::new());
    let parsed = cpp_demangle::Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
    let result = parsed.map(|symbol| symbol.structured_demangle(&mut text, &Default::default()));
    if result == Some(Ok(())) || text.0.len() >= MAX_DEMANGLED { text.0 } else { symbol.into() }
}

/// A string that stops growing. Back references let a short symbol spell out gigabytes.
struct BoundedText(String);

impl fmt::Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() >= MAX_DEMANGLED {
            return Err(fmt::Error);
        }
        self.0.push_str(text);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cpp_symbols_are_demangled() {
        assert_eq!(demangle("_Z5saxpyifPfS_"), "saxpy(int, float, float*, float*)");
        for plain in ["f", "triton_poi_fused_0", "_Zbroken"] {
            assert_eq!(demangle(plain), plain);
        }
    }
}
