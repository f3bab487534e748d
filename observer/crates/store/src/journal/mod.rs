//! Writes a session's records as segments of compressed JSON lines.
//!
//! The newest segment stays `.part` until the session ends whole: the next one is opened before the
//! last is sealed. That is how a reader tells a completed session without decompressing it.

mod carried;
mod segment;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::mem;
use std::sync::Arc;

use observer_journal::format::{
    MAX_RECORD_BYTES, MAX_SEGMENT_TEXT_BYTES, SegmentHeader, UNWRITTEN,
};
use observer_journal::layout::SegmentName;
use observer_model::{Body, Gap, Record};

use self::carried::CarriedRecords;
use self::segment::SegmentWriter;
use crate::dir::WritableDir;
use crate::error::WriteError;
use crate::limits::StoreLimits;
use crate::stats::WriterStats;

/// Under load, flush after this much text: it bounds the buffer, and how far a segment overshoots.
const FLUSH_TEXT_BYTES: u64 = 256 << 10;
/// So many of the latest finished segments stay open, to be saved if their directory is deleted.
const HELD_SEGMENTS: usize = 32;

pub(super) struct JournalWriter {
    dir: WritableDir,
    header: SegmentHeader,
    pub limits: StoreLimits,
    archived: bool,
    stats: Arc<WriterStats>,
    segment: SegmentWriter,
    carried: CarriedRecords,
    /// Whether the last flush failed. Until one succeeds, new records are dropped.
    stalled: bool,
    /// The times of the first and the last record that were dropped for that.
    unwritten_ns: Option<(u64, u64)>,
    /// Whether the segment may not grow, and no other could be made.
    overgrown: bool,
    /// The numbers and lengths of finished segments, until the writer thread takes them.
    pub closed: Vec<(u32, u64)>,
    /// Finished segments that are still to be renamed.
    unsealed: Vec<u32>,
    /// How many records each finished segment holds.
    records: BTreeMap<u32, u64>,
    /// Finished segments that are kept open, by number. An archive has too many writers for this.
    held: BTreeMap<u32, File>,
    line: Vec<u8>,
}

impl JournalWriter {
    pub fn create(
        dir: WritableDir,
        header: SegmentHeader,
        limits: StoreLimits,
        archived: bool,
        stats: Arc<WriterStats>,
    ) -> Result<Self, WriteError> {
        let mut carried = CarriedRecords::default();
        let segment = SegmentWriter::create(&dir, 1, &header, archived, &mut carried)?;
        let (stalled, overgrown, closed, unsealed, records, line, unwritten_ns, held) =
            Default::default();
        Ok(Self {
            dir,
            header,
            limits,
            archived,
            stats,
            segment,
            carried,
            stalled,
            unwritten_ns,
            held,
            overgrown,
            closed,
            unsealed,
            records,
            line,
        })
    }

    pub fn append(&mut self, record: &Record) {
        self.line.clear();
        if serde_json::to_writer(&mut self.line, record).is_err() {
            return self.stats.dropped("record_invalid", 1);
        }
        if self.line.len() > MAX_RECORD_BYTES {
            return self.stats.dropped("record_oversized", 1);
        }
        self.line.push(b'\n');
        let written = !self.stalled && self.segment.add(&self.line).is_ok();
        if !written {
            self.stats.dropped("write_failed", 1);
            let at_ns = record.timestamp_ns;
            let (_, last_ns) = self.unwritten_ns.get_or_insert((at_ns, at_ns));
            *last_ns = at_ns.max(*last_ns);
        }
        if !self.carried.note(&record.body, &self.line, written) {
            self.stats.count("records_not_carried", 1);
        }
        if written && self.segment.unflushed_text >= FLUSH_TEXT_BYTES {
            let flushed = self.flush();
            self.stats.note(flushed);
        }
    }

    /// Hands all that was appended to the kernel, and starts a new segment if one is due.
    pub fn flush(&mut self) -> Result<(), WriteError> {
        if !self.overgrown {
            self.write_out()?;
        }
        let segment = &self.segment;
        let bytes = segment.bytes - segment.opening_bytes;
        let due = self.limits.segment_is_due(bytes, segment.opened.elapsed())
            || segment.text >= MAX_SEGMENT_TEXT_BYTES / 4;
        let rolled = if due && segment.records > 0 { self.roll() } else { Ok(()) };
        self.overgrown =
            self.archived && rolled.is_err() && self.limits.segment_is_overgrown(bytes);
        self.stalled |= self.overgrown;
        self.seal().and(rolled)
    }

