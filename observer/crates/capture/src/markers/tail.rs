//! Reading what is appended to a file.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{FallocateFlags, fallocate};

use super::command_file;
use super::lines::LineSplitter;

/// How much is read at a time. The session cannot take records while a piece is being applied.
const PIECE_BYTES: u64 = 16 << 10;
/// This many old bytes are read again with each piece. If they have changed, the file was written
/// anew, as by `>`.
const OVERLAP_BYTES: u64 = 256;
/// Blocks are freed this many at a time, and as many are left for another observer of the job.
const FREED_BYTES: u64 = 1 << 20;

pub(super) struct FileTail {
    pub file: File,
    pub lines: LineSplitter,
    offset: u64,
    /// The bytes before `offset`.
    overlap: Vec<u8>,
    /// How much has been freed, if the file is ours to change.
    freed: Option<u64>,
    /// The offset at which room was last reserved.
    reserved_at: u64,
    size_limit: u64,
}

impl FileTail {
    pub fn new(file: File, is_ours: bool) -> Self {
        let (lines, offset, overlap, reserved_at) = Default::default();
        let size_limit = command_file::size_limit();
        Self { file, lines, offset, overlap, freed: is_ours.then_some(0), reserved_at, size_limit }
    }

    /// The same for every name of one file.
    pub fn identity(&self) -> Option<(u64, u64)> {
        self.file.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()))
    }

    /// Passes over all but the last `kept` bytes of what is unread. Gives how many it passed over,
    /// and the size to read up to.
    pub fn skip(&mut self, kept: u64) -> io::Result<(u64, u64)> {
        let size = self.file.metadata()?.len();
        if size < self.offset || self.read_overlap()? != self.overlap {
            (self.offset, self.overlap, self.lines) = Default::default();
            self.freed = self.freed.and(Some(0));
        }
        let skipped = (size - self.offset).saturating_sub(kept);
        if skipped > 0 {
            self.offset += skipped;
            self.overlap = self.read_overlap()?;
            self.lines = LineSplitter::after(self.overlap.last());
        }
        Ok((skipped, size))
    }

    /// Returns nothing once `size` is reached.
    pub fn next_piece(&mut self, size: u64) -> io::Result<Vec<u8>> {
        let piece = self.read(self.offset, size.saturating_sub(self.offset).min(PIECE_BYTES))?;
        self.offset += piece.len() as u64;
        self.overlap
            .extend_from_slice(&piece[piece.len().saturating_sub(OVERLAP_BYTES as usize)..]);
        self.overlap.drain(..self.overlap.len().saturating_sub(OVERLAP_BYTES as usize));
        Ok(piece)
    }

    /// Gives back the blocks of what has been read, and keeps some ready for what is to come.
    pub fn free(&mut self) {
        if self.freed.is_none() {
            return;
        }
        // Truncating can lose a line that is appended just then. We do it only near `ulimit -f`,
        // where the job would otherwise die of SIGXFSZ.
        let is_all_read =
            || self.file.metadata().is_ok_and(|metadata| metadata.len() == self.offset);
        if self.offset > self.size_limit / 4 && is_all_read() && self.file.set_len(0).is_ok() {
            (self.offset, self.overlap, self.freed) = (0, Vec::new(), Some(0));
        }
        let behind = (self.offset / FREED_BYTES).saturating_sub(1) * FREED_BYTES;
        if let Some(freed) = self.freed.as_mut().filter(|freed| **freed < behind) {
            // Where the file system has no holes, the file just grows.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, flags, *freed, behind - *freed);
            *freed = behind;
        }
        if self.offset.abs_diff(self.reserved_at) >= PIECE_BYTES {
            self.reserved_at = self.offset;
            // On a full disk, the job has what is left of the last reserve.
            let _ = command_file::reserve(&self.file, self.offset);
        }
    }

    fn read_overlap(&self) -> io::Result<Vec<u8>> {
        let length = self.offset.min(OVERLAP_BYTES);
        self.read(self.offset - length, length)
    }

    fn read(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        if length > 0 {
            let read = self.file.read_at(&mut bytes, offset)?;
            bytes.truncate(read);
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn lines(tail: &mut FileTail, kept: u64) -> Vec<String> {
        let (mut found, (_, size)) = (Vec::new(), tail.skip(kept).unwrap());
        while let Some(piece) =
            Some(tail.next_piece(size).unwrap()).filter(|piece| !piece.is_empty())
        {
            tail.lines.feed(&piece, |line| found.push(String::from_utf8_lossy(line).into_owned()));
        }
        found
    }

    #[test]
    fn a_file_that_is_written_anew_is_read_from_its_start() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut tail = FileTail::new(file.reopen().unwrap(), false);
        for name in ["load", "eval", "a longer name", "end"] {
            fs::write(&file, format!("{name}\n")).unwrap();
            assert_eq!(lines(&mut tail, u64::MAX), [name]);
            assert!(lines(&mut tail, u64::MAX).is_empty());
        }
    }

    #[test]
    fn a_backlog_loses_its_oldest_lines_and_leaves_no_half_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "first\nsecond\nthird\n").unwrap();
        let with = |kept| lines(&mut FileTail::new(file.reopen().unwrap(), false), kept);
        assert_eq!([with(0), with(6), with(9)], [vec![], vec!["third"], vec!["third"]]);
    }
}
