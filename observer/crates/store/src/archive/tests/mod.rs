//! The archive on a real disk, through its handle.

mod layout;
mod owners;
mod quota;
mod restart;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use observer_formats::stormlog::OomDump;
use observer_host::Clock;

use super::Archive;
use crate::fixtures::*;
use crate::{SessionWriter, StoreLimits};

const MIB: u64 = 1 << 20;

struct TestArchive {
    archive: Archive,
    out: tempfile::TempDir,
}

fn limits(max_bytes: u64) -> StoreLimits {
    StoreLimits { max_bytes, ..StoreLimits::default() }
}

impl TestArchive {
    fn new(max_bytes: u64) -> Self {
        let out = tempfile::tempdir().unwrap();
        Self { archive: Archive::open(out.path(), limits(max_bytes)).unwrap(), out }
    }

    /// `meanwhile` gets the folder of sessions, while no agent has it.
    fn restart(self, meanwhile: impl FnOnce(&Path)) -> Self {
        let (max_bytes, Self { archive, out }) = (self.archive.usage().max_bytes, self);
        let state = std::sync::Arc::downgrade(&archive.0.state);
        drop(archive);
        wait_until(|| state.strong_count() == 0);
        meanwhile(&out.path().join("observe"));
        Self { archive: Archive::open(out.path(), limits(max_bytes)).unwrap(), out }
    }

    fn start(&self, id: &str) -> SessionWriter {
        SessionWriter::create_in(&self.archive, &start(id), Clock::start(), None, 0).unwrap()
    }

    fn healthy(&self, id: &str) {
        finish(self.start(id), 0);
    }

    fn with_oom(&self, id: &str) {
        let writer = self.start(id);
        writer.dump(OomDump { reason: "test", ..OomDump::default() });
        finish(writer, 0);
    }

    fn folder(&self, id: &str) -> PathBuf {
        self.out.path().join("observe").join(id)
    }

    /// Those that still have a manifest.
    fn ids(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folder("")).unwrap().map(Result::unwrap);
        let ours = entries.filter(|entry| entry.path().join("manifest.json").exists());
        let mut ids: Vec<_> = ours.map(|entry| entry.file_name().into_string().unwrap()).collect();
        ids.sort();
        ids
    }

    /// Waits until the retention worker has nothing left to do.
    fn wait_for_retention(&self) {
        wait_until(|| self.archive.0.state.quota().next_step(super::quota::now_s()).is_none());
    }

    /// Sets a size limit that the sessions just exceed.
    fn squeeze(&self) {
        self.archive.set_limits(limits(self.archive.usage().bytes));
        self.wait_for_retention();
    }
}

/// Writes about 12 bytes for each number, within the session's first second.
fn flood(writer: &SessionWriter, numbers: std::ops::Range<u64>) {
    for first in numbers.step_by(2_500) {
        let batch = (first..first + 2_500).map(|number| at(0, free(number).body));
        writer.push(batch.collect());
        wait_until(|| writer.queued() == 0);
    }
}

/// What the files below a folder take, in blocks of the size that the quota assumes.
fn du(folder: &Path) -> u64 {
    let sizes = tree(folder).into_iter().filter_map(|path| path.symlink_metadata().ok());
    sizes.map(|metadata| metadata.size().next_multiple_of(4096)).sum()
}
