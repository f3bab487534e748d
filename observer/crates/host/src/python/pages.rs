//! Reading many words from a few pages. A stack's frames lie close together, so this takes a tenth
//! of the system calls, and leaves a running thread less time to change them.

use std::cell::{Cell, RefCell};

use super::ProcessMemory;

/// No system has smaller pages, so a read never spans one that is mapped and one that is not.
const PAGE_BYTES: u64 = 4096;
/// Past this, the oldest is read again when it is needed.
const MAX_PAGES: usize = 16;

/// A process's pages, each as it was when first asked for.
pub(super) struct PageCache<'a> {
    memory: &'a ProcessMemory,
    pages: RefCell<Vec<(u64, Vec<u8>)>>,
    pub has_failed: Cell<bool>,
}

impl<'a> PageCache<'a> {
    pub fn new(memory: &'a ProcessMemory) -> Self {
        Self { memory, pages: RefCell::default(), has_failed: Cell::new(false) }
    }

    /// 0 if it cannot be read.
    pub fn word(&self, address: u64) -> u64 {
        let word = self.read(address);
        self.has_failed.set(self.has_failed.get() || word.is_none());
        word.unwrap_or(0)
    }

    fn read(&self, address: u64) -> Option<u64> {
        let (start, mut pages) = (address & !(PAGE_BYTES - 1), self.pages.borrow_mut());
        if !pages.iter().any(|page| page.0 == start) {
            pages.truncate(MAX_PAGES - 1);
            pages.insert(0, (start, self.memory.bytes(start, PAGE_BYTES as usize)?));
        }
        let (_, bytes) = pages.iter().find(|page| page.0 == start)?;
        Some(u64::from_ne_bytes(*bytes[(address - start) as usize..].first_chunk()?))
    }
}
