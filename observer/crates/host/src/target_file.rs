//! An open file of an observed process, which may be on a file system that hangs.

use std::fs::File;
use std::io;
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{AtFlags, StatxFlags, makedev, statx};
use rustix::io::{ReadWriteFlags, preadv2};

use crate::timeout::{BlockingResource, drop_with_timeout, with_timeout};

/// Tells one file from another, and from itself after it was rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileVersion {
    pub device: u64,
    pub inode: u64,
    bytes: u64,
    modified: (i64, u32),
}

/// An open file of a target's. No use of it hangs, and neither does closing it.
pub struct TargetFile {
    /// `None` only while it is dropped.
    file: Option<Arc<File>>,
    opened: FileVersion,
}

impl TargetFile {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { opened: version_of(&file)?, file: Some(Arc::new(file)) })
    }

    fn file(&self) -> io::Result<&Arc<File>> {
        self.file.as_ref().ok_or(io::ErrorKind::NotFound.into())
    }

    fn resource(&self) -> BlockingResource {
        BlockingResource::FileSystem(self.opened.device)
    }

    /// As it was when it was opened.
    pub fn version(&self) -> FileVersion {
        self.opened
    }

    /// False once the file was overwritten in place.
    pub fn is_current(&self) -> bool {
        self.file().and_then(|file| version_of(file)).is_ok_and(|now| now == self.opened)
    }

    /// Up to `length` bytes.
    pub fn read_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (self.file()?, vec![0; length]);
        let cached =
            preadv2(file, &mut [IoSliceMut::new(&mut bytes)], offset, ReadWriteFlags::NOWAIT);
        // The largest offset means "the current one" to this call.
        if cached == Ok(length) && offset != u64::MAX {
            return Ok(bytes);
        }
        let file = file.clone();
        with_timeout(self.resource(), move || {
            let read = file.read_at(&mut bytes, offset)?;
            bytes.truncate(read);
            Ok(bytes)
        })
    }

    /// Names this very file, whatever its namespace and whether or not it was replaced.
    pub fn proc_path(&self) -> PathBuf {
        descriptor_path(self.file().map_or(-1, |file| file.as_raw_fd()))
    }

    /// Fails if using [`Self::proc_path`] would hang.
    pub fn check_responds(&self) -> io::Result<()> {
        let file = self.file()?.clone();
        with_timeout(self.resource(), move || file.metadata().map(drop))
    }
}

impl Drop for TargetFile {
    fn drop(&mut self) {
        // Closing a file waits for its server.
        if let Some(file) = self.file.take() {
            drop_with_timeout(self.resource(), file);
        }
    }
}

/// The path that names the very file behind one of our descriptors.
pub(crate) fn descriptor_path(descriptor: RawFd) -> PathBuf {
    format!("/proc/self/fd/{descriptor}").into()
}

/// Uses what this machine has cached, and does not ask a file server.
fn version_of(file: &File) -> io::Result<FileVersion> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(file, "", flags, StatxFlags::INO | StatxFlags::SIZE | StatxFlags::MTIME)?;
    Ok(FileVersion {
        device: makedev(status.stx_dev_major, status.stx_dev_minor),
        inode: status.stx_ino,
        bytes: status.stx_size,
        modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
    })
}
