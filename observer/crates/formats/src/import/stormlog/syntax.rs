//! Which reader a file of Stormlog's needs.

use std::path::Path;

use super::event::{EventOrigin, ImportedEvent};
use super::scanner::{RowScanner, open_text};
use super::{document, lines, table, timeline};
use crate::import::input_file::InputFile;

/// Those that keep the most of each event come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FileSyntax {
    Lines,
    Document,
    Table,
    /// The columns of a diagnose bundle.
    Timeline,
}

impl FileSyntax {
    pub fn of(path: &Path) -> Option<Self> {
        match path.extension()?.to_ascii_lowercase().to_str()? {
            "jsonl" | "ndjson" => Some(Self::Lines),
            "json" => Some(Self::Document),
            "csv" | "tsv" => Some(Self::Table),
            _ => None,
        }
    }

    /// Gives the file's events to `each`, and returns the warnings. `defaults` fills in what a row
    /// leaves out.
    pub fn read(
        self,
        file: &InputFile,
        defaults: Option<&EventOrigin>,
        each: &mut dyn FnMut(ImportedEvent),
    ) -> Vec<String> {
        let mut scanner = RowScanner::new(file.path, defaults, each);
        let result = open_text(file).and_then(|text| match self {
            Self::Lines => lines::read(text, &mut scanner),
            Self::Document => document::read(text, &mut scanner),
            Self::Table => table::read(text, &mut scanner),
            Self::Timeline => timeline::read(text, &mut scanner),
        });
        scanner.into_warnings(result.err().filter(|_| !file.is_cancelled()))
    }
}
