//! Reads a journal back, one record at a time.

use std::collections::VecDeque;
use std::io::{
    BufReader, ErrorKind, Read, {self},
};
use std::sync::Arc;

use observer_model::{Body, Gap, Record, SECOND_NS};
use serde::Deserialize;
use serde_json::Value;

use super::dir::Dir;
use super::format::{CARRIED, Header, REPORT, SegmentName, UNWRITTEN, VERSION};
use super::heartbeat::last_beat;
use super::lines::{Line, Lines};
use super::sessions::segments;
use super::{Error, Progress, SessionEntry, Status, import};

/// A segment with this many lines that are not records is not worth reading on.
const MAX_BAD_LINES: u64 = 1_000;
/// A launcher starts its ranks long before this.
const MAX_LINES_BEFORE_JOB_ID: u32 = 50_000;
/// Past this, the journal is read instead.
const MAX_REPORT_BYTES: u64 = 16 << 20;
/// A session writes a record every 5 s at least, so a heartbeat that went on for longer than this
/// after the last one has outlived the journal.
const LONGEST_SILENCE_NS: u64 = 10 * SECOND_NS;
const EXPIRED: &str = "its segments were removed, so only their totals are known";

/// Gives each whole record to `each`, in the order written, and returns what a person should know
/// about the rest. Where records are lost, it gives a `journal` gap, and then the carried records.
pub fn read_session(
    session: &SessionEntry,
    each: impl FnMut(Record),
) -> Result<Vec<String>, Error> {
    read_with(session, &Arc::default(), each)
}

/// The same, for one who watches. A follower gets a running session's records until it ends.
pub fn read_with(
    session: &SessionEntry,
    progress: &Arc<Progress>,
    each: impl FnMut(Record),
) -> Result<Vec<String>, Error> {
    if let Some(recording) = &session.recording {
        return import::read(session, recording, progress, each);
    }
    let failed = |cause| Error::Read { path: session.path.clone(), cause };
    let folder = Dir::open(&session.path).map_err(failed)?;
    let mut replay = Replay::new(each, session);
    let (mut expected, mut is_sealed) = (1, false);
    let mut left = VecDeque::from(segments(&folder).map_err(failed)?);
    while let Some(segment) = left.pop_front().filter(|_| !progress.is_cancelled()) {
        if segment.number > expected {
            let (path, number) = (session.path.display(), segment.number);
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
            left.extend(
                segments(&folder)
                    .map_err(failed)?
                    .into_iter()
                    .filter(|it| it.number > segment.number),
            );
        }
    }
    if !progress.is_cancelled() && session.status != Status::Running {
        replay.finish(&folder, is_sealed);
    }
    let Replay { records, unknown, mut warnings, .. } = replay;
    if let Some((kind, count)) = unknown {
        warnings.push(format!(
            "{}: skipped {count} records that this version does not know, the first of type \
             {kind:?}; upgrade stormlog-observe to read them",
            session.path.display()
        ));
    }
    if records == 0 && !progress.is_cancelled() {
        let why = warnings.pop().map_or(String::new(), |warning| format!(" ({warning})"));
        return Err(failed(io::Error::other(format!("it holds no whole record{why}"))));
    }
    Ok(warnings)
}

