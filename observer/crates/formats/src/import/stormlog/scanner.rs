//! What the readers of every syntax share: opening a file, and turning its rows into events or
//! warnings.

use std::io;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytesBuilder;
use observer_model::units::count;
use serde_json::Value;

use super::event::{EventOrigin, EventRow, ImportedEvent};
use crate::import::input_file::InputFile;

/// The longest event. Stormlog's are about a thousandth of it.
pub(super) const MAX_EVENT_BYTES: u64 = 1 << 20;
/// The most that is passed over in search of the next event. A crash can leave a segment of zeros.
pub(super) const MAX_SKIPPED_BYTES: u64 = 64 << 20;
/// This many bad lines get a warning each.
const MAX_NAMED_LINES: u64 = 5;
/// After this many bad lines in a row, the file is something else.
const MAX_BAD_IN_A_ROW: u64 = 1_000;
/// The cause in a warning is cut to this length, since it can quote the line.
const CAUSE_CHARS: usize = 200;

pub(super) struct RowScanner<'a> {
    pub path: &'a Path,
    defaults: Option<&'a EventOrigin>,
    each: &'a mut dyn FnMut(ImportedEvent),
    /// The origin of the last event. The next one shares it if it is the same.
    last: Arc<EventOrigin>,
    warnings: Vec<String>,
    bad_lines: u64,
    bad_in_a_row: u64,
}

impl<'a> RowScanner<'a> {
    pub fn new(
        path: &'a Path,
        defaults: Option<&'a EventOrigin>,
        each: &'a mut dyn FnMut(ImportedEvent),
    ) -> Self {
        let (last, warnings, bad_lines, bad_in_a_row) = Default::default();
        Self { path, defaults, each, last, warnings, bad_lines, bad_in_a_row }
    }

    /// `error` is what ended the reading early.
    pub fn into_warnings(mut self, error: Option<io::Error>) -> Vec<String> {
        let path = self.path.display();
        if self.bad_lines > MAX_NAMED_LINES {
            self.warnings
                .push(format!("{path}: skipped {} in all", count(self.bad_lines, "bad line")));
        }
        if let Some(cause) = error {
            self.warnings.push(format!("{path}: {cause}"));
        }
        self.warnings
    }

    /// Fails when the file is not worth reading on.
    pub fn row(&mut self, line: u64, row: Result<EventRow, String>) -> io::Result<()> {
        match row.and_then(|row| row.event(&mut self.last, self.defaults)) {
            Ok(event) => {
                self.bad_in_a_row = 0;
                (self.each)(event);
            }
            Err(cause) => {
                (self.bad_lines, self.bad_in_a_row) = (self.bad_lines + 1, self.bad_in_a_row + 1);
                if self.bad_lines <= MAX_NAMED_LINES {
                    let cause: String = cause.chars().take(CAUSE_CHARS).collect();
                    self.warnings.push(format!("{}:{line}: skipped: {cause}", self.path.display()));
                }
            }
        }
        match self.bad_in_a_row < MAX_BAD_IN_A_ROW {
            true => Ok(()),
            false => {
                Err(give_up(line, format!("{} in a row", count(MAX_BAD_IN_A_ROW, "bad line"))))
            }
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
    message.rsplit_once(" at line ").map_or(&*message, |halves| halves.0).into()
}

/// As UTF-8, also if a byte order mark says that the file is UTF-16.
pub(super) fn open_text(file: &InputFile) -> io::Result<impl BufRead + use<>> {
    let text =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file.open()?);
    Ok(BufReader::with_capacity(128 << 10, text))
}

/// A small file, whole. It is null if the file is missing or is not JSON.
pub(super) fn read_json(path: &Path) -> Value {
    let Ok(text) = open_text(&InputFile::new(path, &Arc::default())) else { return Value::Null };
    serde_json::from_reader(text.take(MAX_SKIPPED_BYTES)).unwrap_or_default()
}
