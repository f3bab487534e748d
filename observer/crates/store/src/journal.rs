//! Writes a session's records as segments of compressed JSON lines.
//!
//! The newest segment stays `.part` until the session ends whole: the next one is opened before the
//! last is sealed. That is how a reader tells a completed session without decompressing it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{
    Write, {self},
};
use std::mem;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use observer_model::{Body, Gap, Record};

use super::dir::Dir;
use super::format::{
    CARRIED, Header, MAX_RECORD_BYTES, MAX_SEGMENT_TEXT_BYTES, SegmentName, UNWRITTEN,
    checksum_line,
};
use super::standing::Standing;
use super::tally::Tally;
use super::{Error, Limits};

/// The fastest level, whose window and tables take about 1 MiB.
const ZSTD_LEVEL: i32 = 1;
/// An agent has many writers. A record mostly repeats the one of a second before, which this holds.
const ARCHIVE_WINDOW_LOG: u32 = 17;
/// A table of 16 KiB, since a writer that wakes once a second finds none of it in the cache.
const ARCHIVE_HASH_LOG: u32 = 12;
/// Under load, flush after this much text: it bounds the buffer, and how far a segment overshoots.
const FLUSH_TEXT_BYTES: u64 = 256 << 10;
/// So many of the latest finished segments stay open, to be saved if their directory is deleted.
const HELD_SEGMENTS: usize = 32;

pub(super) struct Journal {
    dir: Dir,
    header: Header,
    pub limits: Limits,
    archived: bool,
    tally: Arc<Tally>,
    segment: Segment,
    standing: Standing,
    /// Whether the last flush failed. Until one succeeds, new records are dropped.
    stalled: bool,
    /// The times of the first and the last record that were dropped for that.
    unwritten_ns: Option<(u64, u64)>,
    /// Whether the segment may not grow, and no other could be made.
    overgrown: bool,
    /// The numbers and lengths of finished segments, until the scribe takes them.
    pub closed: Vec<(u32, u64)>,
    /// Finished segments that are still to be renamed.
    unsealed: Vec<u32>,
    /// How many records each finished segment holds.
    records: BTreeMap<u32, u64>,
    /// Finished segments, by number. An archive has too many writers for this.
    held: BTreeMap<u32, File>,
    line: Vec<u8>,
}

