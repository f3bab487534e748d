//! What an export format provides.

use std::io;
use std::io::Write;

use observer_analysis::Summary;
use observer_analysis::timeline::{Chart, Panel};

pub struct ExportFormat {
    /// The value of `--format`.
    pub name: &'static str,
    /// Its line in `--help`.
    pub about: &'static str,
    /// Checks that the session suits the format. No file is touched before this has succeeded.
    pub prepare: for<'a> fn(ExportInput<'a>) -> Result<ExportOutput<'a>, ExportError>,
}

#[derive(Clone, Copy)]
pub struct ExportInput<'a> {
    pub summary: &'a Summary,
    /// It holds only the times, ranks and panels that the user asked for.
    pub chart: &'a Chart,
    /// The panels that the user named, if any.
    pub panels: &'a [Panel],
    pub width: FigureWidth,
}

/// A figure's width, in columns of a paper.
#[derive(Clone, Copy, Debug)]
pub enum FigureWidth {
    Single,
    Double,
}

/// Writes a file's contents as a stream.
type WriteContents<'a> = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + 'a>;

pub enum ExportOutput<'a> {
    /// One file, at `--out`.
    File(WriteContents<'a>),
    /// The extension and the contents of each of a figure's files.
    Figure(Vec<(&'static str, Vec<u8>)>),
}

impl<'a> ExportOutput<'a> {
    pub(super) fn file(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + 'a) -> Self {
        Self::File(Box::new(write))
    }
}

#[derive(Debug)]
pub enum ExportError {
    /// The session has nothing that the format could hold. The text tells the user why.
    NoData(String),
    Io(io::Error),
}
