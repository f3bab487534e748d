//! The agent's standard error. Whoever reads it may stop, and observing must not.

use std::io::{
    Write, {self},
};
use std::sync::mpsc::{
    SyncSender, {self},
};
use std::time::Duration;

use observer_report::text::printable;

/// Past this many waiting lines, new ones are dropped.
const MAX_LINES: usize = 256;
/// For the last lines.
const PATIENCE: Duration = Duration::from_secs(1);

enum Entry {
    Line(String),
    /// Hung up on once all before it is written.
    Mark(#[expect(dead_code, reason = "held to be dropped")] mpsc::Sender<()>),
}

#[derive(Clone)]
pub(super) struct Log(SyncSender<Entry>);

impl Log {
    pub fn start() -> io::Result<Self> {
        let (sender, entries) = mpsc::sync_channel(MAX_LINES);
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for entry in entries {
                if let Entry::Line(line) = entry {
                    let _ = io::stderr().write_all(format!("{}\n", printable(&line)).as_bytes());
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn say(&self, line: String) {
        let _ = self.0.try_send(Entry::Line(line));
    }

    pub fn flush(&self) {
        let (mark, reached) = mpsc::channel();
        let _ = self.0.try_send(Entry::Mark(mark));
        let _ = reached.recv_timeout(PATIENCE);
    }
}
