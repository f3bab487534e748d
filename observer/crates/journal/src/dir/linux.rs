//! On Linux the directory is held by descriptor, and the kernel refuses a link in the call that
//! opens the file. So the owner cannot swap a file between a check and its use.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, Stat, StatxFlags};

use super::{DirOwner, FileInfo};

/// Gives a handle on a directory, and needs no right to read it.
const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

#[derive(Clone, Debug)]
pub struct Dir {
    fd: Arc<OwnedFd>,
    path: Arc<Path>,
}

impl Dir {
    /// The path itself may go through any link.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self::from_fd(fs::open(path, DIRECTORY, Mode::empty())?, path))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn child(&self, name: impl AsRef<Path>) -> io::Result<Self> {
        let fd = fs::openat(self, name.as_ref(), DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?;
        Ok(Self::from_fd(fd, &self.path.join(name)))
    }

    pub fn read(&self, name: &str) -> io::Result<File> {
        self.open_regular(name, OFlags::RDONLY)
    }

    /// The names among the first `max_entries` entries.
    pub fn names(
        &self,
        max_entries: usize,
    ) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
        let fd = fs::openat(self, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(fs::Dir::new(fd)?.take(max_entries).filter_map(|entry| match entry {
            Ok(entry) => {
                let name = entry.file_name().to_str().ok()?;
                (name != "." && name != "..").then(|| Ok(name.into()))
            }
            Err(cause) => Some(Err(cause.into())),
        }))
    }

    /// `None` for anything but a regular file.
    pub(crate) fn file_info(&self, name: &str) -> Option<FileInfo> {
        let stat = self.stat(name)?;
        let modified = Duration::from_secs(stat.st_mtime as u64);
        Some(FileInfo { bytes: stat.st_size as u64, modified })
    }

    pub(crate) fn owner(&self) -> Option<DirOwner> {
        let (uid, us) = (fs::fstat(self).ok()?.st_uid, rustix::process::geteuid());
        let may_list = us.is_root() || us.as_raw() == uid;
        Some(DirOwner { uid, may_list, created_s: self.created_s() })
    }

    fn created_s(&self) -> Option<u64> {
        let stat = fs::statx(self, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok()?;
        let is_known = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
        u64::try_from(stat.stx_btime.tv_sec).ok().filter(|&seconds| is_known && seconds > 0)
    }
}

/// What the writer builds on. Other platforms have no writer, and so none of these.
impl Dir {
    /// `path` is only for messages.
    pub fn from_fd(fd: OwnedFd, path: &Path) -> Self {
        Self { fd: fd.into(), path: path.into() }
    }

    pub fn open_regular(&self, name: &str, access: OFlags) -> io::Result<File> {
        // Without NONBLOCK, opening a FIFO would wait for ever.
        let flags = access | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(fs::openat(self, name, flags, Mode::empty())?);
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a file")) }
    }

    /// `None` for anything but a regular file.
    pub fn stat(&self, name: &str) -> Option<Stat> {
        let stat = fs::statat(self, name, AtFlags::SYMLINK_NOFOLLOW).ok()?;
        FileType::from_raw_mode(stat.st_mode).is_file().then_some(stat)
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
