//! Reads a journal back, one record at a time.

use std::collections::VecDeque;
use std::io;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use observer_model::{Body, Gap, Record, SECOND_NS};
use serde::Deserialize;

use crate::dir::Dir;
use crate::error::ReadError;
use crate::folder::{SessionStatus, last_heartbeat, segments};
use crate::format::{CARRIED, SegmentHeader, UNWRITTEN, VERSION};
use crate::layout::SegmentName;
use crate::lines::{SegmentLine, SegmentLines};
use crate::progress::ReadProgress;

/// A segment with this many lines that are not records is not worth reading on.
const MAX_BAD_LINES: u64 = 1_000;
/// A launcher starts its ranks long before this.
const MAX_LINES_BEFORE_JOB_ID: u32 = 50_000;
/// A session writes a record every 5 s at least, so if the heartbeat went on for longer than this
/// after the last record, the journal has lost its end.
const LONGEST_SILENCE_NS: u64 = 10 * SECOND_NS;
const EXPIRED: &str = "its segments were removed, so only their totals are known";

/// Gives the records of the journal in `path` to `each`, and returns warnings about what is lost.
pub(crate) fn read(
    path: &Path,
    status: SessionStatus,
    started_ns: u64,
    progress: &Arc<ReadProgress>,
    each: &mut dyn FnMut(Record),
) -> Result<Vec<String>, ReadError> {
    let failed = |cause| ReadError::Io { path: path.into(), cause };
    let folder = Dir::open(path).map_err(failed)?;
    let mut replay = JournalReplay::new(each, status, started_ns);
    let (mut expected, mut is_sealed) = (1, false);
    let mut left = VecDeque::from(segments(&folder).map_err(failed)?);
    while let Some(segment) = left.pop_front().filter(|_| !progress.is_cancelled()) {
        if segment.number > expected {
            let (path, number) = (path.display(), segment.number);
            // Retention takes the oldest first.
            let (reason, what) = match expected {
                1 => (EXPIRED, "were removed"),
                _ => (Gap::MISSING, "are missing"),
            };
            replay.open_gap(reason);
            replay.warnings.push(format!(
                "{path}: segments before {number} {what}, so only their totals are known"
            ));
        }
        is_sealed = segment.sealed;
        expected = segment.number.saturating_add(1);
        replay.segment(&folder, segment, progress)?;
        if progress.follows && left.is_empty() {
            let now = segments(&folder).map_err(failed)?;
            left.extend(now.into_iter().filter(|later| later.number > segment.number));
        }
    }
    if !progress.is_cancelled() && status != SessionStatus::Running {
        replay.finish(&folder, is_sealed);
    }
    let JournalReplay { records, unknown, mut warnings, .. } = replay;
    if let Some((kind, count)) = unknown {
        warnings.push(format!(
            "{}: skipped {count} records that this version does not know, the first of type \
             {kind:?}; upgrade stormlog-observe to read them",
            path.display()
        ));
    }
    if records == 0 && !progress.is_cancelled() {
        let why = warnings.pop().map_or(String::new(), |warning| format!(" ({warning})"));
        return Err(failed(io::Error::other(format!("it holds no whole record{why}"))));
    }
    Ok(warnings)
}

/// The first job id that the session or one of its processes has.
pub(crate) fn job_id(folder: &Dir) -> Option<String> {
    let mut left = MAX_LINES_BEFORE_JOB_ID;
    for segment in segments(folder).ok()? {
        let Ok((_, mut lines)) = SegmentLines::open(folder, segment, &Arc::default()) else {
            continue;
        };
        while let Ok(Some(line)) = lines.next() {
            left = left.checked_sub(1)?;
            let SegmentLine::Whole(_, line) = line else { continue };
            let id = match serde_json::from_slice(line) {
                Ok(Record { body: Body::SessionStart(start), .. }) => start.job_id,
                Ok(Record { body: Body::Process(process), .. }) => process.job_id,
                _ => None,
            };
            if id.is_some() {
                return id;
            }
        }
    }
    None
}

struct JournalReplay<'a> {
    each: &'a mut dyn FnMut(Record),
    is_running: bool,
    records: u64,
    last_ns: u64,
    has_ended: bool,
    /// The gap that is open. It lasts from a loss to the next record that is not a carried one.
    gap: Option<Gap>,
    /// Whether the next segment's carried records are needed: at the start, and after a loss.
    wants_carried: bool,
    /// The first type that we could not read, and how many such records there were.
    unknown: Option<(String, u64)>,
    warnings: Vec<String>,
}

