//! The lines of one journal segment, each given only once its checksum has been seen to hold.

use std::fs::File;
use std::io::{
    BufRead, BufReader, ErrorKind, Read, {self},
};
use std::sync::Arc;
use std::time::Duration;

use zstd::stream::raw::{DParameter, Decoder, Operation};

use super::Progress;
use super::dir::Dir;
use super::format::{
    CARRIED, CHECKSUM, FORMAT, Header, MAX_RECORD_BYTES, MAX_SEGMENT_TEXT_BYTES, SegmentName,
    checksum_line,
};
use super::sessions::is_live;

/// 8 MiB, which admits a segment that was compressed again at any ordinary level.
const MAX_WINDOW_LOG: u32 = 23;
const MAX_LINE_BYTES: usize = CARRIED.len() + MAX_RECORD_BYTES + 1;
/// Twice the most that a writer puts between two checksums, which is the carried records.
const MAX_UNCHECKED_BYTES: usize = 8 << 20;
/// What zstd asks for next when a block has ended.
const BLOCK_HEADER_BYTES: usize = 3;
const FOLLOW_PAUSE: Duration = Duration::from_millis(200);

pub(super) enum Line<'a> {
    /// With its number.
    Whole(u64, &'a [u8]),
    /// In place of the lines before a checksum that does not hold.
    Damaged,
}

pub(super) struct Lines {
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

impl Lines {
    pub fn open(
        folder: &Dir,
        segment: SegmentName,
        progress: &Arc<Progress>,
    ) -> io::Result<(Header, Self)> {
        let open = (progress.follows && !segment.sealed).then(|| (folder.clone(), segment.file()));
        let file = Growing { file: read(folder, segment)?, open, progress: progress.clone() };
        let text = Decompressed::new(progress.counting(file), segment.sealed)?;
        let mut lines = Self::of(Box::new(BufReader::with_capacity(64 << 10, text)));
        if !lines.read_line()? {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let header = serde_json::from_slice::<Header>(&lines.held).ok();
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

    pub fn next(&mut self) -> io::Result<Option<Line<'_>>> {
        loop {
            if self.given == self.held.len() {
                self.held.clear();
                self.given = 0;
                if !self.read_line()? {
                    return Ok(None);
                }
                if self.checked.is_some() && !self.read_to_checksum()? {
                    self.number += self.held.iter().filter(|&&it| it == b'\n').count() as u64;
                    self.held.clear();
                    return Ok(Some(Line::Damaged));
                }
            }
            let start = self.given;
            self.given += (&self.held[start..]).skip_until(b'\n')?;
            self.number += 1;
            if !(self.has_checksums && self.held[start..].starts_with(CHECKSUM)) {
                return Ok(Some(Line::Whole(self.number, &self.held[start..self.given])));
            }
        }
    }

    /// Reads on from the one line that is held, and tells whether the lines can be trusted.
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

    /// A segment that zstd finds whole has not been damaged, but changed and compressed again. Its
    /// checksums then no longer apply.
    fn was_edited(&mut self) -> bool {
        let Some((folder, segment)) = self.checked.as_mut().filter(|it| it.1.sealed) else {
            return false;
        };
        let is_whole = read(folder, *segment).and_then(|file| {
            let mut text = Decompressed::new(file, true)?.take(MAX_SEGMENT_TEXT_BYTES);
            io::copy(&mut text, &mut io::sink())
        });
        // One look is enough.
        segment.sealed = false;
        self.checked.take_if(|_| is_whole.is_ok()).is_some()
    }

    /// Adds a line to those that are held. False at the end.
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

/// A live session may have sealed it since it was listed.
fn read(folder: &Dir, segment: SegmentName) -> io::Result<File> {
    let sealed = SegmentName { sealed: true, ..segment };
    folder.read(&segment.file()).or_else(|_| folder.read(&sealed.file()))
}

/// Decompresses one block at a time, so that an error in one does not cost those before it, and
/// so that a segment that is open can be told from one that is cut short.
struct Decompressed<R> {
    file: BufReader<R>,
    decoder: Decoder<'static>,
    /// By the decoder: the rest of the block, and the next one's header. 0 after a frame.
    wanted_bytes: usize,
    is_sealed: bool,
}

impl<R: Read> Decompressed<R> {
    fn new(file: R, is_sealed: bool) -> io::Result<Self> {
        let mut decoder = Decoder::new()?;
        decoder.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG))?;
        let file = BufReader::with_capacity(128 << 10, file);
        Ok(Self { file, decoder, wanted_bytes: 1, is_sealed })
    }
}

impl<R: Read> Read for Decompressed<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        // The decoder may have text left, which must not wait for the file.
        let mut length = 0;
        loop {
            let step = self.decoder.run_on_buffers(&self.file.buffer()[..length], into)?;
            self.file.consume(step.bytes_read);
            if step.bytes_read + step.bytes_written > 0 {
                self.wanted_bytes = step.remaining;
            }
            if step.bytes_written > 0 {
                return Ok(step.bytes_written);
            }
            let of_block = self.wanted_bytes.saturating_sub(BLOCK_HEADER_BYTES);
            let most = if of_block > 0 { of_block } else { self.wanted_bytes.max(1) };
            length = self.file.fill_buf()?.len().min(most);
            match self.wanted_bytes {
                _ if length > 0 => {}
                0 => return Ok(0),
                BLOCK_HEADER_BYTES if !self.is_sealed => return Ok(0),
                _ => return Err(ErrorKind::UnexpectedEof.into()),
            }
        }
    }
}

/// A segment that does not end while its writer may add to it.
struct Growing {
    file: File,
    /// Its folder and name, until it has been seen to be finished.
    open: Option<(Dir, String)>,
    progress: Arc<Progress>,
}

impl Read for Growing {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let length = self.file.read(into)?;
            if length > 0 || self.open.is_none() || self.progress.is_cancelled() {
                return Ok(length);
            }
            // After that, one more read gets its last bytes.
            if self
                .open
                .take_if(|(folder, name)| folder.stat(name).is_none() || !is_live(folder))
                .is_none()
            {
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
        let endless = Lines::of(Box::new(BufReader::new(io::repeat(b'\n'))));
        let mut lines = Lines { bytes_left: 1, ..endless };
        assert!(lines.next().is_ok());
        assert!(lines.next().is_err_and(|it| it.to_string().contains("expands past")));
    }
}
