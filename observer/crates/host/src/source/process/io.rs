//! A process's storage IO without its children's.
//!
//! `/proc/PID/io` takes in the IO of each child that the process reaps. The files of its threads do
//! not, but they vanish with their threads. So the first is used while no child is reaped, and the
//! second when one may have been.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use crate::source::task::TaskStat;
use crate::text;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct IoBytes {
    pub read: u64,
    pub written: u64,
}

impl IoBytes {
    fn of(directory: &Path) -> io::Result<Self> {
        let text = text::try_read(directory.join("io"))?;
        // procfs's parser needs every key, and gVisor spells one of the others differently.
        let field = |key| text::field(&text, key).ok_or(io::ErrorKind::InvalidData);
        Ok(Self { read: field("read_bytes")?, written: field("write_bytes")? })
    }

    fn with(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self { read: combine(self.read, other.read), written: combine(self.written, other.written) }
    }
}

pub(super) struct OwnIo {
    total: IoBytes,
    /// The last reading of the whole process, and its [`TaskStat::reaped_faults`] from just before.
    last: Option<(IoBytes, u64)>,
    threads: BTreeMap<u32, IoBytes>,
}

impl OwnIo {
    pub fn new(born_in_session: bool) -> Self {
        let last = born_in_session.then(Default::default);
        Self { total: IoBytes::default(), last, threads: BTreeMap::new() }
    }

    /// `stat` was read before this call.
    pub fn advance(&mut self, directory: &Path, stat: &TaskStat) -> io::Result<IoBytes> {
        let now = IoBytes::of(directory)?;
        match self.last.replace((now, stat.reaped_faults)) {
            None => _ = self.read_threads(directory, IoBytes { read: u64::MAX, written: u64::MAX }),
            Some((before, _)) if before == now => {}
            Some((before, reaped_before)) => {
                let growth = now.with(before, u64::saturating_sub);
                // Read again, so that the two counts enclose both readings of the IO.
                let reaped_none = TaskStat::read(directory)
                    .is_some_and(|stat| stat.reaped_faults == reaped_before);
                // The threads are kept up to date either way, for when they are needed.
                let by_threads = self.read_threads(directory, growth);
                let own = if reaped_none { growth } else { by_threads };
                self.total = self.total.with(own, u64::saturating_add);
            }
        }
        Ok(self.total)
    }

    /// Reads threads until they explain `growth`, starting with those that have done IO before.
    /// Returns how much of it they explain.
    fn read_threads(&mut self, directory: &Path, growth: IoBytes) -> IoBytes {
        let tasks = directory.join("task");
        let mut alive = text::numbered(&tasks, "");
        self.threads.retain(|tid, _| alive.binary_search(tid).is_ok());
        alive.sort_by_key(|tid| !self.threads.contains_key(tid));

        let mut explained = IoBytes::default();
        for tid in alive {
            if explained == growth {
                break;
            }
            let now = IoBytes::of(&tasks.join(tid.to_string())).unwrap_or_default();
            if now != IoBytes::default() {
                let before = self.threads.insert(tid, now).unwrap_or_default();
                let step = now.with(before, u64::saturating_sub);
                explained = explained.with(step, u64::saturating_add).with(growth, u64::min);
            }
        }
        explained
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_two_counters_have_to_be_there() {
        let directory = tempfile::tempdir().unwrap();
        let text = "char: 1\nread_bytes: 20\nwrite_bytes: 30\ncancelled_write_bytes: 4\n";
        std::fs::write(directory.path().join("io"), text).unwrap();
        assert_eq!(IoBytes::of(directory.path()).unwrap(), IoBytes { read: 20, written: 30 });
    }
}
