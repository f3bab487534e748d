//! Forces files to disk. A busy disk can take seconds over that, so it has a thread of its own.

use std::fs::File;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use observer_host::queue;
use observer_host::queue::QueueSender;

use crate::stats::WriterStats;

/// Each batch holds a dozen descriptors open.
const MAX_BATCHES: usize = 16;
/// This is well within the time that the writer allows for the whole end of a session.
const FINISH_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct FileSyncer {
    batches: QueueSender<Vec<File>>,
    /// Disconnects when the thread is done.
    done: mpsc::Receiver<()>,
    stats: Arc<WriterStats>,
}

impl FileSyncer {
    pub fn start(stats: Arc<WriterStats>) -> Self {
        let (batches, queued) = queue::channel::<Vec<File>>(MAX_BATCHES);
        let (working, done) = mpsc::channel();
        let counted = stats.clone();
        // If the thread cannot start, each batch fails to be sent, and is counted then.
        let _ = std::thread::Builder::new().name("store-sync".into()).spawn(move || {
            let _working = working;
            for files in queued {
                let failed = files.iter().filter(|file| file.sync_all().is_err());
                counted.count("files_not_synced", failed.count() as u64);
            }
        });
        Self { batches, done, stats }
    }

    /// Never blocks. The files are synced in this order.
    pub fn sync(&self, files: Vec<File>) {
        let count = files.len() as u64;
        if !self.batches.push(files) {
            self.stats.count("files_not_synced", count);
        }
    }

    /// Waits a little for what is queued.
    pub fn finish(self) {
        drop(self.batches);
        let _ = self.done.recv_timeout(FINISH_TIMEOUT);
    }
}
