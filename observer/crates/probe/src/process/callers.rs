//! The places to which one process's waits return, and which of them have a probe.

use observer_ebpf::{CallerEvent, Group, Key};

use crate::Kit;
use crate::attach::Attachments;
use crate::catalog::CATALOG;
use crate::library::Library;
use crate::space::Space;

/// A runtime has one for each function of the driver's that it calls. Each costs a descriptor.
const MAX_PROBED: usize = 256;

struct Caller {
    key: Key,
    row: u16,
    return_address: u64,
    /// The function's own returns see this call end.
    is_covered: bool,
}

impl Caller {
    fn group(&self) -> Option<Group> {
        CATALOG.get(usize::from(self.row)).map(|it| it.group())
    }
}

#[derive(Default)]
pub(super) struct Callers {
    known: Vec<Caller>,
    probed: usize,
    /// Hot groups whose own returns have lost their probes.
    moved: Vec<Group>,
    /// Hot groups with a caller that cannot be probed, such as generated code.
    staying: Vec<Group>,
}

impl Callers {
    pub fn add(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        space: &mut Space,
        event: &CallerEvent,
    ) {
        let CallerEvent { header, key, return_address, has_own_returns } = *event;
        let mut caller =
            Caller { key, row: header.detail as u16, return_address, is_covered: false };
        let is_among = |groups: &[Group]| caller.group().is_some_and(|it| groups.contains(&it));
        let (has_moved, is_staying) = (is_among(&self.moved), is_among(&self.staying));
        caller.is_covered = has_own_returns != 0 && !has_moved;
        if caller.is_covered && is_staying
            || !caller.is_covered && self.probe(kit, probes, space, &caller)
        {
            kit.maps.callers.set(key, 1);
        } else if !caller.is_covered && space.view.has_memory() {
            kit.count("callers_not_probed");
            // A free is whole without its end.
            let entry = CATALOG.get(usize::from(caller.row));
            if let Some(entry) = entry.filter(|it| matches!(it.group(), Group::Sync | Group::Copy))
            {
                let reason =
                    format!("a caller of {} cannot be probed, so it is not timed", entry.name);
                probes.note_outage(kit, entry.api, entry.group(), reason);
            }
        }
        self.known.push(caller);
    }

    /// Moves a hot group's probes from its own returns, which are single-stepped, to its callers.
    pub fn move_group(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        space: &mut Space,
        group: Group,
    ) {
        if self.moved.contains(&group) || self.staying.contains(&group) {
            return;
        }
        let known = std::mem::take(&mut self.known);
        let covered = || known.iter().filter(|it| it.is_covered && it.group() == Some(group));
        let can_move = self.probed + covered().count() <= MAX_PROBED;
        if can_move && covered().all(|it| self.probe(kit, probes, space, it)) {
            probes.end_in_callers(kit, group);
            self.moved.push(group);
        } else {
            self.staying.push(group);
        }
        covered().for_each(|it| kit.maps.callers.set(it.key, 1));
        self.known = known;
    }

    fn probe(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        space: &mut Space,
        caller: &Caller,
    ) -> bool {
        if self.probed >= MAX_PROBED {
            return false;
        }
        let location = space.locate(kit, caller.return_address);
        let Some(file) = location.and_then(|it| Library::of_caller(it, caller.row)) else {
            return false;
        };
        self.probed += 1;
        probes.add_caller(kit, file, caller.return_address)
    }

    /// Their next call announces them again.
    pub fn forget_overwritten(&mut self, kit: &mut Kit, probes: &mut Attachments) {
        let addresses = probes.remove_overwritten_callers(kit);
        self.probed = self.probed.saturating_sub(addresses.len());
        for caller in self.known.extract_if(.., |it| addresses.contains(&it.return_address)) {
            kit.maps.callers.remove(caller.key);
        }
    }

    /// At an exec, and at the end.
    pub fn forget(&mut self, kit: &mut Kit) {
        self.known.drain(..).for_each(|it| kit.maps.callers.remove(it.key));
        self.probed = 0;
    }
}
