//! What a long read shares with the thread that waits for it.

use std::io;
use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Debug, Default)]
pub struct ReadProgress {
    bytes: AtomicU64,
    is_cancelled: AtomicBool,
    pub(crate) follows: bool,
}

impl ReadProgress {
    /// For a read that waits for more records at the end of a running session, until that ends.
    pub fn following() -> Self {
        Self { follows: true, ..Self::default() }
    }

    /// The bytes read so far, before they were decompressed.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Reading ends soon after, and without an error.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Relaxed)
    }

    /// Wraps a file, so that its bytes are counted here and it fails once reading is cancelled.
    pub fn counting<R: Read>(self: &Arc<Self>, reader: R) -> impl Read + use<R> {
        CountingReader { reader, progress: self.clone() }
    }
}

struct CountingReader<R> {
    reader: R,
    progress: Arc<ReadProgress>,
}

impl<R: Read> Read for CountingReader<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.progress.is_cancelled() {
            return Err(io::Error::other("cancelled"));
        }
        let length = self.reader.read(into)?;
        self.progress.bytes.fetch_add(length as u64, Relaxed);
        Ok(length)
    }
}
