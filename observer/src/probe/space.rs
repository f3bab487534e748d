//! One process's address space, read when an address needs explaining.

use observer_ebpf::Stack;

use super::Kit;
use crate::{
    elf::Frame,
    target::{Location, Mapping, Mappings, View},
};

/// Reading the mappings takes the process's own lock, so a stream of unknown addresses must not
/// cause a stream of reads.
const FRESH_NS: u64 = 100_000_000;
const MAX_FRAMES: usize = 32;

pub(super) struct Space {
    pub view: View,
    mappings: Mappings,
    read_ns: u64,
}

impl Space {
    pub fn new(view: View) -> Self {
        Self { view, mappings: Mappings::default(), read_ns: 0 }
    }

    /// The snapshot is out of date, or has not been needed for a while.
    pub fn forget(&mut self) {
        *self = Self::new(self.view);
    }

    /// `Err` when the mappings cannot be read.
    pub fn mapping(&mut self, kit: &Kit, address: u64) -> Result<Option<&Mapping>, ()> {
        let now_ns = kit.clock.now_ns();
        if self.mappings.at(address).is_none() && now_ns > self.read_ns + FRESH_NS {
            self.read_ns = now_ns;
            self.mappings =
                Mappings::read(self.view).unwrap_or_else(|_| std::mem::take(&mut self.mappings));
        }
        if self.mappings.is_empty() { Err(()) } else { Ok(self.mappings.at(address)) }
    }

    pub fn locate(&mut self, kit: &mut Kit, address: u64) -> Option<Location> {
        let view = self.view;
        let mapping = self.mapping(kit, address).ok()?.filter(|it| it.inode != 0)?;
        kit.symbolizer.locate(view, mapping, address)
    }

    /// The call instruction of each frame, innermost first.
    pub fn unwind(&mut self, kit: &mut Kit, stack: &Stack) -> impl Iterator<Item = Location> {
        let &Stack { return_address, stack_pointer, frame_pointer, ref bytes } = stack;
        let word = move |address: u64| {
            let offset = usize::try_from(address.checked_sub(stack_pointer)?).ok()?;
            Some(u64::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
        };
        let mut next = Some(Frame { return_address, stack_pointer, frame_pointer });
        let step = move || {
            let frame = next.take()?;
            let location = self.locate(kit, frame.return_address.checked_sub(1)?)?;
            next = location.elf.caller(location.address, frame, word);
            Some(location)
        };
        std::iter::from_fn(step).take(MAX_FRAMES)
    }
}