impl Journal {
    pub fn create(
        dir: Dir,
        header: Header,
        limits: Limits,
        archived: bool,
        tally: Arc<Tally>,
    ) -> Result<Self, Error> {
        let mut standing = Standing::default();
        let segment = Segment::create(&dir, 1, &header, archived, &mut standing)?;
        let (stalled, overgrown, closed, unsealed, records, line, unwritten_ns, held) =
            Default::default();
        Ok(Self {
            dir,
            header,
            limits,
            archived,
            tally,
            segment,
            standing,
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
            return self.tally.dropped("record_invalid", 1);
        }
        if self.line.len() > MAX_RECORD_BYTES {
            return self.tally.dropped("record_oversized", 1);
        }
        self.line.push(b'\n');
        let written = !self.stalled && self.segment.add(&self.line).is_ok();
        if !written {
            self.tally.dropped("write_failed", 1);
            let at_ns = record.timestamp_ns;
            let (_, last_ns) = self.unwritten_ns.get_or_insert((at_ns, at_ns));
            *last_ns = at_ns.max(*last_ns);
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

    fn write_out(&mut self) -> Result<(), Error> {
        let mut result = self.segment.flush();
        if result.is_ok() && mem::take(&mut self.stalled) {
            if let Some((start_ns, end_ns)) = self.unwritten_ns.take() {
                let (signal, reason) = (Gap::JOURNAL.into(), UNWRITTEN.into());
                let gap = Gap { signal, pid: None, start_ns, end_ns: Some(end_ns), reason };
                self.append(&Record { timestamp_ns: start_ns, body: Body::Gap(gap) });
            }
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
        let next =
            Segment::create(&self.dir, number, &self.header, self.archived, &mut self.standing)?;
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
    pub fn restore(&mut self) -> Result<(), Error> {
        if !self.is_deleted() {
            return Ok(());
        }
        let Segment { number, file, bytes, .. } = &mut self.segment;
        let name = SegmentName { number: *number, sealed: false }.file();
        *file = self.dir.create_from(&name, file, *bytes)?;
        let exists = |number| {
            [true, false]
                .iter()
                .any(|&sealed| self.dir.stat(&SegmentName { number, sealed }.file()).is_some())
        };
        // If the disk fills meanwhile, the newest matter most.
        for (&number, file) in self.held.iter_mut().rev().filter(|it| !exists(*it.0)) {
            let name = SegmentName { number, sealed: true }.file();
            let Some(new) = self.tally.note(self.dir.create_from(&name, file, u64::MAX)) else {
                break;
            };
            *file = new;
            self.unsealed.retain(|&other| other != number);
        }
        let lost = Vec::from_iter(self.records.keys().copied().filter(|&it| !exists(it)));
        lost.into_iter().for_each(|number| self.forget(number, "records_deleted"));
        Ok(())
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
        self.tally.count(cause, self.records.remove(&number).unwrap_or(0));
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
    /// Of the text since the last checksum.
    crc: flate2::Crc,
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
        archived: bool,
        standing: &mut Standing,
    ) -> Result<Self, Error> {
        let name = SegmentName { number, sealed: false }.file();
        Self::begin(dir.create(&name)?, number, header, archived, standing).map_err(|cause| {
            dir.remove(&name);
            dir.write_error(&name, cause)
        })
    }

    fn begin(
        file: File,
        number: u32,
        header: &Header,
        archived: bool,
        standing: &mut Standing,
    ) -> io::Result<Self> {
        let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
        encoder.include_checksum(true)?;
        if archived {
            encoder.window_log(ARCHIVE_WINDOW_LOG)?;
            encoder.set_parameter(zstd::stream::raw::CParameter::HashLog(ARCHIVE_HASH_LOG))?;
        }
        let mut segment = Self {
            number,
            file,
            encoder,
            crc: flate2::Crc::new(),
            opened: Instant::now(),
            bytes: 0,
            opening_bytes: 0,
            text: 0,
            records: 0,
            unflushed_text: 0,
            unflushed_records: 0,
        };
        segment.write(&serde_json::to_vec(header)?)?;
        segment.write(b"\n")?;
        // One who only lists the session reads no further.
        segment.write_checksum()?;
        for entry in standing.in_order() {
            segment.write(CARRIED)?;
            segment.write(&entry.line[1..])?;
        }
        segment.flush()?;
        segment.opening_bytes = segment.bytes;
        Ok(segment)
    }

    fn write(&mut self, text: &[u8]) -> io::Result<()> {
        self.crc.update(text);
        self.encoder.write_all(text)
    }

    fn write_checksum(&mut self) -> io::Result<()> {
        match mem::take(&mut self.crc) {
            crc if crc.amount() == 0 => Ok(()),
            crc => self.encoder.write_all(checksum_line(&crc).as_bytes()),
        }
    }

    fn add(&mut self, line: &[u8]) -> io::Result<()> {
        self.write(line)?;
        self.unflushed_text += line.len() as u64;
        self.unflushed_records += 1;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.write_checksum()?;
        self.encoder.flush()?;
        self.write_buffer()
    }

    fn end(&mut self) -> io::Result<()> {
        self.write_checksum()?;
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

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;

    use super::*;
    use crate::Status;
    use crate::fixtures::*;

    /// With `segment_bytes` of 1, each flush starts a new segment.
    fn journal(folder: &Path, segment_bytes: u64) -> Journal {
        let header = Header::new("a".into(), 0);
        let limits = Limits { segment_bytes, ..Limits::default() };
        let dir = Dir::make(folder, None).unwrap();
        let mut journal = Journal::create(dir, header, limits, false, Arc::default()).unwrap();
        journal.append(&start("a"));
        journal
    }

    fn any_record() -> impl Strategy<Value = Record> {
        (0..4, 0..1_000u64, 1..4u32).prop_map(|(kind, ms, pid)| match kind {
            0 => process(ms, pid),
            1 => memory(ms, pid, ms, ms),
            2 => exit(ms, pid),
            _ => free(ms),
        })
    }

    fn any_batches() -> impl Strategy<Value = Vec<Vec<Record>>> {
        prop::collection::vec(prop::collection::vec(any_record(), 0..12), 1..8)
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(32))]

        #[test]
        fn each_record_is_read_once_however_segments_fall(batches in any_batches(), size in 1..600u64) {
            let folder = tempfile::tempdir().unwrap();
            let mut journal = journal(folder.path(), size);
            for batch in &batches {
                batch.iter().for_each(|record| journal.append(record));
                journal.flush().unwrap();
            }
            journal.append(&end(1_000));
            journal.close(true).unwrap();
            let expected = [vec![start("a")], batches.concat(), vec![end(1_000)]].concat();
            prop_assert_eq!(read(folder.path(), "a"), (expected, vec![]));
        }
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(3))]

        #[test]
        fn truncation_at_any_byte_keeps_every_whole_flush(batches in any_batches()) {
            let folder = tempfile::tempdir().unwrap();
            let mut journal = journal(folder.path(), u64::MAX);
            // The file's length after each flush, and the records that it then held.
            let mut flushes = Vec::new();
            for batch in [vec![]].iter().chain(&batches) {
                batch.iter().for_each(|record| journal.append(record));
                journal.flush().unwrap();
                flushes.push((journal.segment.bytes, journal.segment.records as usize));
            }
            journal.close(true).unwrap();
            let all = [vec![start("a")], batches.concat()].concat();
            let entry = session(folder.path(), "a");
            for length in (0..journal.segment.bytes).rev() {
                journal.segment.file.set_len(length).unwrap();
                let mut records = Vec::new();
                let result = crate::read_session(&entry, |record| records.push(record));
                prop_assert_eq!(gaps(&records).len(), usize::from(result.is_ok()));
                let records = without_gaps(records);
                let flushed = flushes.iter().rfind(|flush| flush.0 <= length).map_or(0, |flush| flush.1);
                prop_assert!(records.len() >= flushed && all.starts_with(&records), "at {length}");
                match result {
                    Ok(warnings) => prop_assert!(warnings[0].contains("cut short")),
                    Err(error) => prop_assert!(records.is_empty() && error.is_invalid_input()),
                }
            }
        }
    }

    #[test]
    fn no_flipped_bit_changes_or_hides_a_record_unseen() {
        for is_sealed in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let (mut journal, mut all) = (journal(folder.path(), u64::MAX), vec![start("a")]);
            for ms in 1..=4 {
                all.push(if ms == 4 && is_sealed { end(ms) } else { memory(ms, 7, ms * 1234, 99) });
                journal.append(&all[ms as usize]);
                journal.flush().unwrap();
            }
            if is_sealed {
                journal.close(true).unwrap();
            }
            let (entry, file) = (session(folder.path(), "a"), &journal.segment.file);
            let mut kept_later_records = false;
            for (at, bit) in
                (0..journal.segment.bytes).flat_map(|at| (0..8).map(move |it| (at, it)))
            {
                let mut byte = [0];
                file.read_exact_at(&mut byte, at).unwrap();
                file.write_all_at(&[byte[0] ^ 1 << bit], at).unwrap();
                let mut records = Vec::new();
                let result = crate::read_session(&entry, |record| records.push(record));
                file.write_all_at(&byte, at).unwrap();

                let has_gap = !gaps(&records).is_empty();
                let records = without_gaps(records);
                assert!(records.iter().all(|it| all.contains(it)), "{at}.{bit}: {records:?}");
                let is_told = result.map_or(true, |warnings| has_gap && !warnings.is_empty());
                assert!(records == all || is_told, "{at}.{bit}: {records:?}");
                kept_later_records |= records != all && records.last() == all.last();
            }
            assert!(kept_later_records);
        }
    }

    #[test]
    fn a_missing_segment_is_a_gap_and_the_next_one_makes_up_for_its_processes() {
        for (missing, expected) in [
            (2, vec![start("a"), start("a"), process(2, 7), free(3), end(4)]),
            (4, vec![start("a"), process(2, 7), free(1), free(3)]),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let mut journal = journal(folder.path(), 1);
            for batch in [vec![], vec![process(2, 7), free(1)], vec![free(3)]] {
                batch.iter().for_each(|record| journal.append(record));
                journal.flush().unwrap();
            }
            journal.append(&end(4));
            journal.close(true).unwrap();
            std::fs::remove_file(folder.path().join(format!("00000{missing}.jsonl.zst"))).unwrap();
            let (records, warnings) = read(folder.path(), "a");
            assert_eq!(Vec::from_iter(gaps(&records).iter().map(|it| &it.reason)), [Gap::MISSING]);
            assert!(warnings[0].contains("missing"), "{warnings:?}");
            assert_eq!(without_gaps(records), expected);
        }
    }

    #[test]
    fn a_full_disk_drops_and_counts_and_then_restates_what_stands() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = journal(folder.path(), u64::MAX);
        let full = File::options().write(true).open("/dev/full").unwrap();
        let file = mem::replace(&mut journal.segment.file, full);
        journal.append(&process(1, 7));
        assert!(journal.flush().unwrap_err().to_string().contains("free space"));
        [free(2), exit(3, 7)].iter().for_each(|record| journal.append(record));

        journal.segment.file = file;
        journal.flush().unwrap();
        journal.append(&free(4));
        journal.close(true).unwrap();
        let records = read(folder.path(), "a").0;
        let gap = gaps(&records)[0];
        assert_eq!(
            (gap.start_ns, gap.end_ns, &*gap.reason),
            (2_000_000, Some(3_000_000), UNWRITTEN)
        );
        assert_eq!(without_gaps(records), [start("a"), process(1, 7), exit(3, 7), free(4)]);
        assert_eq!(journal.tally.counters().causes["write_failed"], 2);
    }

    #[test]
    fn a_failed_seal_is_tried_again() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = journal(folder.path(), 1);
        let sealed = folder.path().join("000001.jsonl.zst");
        std::fs::create_dir(&sealed).unwrap();
        assert!(journal.flush().is_err());
        std::fs::remove_dir(&sealed).unwrap();
        journal.flush().unwrap();
        assert!(sealed.is_file());
        assert_eq!(session(folder.path(), "a").status, Status::Interrupted);
    }

    #[test]
    fn an_old_segment_is_sealed_only_if_it_holds_a_record() {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = journal(folder.path(), u64::MAX);
        journal.limits.segment_age = std::time::Duration::ZERO;
        (0..3).for_each(|_| journal.flush().unwrap());
        assert_eq!(journal.number(), 2);
    }
}