/// What was skipped in one segment.
#[derive(Default)]
struct SkippedLines {
    bad_lines: Vec<u64>,
    damaged_flushes: u64,
}

impl<'a> JournalReplay<'a> {
    fn new(each: &'a mut dyn FnMut(Record), status: SessionStatus, started_ns: u64) -> Self {
        Self {
            each,
            is_running: status == SessionStatus::Running,
            records: 0,
            last_ns: started_ns,
            has_ended: false,
            gap: None,
            wants_carried: true,
            unknown: None,
            warnings: Vec::new(),
        }
    }

    fn open_gap(&mut self, reason: &str) {
        self.wants_carried = true;
        if self.gap.is_none() && !self.has_ended {
            let (signal, reason) = (Gap::JOURNAL.into(), reason.into());
            self.gap = Some(Gap { signal, reason, start_ns: self.last_ns, ..Gap::default() });
            // The session's start stays the first record.
            if self.records > 0 {
                self.give_gap();
            }
        }
    }

    fn close_gap(&mut self, end_ns: u64) {
        if let Some(gap) = &mut self.gap {
            // The analysis takes a gap of no length to mean that there was none.
            gap.end_ns = Some(end_ns.max(gap.start_ns.saturating_add(1)));
            self.give_gap();
            self.gap = None;
        }
    }

    fn give_gap(&mut self) {
        if let Some(gap) = self.gap.clone() {
            (self.each)(Record { timestamp_ns: self.last_ns, body: Body::Gap(gap) });
        }
    }

    /// Ends a session that has no writer and no `SessionEnd`. A writer seals the last segment only
    /// after that record, so if the last one here is sealed, a later one is missing.
    fn finish(&mut self, folder: &Dir, is_sealed: bool) {
        if self.has_ended || self.records == 0 {
            return;
        }
        let end_ns = last_heartbeat(folder).map_or(0, |heartbeat| heartbeat.heartbeat_ns);
        if is_sealed && self.gap.is_none() {
            self.open_gap(Gap::MISSING);
            self.warnings.push(format!("{}: its last segment is missing", folder.path().display()));
        } else if end_ns.saturating_sub(self.last_ns) > LONGEST_SILENCE_NS {
            self.open_gap(UNWRITTEN);
        }
        self.close_gap(end_ns.max(self.last_ns));
    }

    fn segment(
        &mut self,
        folder: &Dir,
        segment: SegmentName,
        progress: &Arc<ReadProgress>,
    ) -> Result<(), ReadError> {
        let path = folder.path().join(segment.file());
        let mut skipped = SkippedLines::default();
        let result = match SegmentLines::open(folder, segment, progress) {
            Ok((SegmentHeader { version, .. }, _)) if version > VERSION => {
                return Err(ReadError::NewerFormat { path, version });
            }
            Ok((_, lines)) => self.records(lines, &mut skipped),
            Err(cause) => Err(cause),
        };
        let path = path.display();
        if let Some(first) = skipped.bad_lines.first() {
            let count = skipped.bad_lines.len();
            self.warnings.push(format!("{path}:{first}: not a record; skipped {count} such lines"));
        }
        if skipped.damaged_flushes > 0 {
            self.warnings
                .push(format!("{path}: damaged; skipped the records that fail their checksum"));
        }
        let Some(cause) = result.err().filter(|_| !progress.is_cancelled()) else { return Ok(()) };
        self.warnings.push(match cause.kind() {
            // Its writer is in the middle of a flush.
            ErrorKind::UnexpectedEof if self.is_running && !segment.sealed => return Ok(()),
            ErrorKind::UnexpectedEof => {
                format!("{path}: cut short; read up to its last whole record")
            }
            _ => format!("{path}: {cause}; skipped the rest of it"),
        });
        self.open_gap(Gap::DAMAGED);
        Ok(())
    }

