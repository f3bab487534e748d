//! What a long read shares with whoever waits for it.

use std::io::{
    Read, {self},
};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

#[derive(Debug, Default)]
pub struct Progress {
    bytes: AtomicU64,
    is_cancelled: AtomicBool,
    /// At the end of a running session, wait for more.
    pub(super) follows: bool,
}

impl Progress {
    pub fn following() -> Self {
        Self { follows: true, ..Self::default() }
    }

    /// As they are on disk.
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

    pub(super) fn counting<R: Read>(self: &Arc<Self>, reader: R) -> impl Read + use<R> {
        Counting(reader, self.clone())
    }
}

struct Counting<R>(R, Arc<Progress>);

impl<R: Read> Read for Counting<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.1.is_cancelled() {
            return Err(io::Error::other("cancelled"));
        }
        self.0.read(into).inspect(|&length| _ = self.1.bytes.fetch_add(length as u64, Relaxed))
    }
}
