//! State that a topic keeps for each running process, for as long as the table says that it runs.

use std::collections::BTreeMap;

use observer_model::Pid;

/// What the process table made of one record.
#[derive(Debug, Default)]
pub(crate) struct Attribution {
    pub(super) running: Option<Pid>,
    /// The processes that exited with this record, or were evicted to make room.
    pub(super) departed: Vec<Pid>,
}

impl Attribution {
    /// The record's process, if it was running when the record came. It is `None` for a late or
    /// repeated record about a process that has exited or was evicted.
    pub fn running(&self) -> Option<Pid> {
        self.running
    }

    pub(super) fn clear(&mut self) {
        self.running = None;
        self.departed.clear();
    }
}

/// One value for each running process that a topic has had a use for.
///
/// An entry can be made only from an [`Attribution`], so a pid here is always the table's running
/// holder of that pid. The owner must call [`Self::remove_departed`] after each record.
#[derive(Clone, Debug)]
pub(crate) struct PerProcess<T>(BTreeMap<Pid, T>);

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> PerProcess<T> {
    /// The value for the record's process, made by `new` at the first use. `None` if that process
    /// is not running.
    pub fn entry_with(
        &mut self,
        attribution: &Attribution,
        new: impl FnOnce() -> T,
    ) -> Option<&mut T> {
        Some(self.0.entry(attribution.running?).or_insert_with(new))
    }

    pub fn entry(&mut self, attribution: &Attribution) -> Option<&mut T>
    where
        T: Default,
    {
        self.entry_with(attribution, T::default)
    }

    /// Takes out the processes that the table stopped following at this record.
    pub fn remove_departed(&mut self, attribution: &Attribution) -> Vec<(Pid, T)> {
        attribution.departed.iter().filter_map(|pid| self.0.remove_entry(pid)).collect()
    }

    pub fn get(&self, pid: Pid) -> Option<&T> {
        self.0.get(&pid)
    }

    pub fn get_mut(&mut self, pid: Pid) -> Option<&mut T> {
        self.0.get_mut(&pid)
    }

    /// In the order of their pids, as is the next.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Pid, &mut T)> {
        self.0.iter_mut().map(|(&pid, value)| (pid, value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::RecordStream;
    use crate::state::table::{ProcessTable, RUNNING};

    /// A topic that counts the records of each process.
    fn record_counts(stream: &RecordStream) -> (ProcessTable, PerProcess<u32>) {
        let (mut table, mut counts) = (ProcessTable::default(), PerProcess::default());
        for record in &stream.records {
            table.push(record);
            if let Some(count) = counts.entry(table.attribution()) {
                *count += 1;
            }
            counts.remove_departed(table.attribution());
        }
        (table, counts)
    }

    #[test]
    fn a_late_record_does_not_bring_a_process_back() {
        let (_, counts) = record_counts(
            RecordStream::new(true).process(1, "job").exit(1, 0).charged(1, 0).allocate(1, 1),
        );
        assert!(counts.is_empty());
    }

    #[test]
    fn an_exec_keeps_the_entry_and_a_reused_pid_starts_afresh() {
        let mut stream = RecordStream::new(true);
        stream.process(1, "sh").process(1, "python").process(2, "old").exit(2, 0).process(2, "new");
        let (_, counts) = record_counts(&stream);
        assert_eq!((counts.get(Pid(1)), counts.get(Pid(2))), (Some(&2), Some(&1)));
    }

    #[test]
    fn a_process_that_the_table_evicts_is_gone_from_the_topic_too() {
        let mut stream = RecordStream::new(true);
        for pid in 1..=3 * RUNNING as u32 {
            stream.process(pid, "sleep");
        }
        let (table, counts) = record_counts(&stream);
        assert!(table.has_evicted_running());
        assert!(counts.0.keys().copied().eq(table.running().map(|process| process.pid)));
    }
}