/// The first job id that the session or one of its processes has.
pub fn job_id(session: &SessionEntry) -> Option<String> {
    if let Some(recording) = &session.recording {
        return recording.job_id.clone();
    }
    let folder = Dir::open(&session.path).ok()?;
    let mut left = MAX_LINES_BEFORE_JOB_ID;
    for segment in segments(&folder).ok()? {
        let Ok((_, mut lines)) = Lines::open(&folder, segment, &Arc::default()) else { continue };
        while let Ok(Some(line)) = lines.next() {
            left = left.checked_sub(1)?;
            let Line::Whole(_, line) = line else { continue };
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

/// The `report.json` that one of our sessions left when it ended.
pub fn saved_report(session: &SessionEntry) -> Option<Value> {
    let folder = Dir::open(&session.path).ok().filter(|_| session.recording.is_none())?;
    let text = BufReader::new(folder.read(REPORT).ok()?.take(MAX_REPORT_BYTES));
    serde_json::from_reader(text).ok()
}

/// Whether a session that ended had a later segment than it has now. It reads no journal.
pub fn lacks_its_end(session: &SessionEntry) -> bool {
    let Ok(folder) = Dir::open(&session.path) else { return false };
    let last = segments(&folder).ok().and_then(|it| Some(it.last()?.number));
    last < last_beat(&folder).and_then(|it| it.last_segment)
}

pub(super) fn read_header(folder: &Dir, segment: SegmentName) -> Option<Header> {
    Some(Lines::open(folder, segment, &Arc::default()).ok()?.0)
}

struct Replay<F> {
    each: F,
    is_running: bool,
    records: u64,
    last_ns: u64,
    has_ended: bool,
    /// Set from a loss until the next record that is not carried.
    gap: Option<Gap>,
    /// Until a segment's carried records have made up for what is not known.
    wants_carried: bool,
    /// The first type that we could not read, and how many such records there were.
    unknown: Option<(String, u64)>,
    warnings: Vec<String>,
}

/// What was skipped in one segment.
#[derive(Default)]
struct Skipped {
    bad_lines: Vec<u64>,
    damaged_flushes: u64,
}

impl<F: FnMut(Record)> Replay<F> {
    fn new(each: F, session: &SessionEntry) -> Self {
        Self {
            each,
            is_running: session.status == Status::Running,
            records: 0,
            last_ns: session.started_ns,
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
            // A gap of no length would be taken back.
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

    /// For a session that has no writer. Its last segment is sealed only after its end.
    fn finish(&mut self, folder: &Dir, is_sealed: bool) {
        if self.has_ended || self.records == 0 {
            return;
        }
        let end_ns = last_beat(folder).map_or(0, |it| it.heartbeat_ns);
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
        progress: &Arc<Progress>,
    ) -> Result<(), Error> {
        let path = folder.path().join(segment.file());
        let mut skipped = Skipped::default();
        let result = match Lines::open(folder, segment, progress) {
            Ok((Header { version, .. }, _)) if version > VERSION => {
                return Err(Error::NewerFormat { path, version });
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

    fn records(&mut self, mut lines: Lines, skipped: &mut Skipped) -> io::Result<()> {
        #[derive(Deserialize)]
        struct Typed {
            r#type: String,
        }
        let wants_carried = std::mem::take(&mut self.wants_carried);
        while let Some(line) = lines.next()? {
            let Line::Whole(number, line) = line else {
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
            } else if let Ok(Typed { r#type }) = serde_json::from_slice(line) {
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
    use observer_analysis::fixture::training_job;
    use observer_analysis::{Analysis, Severity};
    use observer_model::testing::{Damage, edgy};
    use observer_report::{report, text};
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::fixtures::*;
    use crate::format::FORMAT;
    use crate::list_sessions;

    /// Reads a segment that has `middle` between a start and an end.
    fn replay(version: u64, middle: &str) -> Result<(Vec<Record>, Vec<String>), Error> {
        let folder = tempfile::tempdir().unwrap();
        let header = Header { format: FORMAT.into(), version, ..Header::default() };
        let [header, start, end] =
            [serde_json::json!(header), serde_json::json!(start("a")), serde_json::json!(end(1))];
        let bytes = zstd::encode_all(format!("{header}\n{start}\n{middle}\n{end}\n").as_bytes(), 1);
        std::fs::write(folder.path().join("000001.jsonl.zst"), bytes.unwrap()).unwrap();
        let mut records = Vec::new();
        let warnings = read_session(&list_sessions(folder.path())?[0], |r| records.push(r))?;
        Ok((records, warnings))
    }

    #[test]
    fn a_newer_format_is_named() {
        let error = replay(9, "{}").unwrap_err();
        assert!(error.is_invalid_input() && error.to_string().contains("format 9"), "{error}");
    }

    #[test]
    fn unknown_types_cost_one_warning_with_no_escapes() {
        let unknown = r#"{"timestamp_ns":1,"type":"new\u001b[2J"}"#;
        let (records, warnings) = replay(VERSION, &[unknown; 3].join("\n")).unwrap();
        assert_eq!((records, warnings.len()), (vec![start("a"), end(1)], 1));
        assert!(warnings[0].contains("skipped 3") && !warnings[0].contains('\x1b'));
    }

    #[test]
    fn a_bad_line_costs_that_line() {
        let (records, warnings) = replay(VERSION, "{oops").unwrap();
        assert_eq!(records, [start("a"), end(1)]);
        assert!(warnings[0].contains("000001.jsonl.zst:3"), "{warnings:?}");
    }

    #[test]
    fn an_endless_line_or_endless_bad_lines_end_the_segment() {
        for (filler, cause) in [("x", "after line 2 is longer"), ("\n", "too many lines")] {
            let (records, warnings) = replay(VERSION, &filler.repeat(2 << 20)).unwrap();
            assert_eq!(without_gaps(records), [start("a")]);
            assert!(warnings.last().unwrap().contains(cause), "{warnings:?}");
        }
    }

    fn numbers(value: &mut Value) -> Vec<&mut Value> {
        match value {
            Value::Array(items) => items.iter_mut().flat_map(numbers).collect(),
            Value::Object(keys) => keys.values_mut().flat_map(numbers).collect(),
            Value::Number(_) => vec![value],
            _ => Vec::new(),
        }
    }

    fn as_lines(records: &[Value]) -> String {
        records.iter().map(|it| format!("{it}\n")).collect()
    }

    fn training_records() -> Vec<Value> {
        training_job().records.iter().map(|it| serde_json::json!(it)).collect()
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn any_numbers_in_any_order_give_a_summary(
            changes in prop::collection::vec((any::<Index>(), edgy()), 1..60),
            moves in prop::collection::vec(any::<(Index, Index)>(), 0..4),
        ) {
            let mut records = training_records();
            for (from, to) in moves {
                records.insert(to.index(records.len()), from.get(&records).clone());
            }
            let mut places: Vec<_> = records.iter_mut().flat_map(numbers).collect();
            changes.into_iter().for_each(|(place, value)| **place.get_mut(&mut places) = value.into());

            let mut analysis = Analysis::default();
            replay(VERSION, &as_lines(&records)).unwrap().0.iter().for_each(|it| analysis.push(it));
            let summary = analysis.summary("completed");
            prop_assert!(text::summary(&summary).starts_with("Session "));
            prop_assert!(serde_json::from_str::<Value>(&report::json(&summary, "analyze", Severity::Warning)).is_ok());
        }

        #[test]
        fn damaged_text_costs_only_its_lines(damage in Damage::several()) {
            let whole = training_records();
            let mut bytes = as_lines(&whole).into_bytes();
            damage.iter().for_each(|it| it.apply(&mut bytes));
            let records = replay(VERSION, &String::from_utf8_lossy(&bytes)).unwrap().0;
            prop_assert!(records.len() >= whole.len() + 2 - 2 * damage.len());
            prop_assert_eq!(records.last(), Some(&end(1)));
        }

        #[test]
        fn a_damaged_segment_gives_records_or_is_invalid_input(damage in Damage::several()) {
            let folder = tempfile::tempdir().unwrap();
            let header = serde_json::json!(Header { format: FORMAT.into(), ..Header::default() });
            let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
            for line in [vec![header], training_records()].concat() {
                io::Write::write_all(&mut encoder, as_lines(&[line]).as_bytes()).unwrap();
                io::Write::flush(&mut encoder).unwrap();
            }
            let mut bytes = encoder.finish().unwrap();
            damage.iter().for_each(|it| it.apply(&mut bytes));
            std::fs::write(folder.path().join("000001.jsonl.zst"), bytes).unwrap();
            let mut records = 0;
            match read_session(&list_sessions(folder.path()).unwrap()[0], |_| records += 1) {
                Ok(_) => prop_assert!(records > 0),
                Err(error) => prop_assert!(error.is_invalid_input()),
            }
        }
    }
}
