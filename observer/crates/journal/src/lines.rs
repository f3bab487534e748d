//! The lines of one journal segment, each passed on only after its checksum has been verified.

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use crate::decoder::BlockDecoder;
use crate::dir::Dir;
use crate::folder::is_live;
use crate::format::{
    CARRIED, CHECKSUM, FORMAT, MAX_RECORD_BYTES, MAX_SEGMENT_TEXT_BYTES, SegmentHeader,
    checksum_line,
};
use crate::layout::SegmentName;
use crate::progress::ReadProgress;

const MAX_LINE_BYTES: usize = CARRIED.len() + MAX_RECORD_BYTES + 1;
/// Twice the most that a writer puts between two checksums, which is the carried records.
const MAX_UNCHECKED_BYTES: usize = 8 << 20;
const FOLLOW_PAUSE: Duration = Duration::from_millis(200);

pub(crate) enum SegmentLine<'a> {
    /// A line, and its number.
    Whole(u64, &'a [u8]),
    /// Stands for the lines before a checksum that does not match.
    Damaged,
}

pub(crate) struct SegmentLines {
    text: Box<dyn BufRead>,
    /// Where to read the segment again, for as long as checksums are checked.
    checked: Option<(Dir, SegmentName)>,
    has_checksums: bool,
    /// Lines that have been read, of which the first `given` bytes have been passed on.
    held: Vec<u8>,
    given: usize,
    /// Of the last line that was passed on.
    number: u64,
    bytes_left: u64,
}

impl SegmentLines {
    pub fn open(
        folder: &Dir,
        segment: SegmentName,
        progress: &Arc<ReadProgress>,
    ) -> io::Result<(SegmentHeader, Self)> {
        let open = (progress.follows && !segment.sealed).then(|| (folder.clone(), segment.file()));
        let file = GrowingSegment {
            file: open_segment(folder, segment)?,
            open,
            progress: progress.clone(),
        };
        let text = BlockDecoder::new(progress.counting(file), segment.sealed)?;
        let mut lines = Self::of(Box::new(BufReader::with_capacity(64 << 10, text)));
        if !lines.read_line()? {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let header = serde_json::from_slice::<SegmentHeader>(&lines.held).ok();
        let header = header.filter(|header| header.format == FORMAT);
        let header = header.ok_or_else(|| io::Error::other("not a journal segment"))?;
        lines.has_checksums = header.checksums;
        lines.checked = header.checksums.then(|| (folder.clone(), segment));
        if header.checksums && !lines.read_to_checksum()? {
            return Err(io::Error::other("its header is damaged"));
        }
        lines.next()?;
        Ok((header, lines))
    }

    fn of(text: Box<dyn BufRead>) -> Self {
        let (checked, has_checksums, held, given, number) = Default::default();
        let bytes_left = MAX_SEGMENT_TEXT_BYTES;
        Self { text, checked, has_checksums, held, given, number, bytes_left }
    }

    pub fn next(&mut self) -> io::Result<Option<SegmentLine<'_>>> {
        loop {
            if self.given == self.held.len() {
                self.held.clear();
                self.given = 0;
                if !self.read_line()? {
                    return Ok(None);
                }
                if self.checked.is_some() && !self.read_to_checksum()? {
                    self.number += self.held.iter().filter(|&&byte| byte == b'\n').count() as u64;
                    self.held.clear();
                    return Ok(Some(SegmentLine::Damaged));
                }
            }
            let start = self.given;
            self.given += (&self.held[start..]).skip_until(b'\n')?;
            self.number += 1;
            if !(self.has_checksums && self.held[start..].starts_with(CHECKSUM)) {
                return Ok(Some(SegmentLine::Whole(self.number, &self.held[start..self.given])));
            }
        }
    }

    /// Reads on from the one line in `held` to the next checksum, and tells whether the lines can
    /// be trusted.
    fn read_to_checksum(&mut self) -> io::Result<bool> {
        let mut last = 0;
        while !self.held[last..].starts_with(CHECKSUM) {
            last = self.held.len();
            let has_more = last <= MAX_UNCHECKED_BYTES && self.read_line()?;
            if !has_more && self.was_edited() {
                return Ok(true);
            } else if !has_more {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        let mut crc = flate2::Crc::new();
        crc.update(&self.held[..last]);
        Ok(self.held[last..] == *checksum_line(&crc).as_bytes() || self.was_edited())
    }

    /// Whether someone has changed the segment and compressed it again, so that its checksums no
    /// longer apply. zstd finds no fault in such a segment, as it would in a damaged one.
    fn was_edited(&mut self) -> bool {
        let Some((folder, segment)) =
            self.checked.as_mut().filter(|folder_and_segment| folder_and_segment.1.sealed)
        else {
            return false;
        };
        let is_whole = open_segment(folder, *segment).and_then(|file| {
            let mut text = BlockDecoder::new(file, true)?.take(MAX_SEGMENT_TEXT_BYTES);
            io::copy(&mut text, &mut io::sink())
        });
        // The segment is not read through a second time.
        segment.sealed = false;
        self.checked.take_if(|_| is_whole.is_ok()).is_some()
    }

    /// Adds a line to `held`. Returns false at the end of the segment.
    fn read_line(&mut self) -> io::Result<bool> {
        let mut text = self.text.by_ref().take(MAX_LINE_BYTES as u64);
        let length = text.read_until(b'\n', &mut self.held)?;
        self.bytes_left = self.bytes_left.checked_sub(length as u64).ok_or_else(|| {
            io::Error::other(format!("expands past {} GiB", MAX_SEGMENT_TEXT_BYTES >> 30))
        })?;
        match self.held.last() {
            _ if length == 0 => Ok(false),
            Some(b'\n') => Ok(true),
            _ if length < MAX_LINE_BYTES => Err(ErrorKind::UnexpectedEof.into()),
            _ => Err(io::Error::other(format!(
                "a line after line {} is longer than {} MiB",
                self.number,
                MAX_RECORD_BYTES >> 20
            ))),
        }
    }
}

/// A running session may have sealed the segment since it was listed.
fn open_segment(folder: &Dir, segment: SegmentName) -> io::Result<File> {
    let sealed = SegmentName { sealed: true, ..segment };
    folder.read(&segment.file()).or_else(|_| folder.read(&sealed.file()))
}

/// A segment's file. When a reader follows the session, a read at its end waits for the writer.
struct GrowingSegment {
    file: File,
    /// Its folder and name, until it has been seen to be finished.
    open: Option<(Dir, String)>,
    progress: Arc<ReadProgress>,
}

impl Read for GrowingSegment {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.file.read(into)?;
            if length > 0 || self.open.is_none() || self.progress.is_cancelled() {
                return Ok(length);
            }
            // Once the writer is done, one more read gets the last bytes.
            let is_done = |(folder, name): &mut (Dir, String)| {
                folder.file_info(name).is_none() || !is_live(folder)
            };
            if self.open.take_if(is_done).is_none() {
                std::thread::sleep(FOLLOW_PAUSE);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decompression_stops_at_its_limit() {
        let endless = SegmentLines::of(Box::new(BufReader::new(io::repeat(b'\n'))));
        let mut lines = SegmentLines { bytes_left: 1, ..endless };
        assert!(lines.next().is_ok());
        assert!(lines.next().is_err_and(|error| error.to_string().contains("expands past")));
    }
}
