//! One pass over one file: what its readers share, and what becomes of a bad line.

use std::fs::File;
use std::io::{
    BufRead, BufReader, {self},
};
use std::path::Path;
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use observer_model::units::count;

use super::event::{Event, Row, Who};
use super::{bundle, document, lines, table};
use crate::Progress;

/// The longest event. Stormlog's are about a thousandth of it.
pub(super) const MAX_EVENT_BYTES: u64 = 1 << 20;
/// The most that is passed over in search of the next event. A crash can leave a segment of zeros.
pub(super) const MAX_SKIPPED_BYTES: u64 = 64 << 20;
/// Bad lines that are named one by one.
const NAMED: u64 = 5;
/// After this many bad lines in a row, the file is something else.
const MAX_BAD_RUN: u64 = 1_000;
/// A cause can quote the line.
const CAUSE_CHARS: usize = 200;

/// The fullest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    Lines,
    Document,
    Table,
    /// A diagnose bundle's.
    Timeline,
}

impl Form {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "jsonl" | "ndjson" => Some(Self::Lines),
            "json" => Some(Self::Document),
            "csv" | "tsv" => Some(Self::Table),
            _ => None,
        }
    }
}

pub(super) struct Scan<'a> {
    pub path: &'a Path,
    given: Option<Who>,
    progress: &'a Arc<Progress>,
    each: &'a mut dyn FnMut(Event),
    last: Arc<Who>,
    warnings: Vec<String>,
    bad: u64,
    bad_run: u64,
}

impl<'a> Scan<'a> {
    pub fn new(
        path: &'a Path,
        given: Option<Who>,
        progress: &'a Arc<Progress>,
        each: &'a mut dyn FnMut(Event),
    ) -> Self {
        let (last, warnings, bad, bad_run) = Default::default();
        Self { path, given, progress, each, last, warnings, bad, bad_run }
    }

    /// Gives the warnings.
    pub fn run(mut self, form: Form) -> Vec<String> {
        let result = open(self.path, self.progress).and_then(|text| match form {
            Form::Lines => lines::read(text, &mut self),
            Form::Document => document::read(text, &mut self),
            Form::Table => table::read(text, &mut self),
            Form::Timeline => bundle::read_timeline(text, &mut self),
        });
        let path = self.path.display();
        if self.bad > NAMED {
            self.warnings.push(format!("{path}: skipped {} in all", count(self.bad, "bad line")));
        }
        if let Some(cause) = result.err().filter(|_| !self.progress.is_cancelled()) {
            self.warnings.push(format!("{path}: {cause}"));
        }
        self.warnings
    }

    /// Fails when the file is not worth reading on.
    pub fn row(&mut self, line: u64, row: Result<Row, String>) -> io::Result<()> {
        match row.and_then(|it| it.event(&mut self.last, self.given.as_ref())) {
            Ok(event) => {
                self.bad_run = 0;
                (self.each)(event);
            }
            Err(cause) => {
                (self.bad, self.bad_run) = (self.bad + 1, self.bad_run + 1);
                if self.bad <= NAMED {
                    let cause: String = cause.chars().take(CAUSE_CHARS).collect();
                    self.warnings.push(format!("{}:{line}: skipped: {cause}", self.path.display()));
                }
            }
        }
        match self.bad_run < MAX_BAD_RUN {
            true => Ok(()),
            false => Err(give_up(line, format!("{} in a row", count(MAX_BAD_RUN, "bad line")))),
        }
    }
}

pub(super) fn give_up(line: u64, cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("read only up to line {line}: {cause}"))
}

pub(super) fn too_long() -> String {
    format!("it is longer than {} MiB", MAX_EVENT_BYTES >> 20)
}

/// The message without serde's position, which counts from the event and not from the file.
pub(super) fn cause(error: serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |it| it.0).into()
}

pub(super) fn open(path: &Path, progress: &Arc<Progress>) -> io::Result<impl BufRead + use<>> {
    // Opening a FIFO would wait for ever.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let file = progress.counting(File::open(path)?);
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    Ok(BufReader::with_capacity(128 << 10, text))
}
