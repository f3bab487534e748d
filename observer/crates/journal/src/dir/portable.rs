//! On other platforms the directory is held by path, and each name is checked before it is opened.
//! Someone who changes the directory between the two steps can get past the check. That is
//! accepted, because sessions there are copies that their reader owns.

use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::time::UNIX_EPOCH;
use std::{fs, io};

use super::{DirOwner, FileInfo};

#[derive(Clone, Debug)]
pub struct Dir {
    path: Arc<Path>,
}

impl Dir {
    /// The path itself may go through any link.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::checked(path, &path.metadata()?)
    }

    fn checked(path: &Path, metadata: &Metadata) -> io::Result<Self> {
        if !metadata.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        Ok(Self { path: path.into() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn child(&self, name: impl AsRef<Path>) -> io::Result<Self> {
        let path = self.path.join(name);
        Self::checked(&path, &path.symlink_metadata()?)
    }

    pub fn read(&self, name: &str) -> io::Result<File> {
        let path = self.path.join(name);
        if !path.symlink_metadata()?.is_file() {
            return Err(io::Error::other("not a file"));
        }
        File::open(path)
    }

    /// The names among the first `max_entries` entries.
    pub fn names(
        &self,
        max_entries: usize,
    ) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
        let entries = fs::read_dir(&self.path)?.take(max_entries);
        Ok(entries.filter_map(|entry| {
            entry.map(|entry| entry.file_name().into_string().ok()).transpose()
        }))
    }

    /// `None` for anything but a regular file.
    pub(crate) fn file_info(&self, name: &str) -> Option<FileInfo> {
        let metadata = self.path.join(name).symlink_metadata().ok().filter(Metadata::is_file)?;
        let modified = metadata.modified().ok().and_then(|at| at.duration_since(UNIX_EPOCH).ok());
        Some(FileInfo { bytes: metadata.len(), modified: modified.unwrap_or_default() })
    }

    /// A copy does not keep the users of the host that it came from.
    pub(crate) fn owner(&self) -> Option<DirOwner> {
        None
    }
}
