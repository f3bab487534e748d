//! TEMPORARY: old paths, until their users have moved. Delete the whole file.

pub use observer_formats::import::find_sessions;
pub use observer_formats::stormlog::{OomDump as Dump, OomDumpRow as DumpRow};
pub use observer_journal::layout::{INFER, PAGE};
pub use observer_journal::list_sessions;
use observer_journal::{ReadError, SessionEntry};
use observer_model::Record;

pub use crate::{
    ArchiveUsage as Usage, FileOwner as Owner, SessionReports as Reports, SessionWriter as Writer,
    StoreLimits as Limits, WriteCounters as Counters, WriteError as Error,
    write_diagnose_bundle as write_diagnosis,
};

pub fn read_session(
    session: &SessionEntry,
    each: impl FnMut(Record),
) -> Result<Vec<String>, ReadError> {
    session.read(each)
}

impl Error {
    pub fn is_invalid_input(&self) -> bool {
        false
    }
}

impl Writer {
    pub fn finish(
        self,
        last: Vec<Record>,
        report: impl FnOnce(&Counters) -> Reports,
    ) -> Result<(), Error> {
        let closed = self.close(last);
        let reports = report(&closed.counters());
        closed.save(reports)
    }
}

impl crate::Archive {
    pub fn writer(
        &self,
        start: &Record,
        clock: observer_host::Clock,
        owner: Option<Owner>,
        uid: u32,
    ) -> Result<Writer, Error> {
        Writer::create_in(self, start, clock, owner, uid)
    }
}
