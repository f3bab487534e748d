//! Virtual memory management: memory that lives until it is both released and unmapped.

use std::collections::{BTreeMap, HashMap};

use super::{LedgerBlock, MAX_BLOCKS};

/// A handle can be given out again while its old memory is still mapped, so memory has its own id.
type BackingId = u64;

#[derive(Clone, Copy)]
struct Backing {
    handle: u64,
    block: LedgerBlock,
    references: u32,
    mappings: u32,
}

#[derive(Clone, Copy)]
struct PhysicalMapping {
    bytes: u64,
    id: BackingId,
}

#[derive(Default)]
pub(super) struct PhysicalMemory {
    next_id: BackingId,
    backings: HashMap<BackingId, Backing>,
    handles: HashMap<u64, BackingId>,
    mapped: BTreeMap<u64, PhysicalMapping>,
}

/// What a release or an unmap changed.
#[derive(Default)]
pub(super) struct PhysicalUndo {
    released: Option<(u64, BackingId)>,
    unmapped: Vec<(u64, PhysicalMapping)>,
    freed: Vec<(BackingId, Backing)>,
}

impl PhysicalUndo {
    /// The memory that went back, by handle.
    pub fn freed(&self) -> impl Iterator<Item = (u64, LedgerBlock)> {
        self.freed.iter().map(|(_, backing)| (backing.handle, backing.block))
    }
}

impl PhysicalMemory {
    /// False if there is no room to remember it.
    pub fn create(&mut self, handle: u64, block: LedgerBlock) -> bool {
        let room = self.backings.len() < MAX_BLOCKS;
        if room {
            self.next_id += 1;
            self.backings
                .insert(self.next_id, Backing { handle, block, references: 1, mappings: 0 });
            self.handles.insert(handle, self.next_id);
        }
        room
    }

    pub fn retain(&mut self, handle: u64, address: u64) {
        if let Some(id) = self.id_at(address)
            && let Some(backing) = self.backings.get_mut(&id)
            && self.handles.len() < 2 * MAX_BLOCKS
        {
            backing.references = backing.references.saturating_add(1);
            self.handles.insert(handle, id);
        }
    }

    /// False if there is no room to remember it. Memory from another process, or from before the
    /// attach, is not ours to count.
    pub fn map(&mut self, address: u64, bytes: u64, handle: u64) -> bool {
        let room = self.mapped.len() < MAX_BLOCKS;
        if let Some(&id) = self.handles.get(&handle).filter(|_| room) {
            self.insert_mapping(address, PhysicalMapping { bytes, id });
        }
        room
    }

    /// `None` for a handle that we do not know.
    pub fn release(&mut self, handle: u64) -> Option<PhysicalUndo> {
        let id = *self.handles.get(&handle)?;
        let backing = self.backings.get_mut(&id)?;
        backing.references = backing.references.saturating_sub(1);
        if backing.references == 0 {
            self.handles.remove(&handle);
        }
        let mut undo = PhysicalUndo { released: Some((handle, id)), ..PhysicalUndo::default() };
        self.collect(id, &mut undo);
        Some(undo)
    }

    /// One call can cover several mappings.
    pub fn unmap(&mut self, address: u64, bytes: u64) -> PhysicalUndo {
        let mut undo = PhysicalUndo::default();
        let covered = self.mapped.extract_if(address..address.saturating_add(bytes), |_, _| true);
        for (address, mapped) in covered.collect::<Vec<_>>() {
            if let Some(backing) = self.backings.get_mut(&mapped.id) {
                backing.mappings -= 1;
            }
            self.collect(mapped.id, &mut undo);
            undo.unmapped.push((address, mapped));
        }
        undo
    }

    pub fn take_back(&mut self, undo: PhysicalUndo) {
        self.backings.extend(undo.freed);
        for (address, mapped) in undo.unmapped {
            self.insert_mapping(address, mapped);
        }
        if let Some((handle, id)) = undo.released
            && let Some(backing) = self.backings.get_mut(&id)
        {
            backing.references += 1;
            self.handles.insert(handle, id);
        }
    }

    pub fn mapped_at(&self, address: u64) -> Option<LedgerBlock> {
        Some(self.backings.get(&self.id_at(address)?)?.block)
    }

    pub fn into_blocks(self) -> impl Iterator<Item = LedgerBlock> {
        self.backings.into_values().map(|backing| backing.block)
    }

    fn id_at(&self, address: u64) -> Option<BackingId> {
        let (start, mapped) = self.mapped.range(..=address).next_back()?;
        (address - start < mapped.bytes).then_some(mapped.id)
    }

    fn insert_mapping(&mut self, address: u64, mapped: PhysicalMapping) {
        if let Some(backing) = self.backings.get_mut(&mapped.id) {
            backing.mappings += 1;
            self.mapped.insert(address, mapped);
        }
    }

    fn collect(&mut self, id: BackingId, undo: &mut PhysicalUndo) {
        if self
            .backings
            .get(&id)
            .is_some_and(|backing| backing.references == 0 && backing.mappings == 0)
        {
            undo.freed.extend(self.backings.remove_entry(&id));
        }
    }
}
