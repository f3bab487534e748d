//! The latest record of each process, device and total, which every new segment repeats.

use std::collections::{BTreeMap, VecDeque};

use observer_model::{Body, Pid};

const MAX_BYTES: usize = 3 << 20;
/// A lower limit for the kinds of which one process can have thousands, to leave room for the rest.
const MAX_BYTES_WITH_BULK: usize = 2 << 20;
/// About what the maps spend on an entry.
const ENTRY_BYTES: usize = 128;
/// How many exited processes are kept of each of the two kinds: more than a host has ranks.
const MAX_EXITED: usize = 64;

#[derive(Debug, Default)]
pub(super) struct CarriedRecords {
    /// By process, then by `carry_key`.
    groups: BTreeMap<Option<Pid>, ProcessRecords>,
    /// The processes that have exited, oldest first. Those that used a GPU or were OOM-killed are
    /// listed apart, so that many short-lived children cannot push them out.
    exited: [VecDeque<Pid>; 2],
    bytes: usize,
    next_order: u64,
}

#[derive(Debug, Default)]
struct ProcessRecords {
    entries: BTreeMap<String, CarriedLine>,
    /// Whether it used a GPU or was OOM-killed.
    notable: bool,
    exited: bool,
}

#[derive(Debug)]
pub(super) struct CarriedLine {
    /// When its key was first seen, which keeps a process before its totals and its exit after.
    order: u64,
    pub line: Box<[u8]>,
    /// False when the disk refused it.
    pub written: bool,
}

impl CarriedRecords {
    /// Keeps `line` if `body` is of a kind that is carried. Returns false if there was no room.
    pub fn note(&mut self, body: &Body, line: &[u8], written: bool) -> bool {
        let Some(key) = body.carry_key() else { return true };
        let pid = body.pid();
        // A job can have phases without end. One that has ended stays only until it is on disk.
        if written && matches!(body, Body::Phase(phase) if phase.end_ns.is_some()) {
            let old = self.groups.get_mut(&pid).and_then(|group| group.entries.remove(&key));
            self.bytes -= old.map_or(0, |old| cost(&key, &old.line));
            return true;
        }
        if let Body::Process(process) = body
            && self.groups.get(&pid).is_some_and(|group| group.exited)
        {
            self.forget(process.pid);
        }
        let old = self.groups.get_mut(&pid).and_then(|group| group.entries.get_mut(&key));
        // Most records replace one of their own length, which changes nothing else.
        if let Some(old) = old.filter(|old| old.line.len() == line.len()) {
            old.line.copy_from_slice(line);
            old.written = written;
            return true;
        }
        let old = self.groups.get(&pid).and_then(|group| group.entries.get(&key));
        let order = old.map_or(self.next_order, |old| old.order);
        let bytes = self.bytes - old.map_or(0, |old| cost(&key, &old.line)) + cost(&key, line);
        let bulk = matches!(
            body,
            Body::Kernel(_)
                | Body::FileFaults(_)
                | Body::Gap(_)
                | Body::Phase(_)
                | Body::Progress(_)
        );
        let limit = if bulk && old.is_none() { MAX_BYTES_WITH_BULK } else { MAX_BYTES };
        if bytes > limit {
            // Without its exit, the process would seem alive for ever.
            if let Body::Exit(exit) = body {
                self.forget(exit.pid);
            }
            return false;
        }
        self.bytes = bytes;
        self.next_order += 1;
        let group = self.groups.entry(pid).or_default();
        group.entries.insert(key, CarriedLine { order, line: line.into(), written });
        match body {
            Body::Memory(_) | Body::OomKill(_) => group.notable = true,
            Body::Exit(exit) if !group.exited => {
                group.exited = true;
                let exited = &mut self.exited[usize::from(group.notable)];
                exited.push_back(exit.pid);
                if exited.len() > MAX_EXITED {
                    let oldest = exited[0];
                    self.forget(oldest);
                }
            }
            _ => {}
        }
        true
    }

    fn forget(&mut self, pid: Pid) {
        let entries = self.groups.remove(&Some(pid)).unwrap_or_default().entries;
        self.bytes -= entries.iter().map(|(key, entry)| cost(key, &entry.line)).sum::<usize>();
        for exited in &mut self.exited {
            exited.retain(|&other| other != pid);
        }
    }

    pub fn in_order(&mut self) -> Vec<&mut CarriedLine> {
        let groups = self.groups.values_mut();
        let mut entries: Vec<_> = groups.flat_map(|group| group.entries.values_mut()).collect();
        entries.sort_by_key(|entry| entry.order);
        entries
    }
}

fn cost(key: &str, line: &[u8]) -> usize {
    ENTRY_BYTES + key.len() + line.len()
}

#[cfg(test)]
mod tests {
    use observer_model::{Kernel, NamedBy, Phase, Progress, Record};

    use super::*;
    use crate::fixtures::*;

    fn carried(records: impl IntoIterator<Item = Record>) -> Vec<Record> {
        let mut carried = CarriedRecords::default();
        for record in records {
            carried.note(&record.body, &serde_json::to_vec(&record).unwrap(), true);
        }
        assert!(carried.bytes <= MAX_BYTES);
        carried
            .in_order()
            .iter()
            .map(|entry| serde_json::from_slice(&entry.line).unwrap())
            .collect()
    }

    #[test]
    fn a_process_stays_before_its_totals_and_its_exit_after() {
        let records =
            [process(1, 7), memory(2, 7, 1, 1), process(3, 7), exit(4, 7), memory(5, 7, 0, 1)];
        assert_eq!(carried(records), [process(3, 7), memory(5, 7, 0, 1), exit(4, 7)]);
    }

    #[test]
    fn a_reused_pid_inherits_nothing() {
        let records = [process(1, 7), memory(2, 7, 1, 1), exit(3, 7), process(4, 7)];
        assert_eq!(carried(records), [process(4, 7)]);
    }

    #[test]
    fn a_storm_of_children_neither_piles_up_nor_displaces_a_gpu_process() {
        let rank = [process(1, 7), memory(2, 7, 1, 1), exit(3, 7)];
        let storm = (100..5_000).flat_map(|pid| [process(4, pid), exit(5, pid)]);
        let carried = carried(rank.clone().into_iter().chain(storm));
        assert_eq!((&carried[..3], carried.len()), (&rank[..], 3 + 2 * MAX_EXITED));
    }

    #[test]
    fn only_open_phases_and_the_latest_progress_are_carried() {
        let phase =
            |id, end_ns| at(id, Body::Phase(Phase { id, end_ns, ..Phase::default() }.into()));
        let progress =
            |steps| at(steps, Body::Progress(Progress { steps, ..Progress::default() }.into()));
        let steps = (2..50_000).flat_map(|id| [phase(id, None), progress(id), phase(id, Some(id))]);
        assert_eq!(
            carried([phase(1, None)].into_iter().chain(steps)),
            [phase(1, None), progress(49_999)]
        );
    }

    #[test]
    fn many_kernels_leave_room_for_processes() {
        let kernel = |id| {
            let (name, named_by) = ("k".repeat(10_000), NamedBy::Name);
            at(1, Body::Kernel(Kernel { pid: Pid(7), id, name, named_by, launches: 1 }))
        };
        assert_eq!(carried((0..400).map(kernel).chain([process(2, 8)])).pop(), Some(process(2, 8)));
    }
}
