//! Opening the marker file that a process names, with no more right to it than the process has.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use observer_host::target::{Credentials, Invocation, ProcView};
use observer_model::Pid;

use super::VARIABLE;

pub(super) struct NamedFile {
    pub pid: Pid,
    /// The path as the process sees it.
    pub path: PathBuf,
    /// The device and inode of its root.
    root: (u64, u64),
    user: Credentials,
}

impl NamedFile {
    /// `None` if it names no file, or has gone.
    pub fn of(pid: Pid) -> Option<Self> {
        let view = ProcView::live(pid)?;
        let user = Credentials::of(view)?;
        let invocation = Invocation::of(view);
        let name = invocation.variable(VARIABLE).filter(|name| !name.is_empty())?;
        let root = fs::metadata(view.path("root")).ok()?;
        let root = (root.dev(), root.ino());
        Some(Self { pid, path: invocation.directory.join(name), root, user })
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        (&self.path, self.root, &self.user) == (&other.path, other.root, &other.user)
    }

    /// A path to the file's folder. Symbolic links can lead it outside the process's root, so it
    /// may be watched but never opened.
    pub fn folder(&self) -> Option<PathBuf> {
        Some(
            ProcView::live(self.pid)?
                .path("root")
                .join(self.path.parent()?.strip_prefix("/").ok()?),
        )
    }

    pub fn open(&self) -> io::Result<File> {
        let view = ProcView::live(self.pid).ok_or(io::ErrorKind::NotFound)?;
        self.user.lend(|| view.open_file(&self.path))?
    }
}