    fn write_out(&mut self) -> Result<(), WriteError> {
        let mut result = self.segment.flush();
        if result.is_ok() && mem::take(&mut self.stalled) {
            if let Some((start_ns, end_ns)) = self.unwritten_ns.take() {
                let (signal, reason) = (Gap::JOURNAL.into(), UNWRITTEN.into());
                let gap = Gap { signal, pid: None, start_ns, end_ns: Some(end_ns), reason };
                self.append(&Record { timestamp_ns: start_ns, body: Body::Gap(gap) });
            }
            // What was dropped meanwhile may have been the only record of a process or its exit.
            for entry in self.carried.in_order().into_iter().filter(|entry| !entry.written) {
                entry.written = self.segment.add(&entry.line).is_ok();
            }
            result = self.segment.flush();
        }
        self.stalled = result.is_err();
        result.map_err(|cause| self.segment.error(&self.dir, cause))
    }

    fn roll(&mut self) -> Result<(), WriteError> {
        let number = self.segment.number + 1;
        let next = SegmentWriter::create(
            &self.dir,
            number,
            &self.header,
            self.archived,
            &mut self.carried,
        )?;
        let mut last = mem::replace(&mut self.segment, next);
        self.records.insert(last.number, last.records);
        self.unsealed.push(last.number);
        let ended = last.end();
        self.closed.push((last.number, last.bytes));
        let ended = ended.map_err(|cause| last.error(&self.dir, cause));
        if !self.archived {
            self.held.insert(last.number, last.file);
            if self.held.len() > HELD_SEGMENTS {
                self.held.pop_first();
            }
        }
        ended
    }

    pub fn is_deleted(&self) -> bool {
        self.dir.stat(&SegmentName { number: self.segment.number, sealed: false }.file()).is_none()
    }

    /// Writes the segments that were deleted again, as far as they are still open.
    pub fn restore(&mut self) -> Result<(), WriteError> {
        if !self.is_deleted() {
            return Ok(());
        }
        let SegmentWriter { number, file, bytes, .. } = &mut self.segment;
        let name = SegmentName { number: *number, sealed: false }.file();
        *file = self.dir.create_from(&name, file, *bytes)?;
        let exists = |number| {
            [true, false]
                .iter()
                .any(|&sealed| self.dir.stat(&SegmentName { number, sealed }.file()).is_some())
        };
        // If the disk fills meanwhile, the newest matter most.
        for (&number, file) in self.held.iter_mut().rev().filter(|held| !exists(*held.0)) {
            let name = SegmentName { number, sealed: true }.file();
            let Some(new) = self.stats.note(self.dir.create_from(&name, file, u64::MAX)) else {
                break;
            };
            *file = new;
            self.unsealed.retain(|&other| other != number);
        }
        let lost = Vec::from_iter(self.records.keys().copied().filter(|&number| !exists(number)));
        for number in lost {
            self.forget(number, "records_deleted");
        }
        Ok(())
    }

    /// A rename that fails is tried again at the next flush.
    fn seal(&mut self) -> Result<(), WriteError> {
        let mut result = Ok(());
        self.unsealed.retain(|&number| {
            let name = |sealed| SegmentName { number, sealed }.file();
            self.dir.rename(&name(false), &name(true)).map_err(|error| result = Err(error)).is_err()
        });
        result
    }

    /// The open segment's number.
    pub fn number(&self) -> u32 {
        self.segment.number
    }

    pub fn open_bytes(&self) -> u64 {
        self.segment.bytes
    }

    /// Counts the records of a segment that retention took.
    pub fn removed(&mut self, number: u32) {
        self.forget(number, "records_expired");
    }

    fn forget(&mut self, number: u32, cause: &str) {
        self.unsealed.retain(|&other| other != number);
        self.held.remove(&number);
        self.stats.count(cause, self.records.remove(&number).unwrap_or(0));
    }

    /// Ends the last segment, and seals it if the session is `whole`.
    pub fn close(&mut self, whole: bool) -> Result<(), WriteError> {
        if let Err(error) = self.write_out() {
            // Part of the failed write may have landed, and must not be both read and counted.
            let _ = self.segment.file.set_len(self.segment.bytes);
            self.stats.dropped("write_failed", self.segment.unflushed_records);
            return Err(error);
        }
        self.segment.end().map_err(|cause| self.segment.error(&self.dir, cause))?;
        if whole {
            self.unsealed.push(self.segment.number);
        }
        self.seal()
    }
}
