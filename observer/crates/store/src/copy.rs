//! Writes a session whose records are all at hand. It waits for the disk, and so drops none.

use std::path::Path;
use std::sync::Arc;

use observer_model::Record;

use super::dir::Dir;
use super::format::{Header, REPORT, SESSIONS};
use super::journal::Journal;
use super::sessions::Hold;
use super::stormlog::Sink;
use super::tally::Tally;
use super::writer::session_of;
use super::{Dump, Error, Limits, Status};

/// Some hundred kB of Stormlog's events.
const FLUSH_EVERY_RECORDS: u64 = 4096;

pub struct Copy {
    folder: Dir,
    journal: Journal,
    sink: Sink,
    tally: Arc<Tally>,
    records: u64,
    _hold: Hold,
}

impl Copy {
    /// In the output directory `dir`, with `start` as its first record.
    pub fn create(dir: &Path, start: &Record) -> Result<Self, Error> {
        let session = session_of(start, dir)?;
        let (root, limits, tally) =
            (Dir::make(dir, None)?, Limits::default(), Arc::<Tally>::default());
        let (session_id, folder) =
            root.make_child(SESSIONS)?.make_new_child([session.session_id.clone()])?;
        let hold = Hold::take(&folder)?;
        let header = Header::new(session_id, start.timestamp_ns);
        let mut journal = Journal::create(folder.clone(), header, limits, false, tally.clone())?;
        journal.append(start);
        let sink = Sink::create(root, start, session, limits, false, tally.clone())?;
        Ok(Self { folder, journal, sink, tally, records: 0, _hold: hold })
    }

    pub fn push(&mut self, record: &Record) {
        self.journal.append(record);
        self.sink.apply(record);
        self.records += 1;
        if self.records.is_multiple_of(FLUSH_EVERY_RECORDS) {
            self.tally.note(self.sink.flush());
        }
    }

    pub fn dump(&mut self, dump: &Dump) {
        self.sink.dump(dump);
    }

    /// A session that had not ended becomes an interrupted one.
    pub fn finish(mut self, status: Status, report: &str) -> Result<(), Error> {
        let is_whole = status == Status::Completed;
        self.journal.close(is_whole)?;
        self.sink.close(if is_whole { status } else { Status::Interrupted })?;
        self.folder.replace(REPORT, report.as_bytes())?;
        match self.tally.counters().error {
            Some(cause) => Err(self.folder.write_error("", std::io::Error::other(cause))),
            None => Ok(()),
        }
    }
}
