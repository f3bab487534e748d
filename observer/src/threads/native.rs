//! The native stack of a blocked thread. The kernel shows its stack pointer and program counter,
//! and no other register.

use std::collections::BTreeMap;

use crate::{
    elf,
    record::Frame,
    target::{Location, Mappings, Symbolizer, View},
};

/// A framework's frames are large, and the interpreter puts many of its own between them.
const STACK_BYTES: usize = 256 << 10;
const MAX_FRAMES: usize = 64;
/// So that a thread's record fits the journal.
const MAX_NAME_CHARS: usize = 256;
/// A thread that wakes while it is read is read again.
const ATTEMPTS: usize = 3;
/// Stands for a frame pointer that no frame so far has saved.
const UNKNOWN: u64 = 0;

pub(super) struct Unwinder<'a> {
    view: View,
    mappings: &'a Mappings,
    symbolizer: Symbolizer,
}

impl<'a> Unwinder<'a> {
    pub fn new(view: View, mappings: &'a Mappings) -> Self {
        Self { view, mappings, symbolizer: Symbolizer::default() }
    }

    /// Innermost first. `None` for a thread that does not hold still.
    pub fn stack(&mut self, thread: View) -> Option<Vec<Location>> {
        let (top, bytes) = (0..ATTEMPTS).find_map(|_| {
            let before = thread.read("syscall", 256).ok()?;
            let top = top_frame(str::from_utf8(&before).ok()?)?;
            let bytes = self.view.memory(top.stack_pointer, STACK_BYTES).ok()?;
            (thread.read("syscall", 256).ok()? == before).then_some((top, bytes))
        })?;
        let word = |address: u64| {
            let offset = usize::try_from(address.checked_sub(top.stack_pointer)?).ok()?;
            Some(u64::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
        };
        let mut next = Some(top);
        let step = || {
            let mut frame = next.take()?;
            let location = self.locate(frame.return_address.checked_sub(1)?)?;
            next = location.elf.unwind_rule(location.address).and_then(|rule| {
                if rule.from_frame_pointer && frame.frame_pointer == UNKNOWN {
                    let frame_bytes = location.elf.frame_bytes(rule.function)?;
                    frame.frame_pointer = frame.stack_pointer.checked_add(frame_bytes)?;
                }
                rule.caller(frame, word).filter(|it| it.stack_pointer > frame.stack_pointer)
            });
            Some(location)
        };
        Some(std::iter::from_fn(step).take(MAX_FRAMES).collect())
    }

    fn locate(&mut self, address: u64) -> Option<Location> {
        let mapping = self.mappings.at(address).filter(|it| it.inode != 0)?;
        self.symbolizer.locate(self.view, mapping, address).filter(Location::is_code)
    }
}

/// From `NUMBER ARGUMENTS... SP PC`, or `-1 SP PC` outside a system call. `running` gives `None`.
fn top_frame(syscall: &str) -> Option<elf::Frame> {
    let mut words = syscall.split_whitespace().rev();
    let mut hex = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let (counter, stack_pointer) = (hex()?, hex().filter(|&it| it != 0)?);
    // After a system call it points past its instruction, as a return address does.
    let return_address = counter.checked_add(u64::from(syscall.starts_with('-')))?;
    Some(elf::Frame { return_address, stack_pointer, frame_pointer: UNKNOWN })
}

/// Names the frames of all stacks, with one pass over each file.
pub(super) fn frames(stacks: &[Option<Vec<Location>>]) -> Vec<Option<Vec<Frame>>> {
    let key = |location: &Location| (location.path.clone(), location.address);
    let places: BTreeMap<_, _> =
        stacks.iter().flatten().flatten().map(|it| (key(it), it)).collect();
    let named = Location::frames(&places.values().copied().collect::<Vec<_>>()).into_iter();
    let cut =
        |it: Frame| Frame { function: it.function.chars().take(MAX_NAME_CHARS).collect(), ..it };
    let named: BTreeMap<_, _> = places.into_keys().zip(named.map(cut)).collect();
    let name = |stack: &Vec<Location>| stack.iter().map(|it| named[&key(it)].clone()).collect();
    stacks.iter().map(|stack| stack.as_ref().map(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_blocked_thread_has_a_top_frame() {
        let top = |text| top_frame(text).map(|it| (it.stack_pointer, it.return_address));
        assert_eq!(top("202 0x1 0x2 0x3 0x4 0x5 0x6 0x7f00 0x40\n"), Some((0x7f00, 0x40)));
        assert_eq!(top("-1 0x7f00 0x40\n"), Some((0x7f00, 0x41)));
        assert_eq!([top("running\n"), top("-1 0x0 0x0\n"), top("")], [None; 3]);
    }
}
