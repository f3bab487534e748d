//! The agent's standard error. Whoever reads it may stop, and observing must not.

use std::io::{self, Write};
use std::sync::mpsc;
use std::time::Duration;

use observer_host::queue::{self, QueueSender};
use observer_model::text::printable;

/// Past this many waiting lines, new ones are dropped.
const MAX_LINES: usize = 256;
/// How long the agent waits at its end for the last lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum LogEntry {
    Line(String),
    /// Dropped, which its receiver sees, once all earlier lines are written.
    Flush(#[expect(dead_code, reason = "held to be dropped")] mpsc::Sender<()>),
}

#[derive(Clone)]
pub(super) struct AgentLog(QueueSender<LogEntry>);

impl AgentLog {
    pub fn start() -> io::Result<Self> {
        let (sender, entries) = queue::channel(MAX_LINES);
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for entry in entries {
                if let LogEntry::Line(line) = entry {
                    let _ = io::stderr().write_all(format!("{}\n", printable(&line)).as_bytes());
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn say(&self, line: String) {
        self.0.push(LogEntry::Line(line));
    }

    pub fn flush(&self) {
        let (done, reached) = mpsc::channel();
        self.0.push(LogEntry::Flush(done));
        let _ = reached.recv_timeout(FLUSH_TIMEOUT);
    }
}
