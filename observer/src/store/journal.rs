//! Writes a session's records as segments of compressed JSON lines.
//!
//! The newest segment stays `.part` until the session ends whole: the next one is opened before the
//! last is sealed. That is how a reader tells a completed session without decompressing it.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::time::Instant;
use std::{collections::BTreeMap, mem, sync::Arc};

use super::format::{CARRIED, Header, MAX_RECORD_BYTES, MAX_SEGMENT_TEXT_BYTES, SegmentName};
use super::{Error, Limits, dir::Dir, standing::Standing, tally::Tally};
use crate::record::Record;

/// The fastest level, whose window and tables take about 1 MiB.
const ZSTD_LEVEL: i32 = 1;
/// Under load, flush after this much text: it bounds the buffer, and how far a segment overshoots.
const FLUSH_TEXT_BYTES: u64 = 256 << 10;

pub(super) struct Journal {
    dir: Dir,
    header: Header,
    limits: Limits,
    tally: Arc<Tally>,
    segment: Segment,
    standing: Standing,
    /// Whether the last flush failed. Until one succeeds, new records are dropped.
    stalled: bool,
    /// Finished segments that are still to be renamed.
    unsealed: Vec<u32>,
    /// How many records each finished segment holds.
    records: BTreeMap<u32, u64>,
    line: Vec<u8>,
}

impl Journal {
    pub fn create(
        dir: Dir,
        header: Header,
        limits: Limits,
        tally: Arc<Tally>,
    ) -> Result<Self, Error> {
        let mut standing = Standing::default();
        let segment = Segment::create(&dir, 1, &header, &mut standing)?;
        let (unsealed, records, line) = Default::default();
        let stalled = false;
        Ok(Self { dir, header, limits, tally, segment, standing, stalled, unsealed, records, line })
    }

    pub fn append(&mut self, record: &Record) {
        self.line.clear();
        if serde_json::to_writer(&mut self.line, record).is_err() {
            return self.tally.dropped("record_invalid", 1);
        }
        if self.line.len() > MAX_RECORD_BYTES {
            return self.tally.dropped("record_oversized", 1);
        }
        self.line.push(b'\n');
        let written = !self.stalled && self.segment.add(&self.line).is_ok();
        if !written {
            self.tally.dropped("write_failed", 1);
        }
        if !self.standing.note(&record.body, &self.line, written) {
            self.tally.count("records_not_carried", 1);
        }
        if written && self.segment.unflushed_text >= FLUSH_TEXT_BYTES {
            let flushed = self.flush();
            self.tally.note(flushed);
        }
    }

    /// Hands all that was appended to the kernel, and starts a new segment if one is due.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.write_out()?;
        let segment = &self.segment;
        let bytes = segment.bytes - segment.opening_bytes;
        let due = self.limits.segment_is_due(bytes, segment.opened.elapsed())
            || segment.text >= MAX_SEGMENT_TEXT_BYTES / 4;
        let rolled = if due && segment.records > 0 { self.roll() } else { Ok(()) };
        self.seal().and(rolled)
    }

    fn write_out(&mut self) -> Result<(), Error> {
        let mut result = self.segment.flush();
        if result.is_ok() && self.stalled {
            // What was dropped meanwhile may have been the only word on a process or its exit.
            for entry in self.standing.in_order().into_iter().filter(|entry| !entry.written) {
                entry.written = self.segment.add(&entry.line).is_ok();
            }
            result = self.segment.flush();
        }
        self.stalled = result.is_err();
        result.map_err(|cause| self.segment.error(&self.dir, cause))
    }

    fn roll(&mut self) -> Result<(), Error> {
        let number = self.segment.number + 1;
        let next = Segment::create(&self.dir, number, &self.header, &mut self.standing)?;
        let mut last = mem::replace(&mut self.segment, next);
        self.records.insert(last.number, last.records);
        self.unsealed.push(last.number);
        last.end().map_err(|cause| last.error(&self.dir, cause))
    }

    /// A rename that fails is tried again at the next flush.
    fn seal(&mut self) -> Result<(), Error> {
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

    /// Counts the records of a segment that retention took.
    pub fn removed(&mut self, number: u32) {
        self.tally.count("records_expired", self.records.remove(&number).unwrap_or(0));
    }

    /// Ends the last segment, and seals it if the session is `whole`.
    pub fn close(&mut self, whole: bool) -> Result<(), Error> {
        if let Err(error) = self.write_out() {
            // Part of the failed write may have landed, and must not be both read and counted.
            let _ = self.segment.file.set_len(self.segment.bytes);
            self.tally.dropped("write_failed", self.segment.unflushed_records);
            return Err(error);
        }
        self.segment.end().map_err(|cause| self.segment.error(&self.dir, cause))?;
        if whole {
            self.unsealed.push(self.segment.number);
        }
        self.seal()
    }
}

/// One file, which is one zstd frame.
struct Segment {
    number: u32,
    file: File,
    /// Its buffer keeps what the disk has not taken, so a failed write can be tried again.
    encoder: zstd::Encoder<'static, Vec<u8>>,
    opened: Instant,
    bytes: u64,
    /// The header and the carried records, which do not make a segment due.
    opening_bytes: u64,
    text: u64,
    records: u64,
    unflushed_text: u64,
    unflushed_records: u64,
}

impl Segment {
    fn create(
        dir: &Dir,
        number: u32,
        header: &Header,
        standing: &mut Standing,
    ) -> Result<Self, Error> {
        let name = SegmentName { number, sealed: false }.file();
        Self::begin(dir.create(&name)?, number, header, standing).map_err(|cause| {
            dir.remove(&name);
            dir.write_error(&name, cause)
        })
    }

    fn begin(
        file: File,
        number: u32,
        header: &Header,
        standing: &mut Standing,
    ) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
        encoder.include_checksum(true)?;
        serde_json::to_writer(&mut encoder, header)?;
        encoder.write_all(b"\n")?;
        for entry in standing.in_order() {
            encoder.write_all(CARRIED)?;
            encoder.write_all(&entry.line[1..])?;
        }
        let mut segment = Self {
            number,
            file,
            encoder,
            opened: Instant::now(),
            bytes: 0,
            opening_bytes: 0,
            text: 0,
            records: 0,
            unflushed_text: 0,
            unflushed_records: 0,
        };
        segment.flush()?;
        segment.opening_bytes = segment.bytes;
        Ok(segment)
    }

    fn add(&mut self, line: &[u8]) -> io::Result<()> {
        self.encoder.write_all(line)?;
        self.unflushed_text += line.len() as u64;
        self.unflushed_records += 1;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.encoder.flush()?;
        self.write_buffer()
    }

    fn end(&mut self) -> io::Result<()> {
        self.encoder.do_finish()?;
        self.write_buffer()
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        let buffer = self.encoder.get_mut();
        self.file.write_all_at(buffer, self.bytes)?;
        self.bytes += buffer.len() as u64;
        buffer.clear();
        self.text += mem::take(&mut self.unflushed_text);
        self.records += mem::take(&mut self.unflushed_records);
        Ok(())
    }

    fn error(&self, dir: &Dir, cause: io::Error) -> Error {
        dir.write_error(SegmentName { number: self.number, sealed: false }.file(), cause)
    }
}
