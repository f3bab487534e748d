//! Writes one file of a journal, which is one zstd frame.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::time::Instant;
use std::{io, mem};

use observer_journal::format::{CARRIED, SegmentHeader, checksum_line};
use observer_journal::layout::SegmentName;

use super::carried::CarriedRecords;
use crate::dir::WritableDir;
use crate::error::WriteError;

/// The fastest level, whose window and tables take about 1 MiB.
const ZSTD_LEVEL: i32 = 1;
/// An agent has many writers, so each gets a small window. That still holds the record of a second
/// before, which a new one mostly repeats.
const ARCHIVE_WINDOW_LOG: u32 = 17;
/// A table of 16 KiB, since a writer that wakes once a second finds none of it in the cache.
const ARCHIVE_HASH_LOG: u32 = 12;

pub(super) struct SegmentWriter {
    pub number: u32,
    pub file: File,
    /// Its buffer keeps what the disk has not taken, so a failed write can be tried again.
    encoder: zstd::Encoder<'static, Vec<u8>>,
    /// The checksum of the text since the last checksum.
    crc: flate2::Crc,
    pub opened: Instant,
    pub bytes: u64,
    /// What the header and the carried records take. They do not count towards its size limit.
    pub opening_bytes: u64,
    pub text: u64,
    pub records: u64,
    pub unflushed_text: u64,
    pub unflushed_records: u64,
}

impl SegmentWriter {
    pub fn create(
        dir: &WritableDir,
        number: u32,
        header: &SegmentHeader,
        archived: bool,
        carried: &mut CarriedRecords,
    ) -> Result<Self, WriteError> {
        let name = SegmentName { number, sealed: false }.file();
        Self::begin(dir.create(&name)?, number, header, archived, carried).map_err(|cause| {
            dir.remove(&name);
            dir.write_error(&name, cause)
        })
    }

    fn begin(
        file: File,
        number: u32,
        header: &SegmentHeader,
        archived: bool,
        carried: &mut CarriedRecords,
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
        // The header has its own checksum, so that listing a session need read no further.
        segment.write_checksum()?;
        for entry in carried.in_order() {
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

    pub fn add(&mut self, line: &[u8]) -> io::Result<()> {
        self.write(line)?;
        self.unflushed_text += line.len() as u64;
        self.unflushed_records += 1;
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.write_checksum()?;
        self.encoder.flush()?;
        self.write_buffer()
    }

    pub fn end(&mut self) -> io::Result<()> {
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

    pub fn error(&self, dir: &WritableDir, cause: io::Error) -> WriteError {
        dir.write_error(SegmentName { number: self.number, sealed: false }.file(), cause)
    }
}
