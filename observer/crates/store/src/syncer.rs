//! Forces files to disk. A busy disk can take seconds over that, so it has a thread of its own.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::{
    Receiver, SyncSender, {self},
};
use std::time::Duration;

use super::tally::Tally;

/// Each batch holds a dozen descriptors open.
const BACKLOG: usize = 16;
/// Well within what the writer grants the whole end of a session.
const PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Syncer {
    batches: SyncSender<Vec<File>>,
    /// Disconnects when the thread is done.
    done: Receiver<()>,
    tally: Arc<Tally>,
}

impl Syncer {
    pub fn start(tally: Arc<Tally>) -> Self {
        let (batches, queued) = mpsc::sync_channel::<Vec<File>>(BACKLOG);
        let (working, done) = mpsc::channel();
        let counted = tally.clone();
        // Without the thread, each batch is counted as it fails to be sent.
        let _ = std::thread::Builder::new().name("store-sync".into()).spawn(move || {
            let _working = working;
            for files in queued {
                let failed = files.iter().filter(|file| file.sync_all().is_err());
                counted.count("files_not_synced", failed.count() as u64);
            }
        });
        Self { batches, done, tally }
    }

    /// Never blocks. The files are synced in this order.
    pub fn sync(&self, files: Vec<File>) {
        let count = files.len() as u64;
        if self.batches.try_send(files).is_err() {
            self.tally.count("files_not_synced", count);
        }
    }

    /// Waits a little for what is queued.
    pub fn finish(self) {
        drop(self.batches);
        let _ = self.done.recv_timeout(PATIENCE);
    }
}