    fn records(&mut self, mut lines: SegmentLines, skipped: &mut SkippedLines) -> io::Result<()> {
        #[derive(Deserialize)]
        struct AnyRecord {
            r#type: String,
        }
        let wants_carried = std::mem::take(&mut self.wants_carried);
        while let Some(line) = lines.next()? {
            let SegmentLine::Whole(number, line) = line else {
                skipped.damaged_flushes += 1;
                self.open_gap(Gap::DAMAGED);
                continue;
            };
            let is_carried = line.starts_with(CARRIED);
            if is_carried && !wants_carried {
                continue;
            }
            if let Ok(record) = serde_json::from_slice::<Record>(line) {
                self.give(record, is_carried);
            } else if let Ok(AnyRecord { r#type }) = serde_json::from_slice(line) {
                self.unknown.get_or_insert_with(|| (r#type.chars().take(64).collect(), 0)).1 += 1;
            } else {
                skipped.bad_lines.push(number);
                if skipped.bad_lines.len() as u64 == MAX_BAD_LINES {
                    return Err(io::Error::other("too many lines are not records"));
                }
            }
        }
        Ok(())
    }

    fn give(&mut self, record: Record, is_carried: bool) {
        self.records += 1;
        self.last_ns = self.last_ns.max(record.timestamp_ns);
        self.has_ended |= matches!(record.body, Body::SessionEnd(_));
        if !is_carried {
            self.close_gap(self.last_ns);
        }
        (self.each)(record);
        if self.records == 1 {
            self.give_gap();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use observer_model::testing::Damage;
    use proptest::prelude::*;

    use super::*;
    use crate::format::FORMAT;
    use crate::list_sessions;
    use crate::testing::*;

    fn lines() -> Vec<String> {
        let of_process = |pid| {
            let ms = u64::from(pid) * 10;
            [process(ms, pid), memory(ms + 1, pid, ms, ms), free(ms + 2), exit(ms + 3, pid)]
        };
        (1..20)
            .flat_map(of_process)
            .map(|record| format!("{}\n", serde_json::json!(record)))
            .collect()
    }

    #[test]
    fn a_newer_format_is_named() {
        let error = replay_version(9, "{}").unwrap_err();
        assert!(error.to_string().contains("format 9"), "{error}");
    }

    #[test]
    fn unknown_types_cost_one_warning_with_no_escapes() {
        let unknown = r#"{"timestamp_ns":1,"type":"new\u001b[2J"}"#;
        let (records, warnings) = replay_text(&[unknown; 3].join("\n")).unwrap();
        assert_eq!((records, warnings.len()), (vec![start("a"), end(1)], 1));
        assert!(warnings[0].contains("skipped 3") && !warnings[0].contains('\x1b'));
    }

    #[test]
    fn a_bad_line_costs_that_line() {
        let (records, warnings) = replay_text("{oops").unwrap();
        assert_eq!(records, [start("a"), end(1)]);
        assert!(warnings[0].contains("000001.jsonl.zst:3"), "{warnings:?}");
    }

    #[test]
    fn an_endless_line_or_endless_bad_lines_end_the_segment() {
        for (filler, cause) in [("x", "after line 2 is longer"), ("\n", "too many lines")] {
            let (records, warnings) = replay_text(&filler.repeat(2 << 20)).unwrap();
            assert_eq!(without_gaps(records), [start("a")]);
            assert!(warnings.last().unwrap().contains(cause), "{warnings:?}");
        }
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn damaged_text_costs_only_its_lines(damages in Damage::several()) {
            let lines = lines();
            let mut bytes = lines.concat().into_bytes();
            for damage in &damages {
                damage.apply(&mut bytes);
            }
            let records = replay_text(&String::from_utf8_lossy(&bytes)).unwrap().0;
            prop_assert!(records.len() >= lines.len() + 2 - 2 * damages.len());
            prop_assert_eq!(records.last(), Some(&end(1)));
        }

        #[test]
        fn a_damaged_segment_gives_records_or_an_error(damages in Damage::several()) {
            let folder = tempfile::tempdir().unwrap();
            let header = SegmentHeader { format: FORMAT.into(), ..SegmentHeader::default() };
            let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
            for line in [vec![format!("{}\n", serde_json::json!(header))], lines()].concat() {
                encoder.write_all(line.as_bytes()).unwrap();
                encoder.flush().unwrap();
            }
            let mut bytes = encoder.finish().unwrap();
            for damage in &damages {
                damage.apply(&mut bytes);
            }
            std::fs::write(folder.path().join("000001.jsonl.zst"), bytes).unwrap();
            let mut records = 0;
            let result = list_sessions(folder.path()).unwrap()[0].read(|_| records += 1);
            prop_assert_eq!(result.is_ok(), records > 0);
        }
    }
}
