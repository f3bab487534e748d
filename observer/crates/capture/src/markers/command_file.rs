//! The marker file that `run` makes for its command.
//!
//! Anyone who knows its name may append to it, so that a job that changes its user still can. The
//! name is a secret: its folder cannot be listed, and only the job's environment has it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, fchown};
use std::path::{self, Path, PathBuf};
use std::{env, io};

use observer_host::target::User;
use rustix::fs::{AtFlags, FallocateFlags, Mode, OFlags, fallocate, openat, unlinkat};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// Any user can reach these. `TMPDIR` is often private, and the first to be filled by the job.
const FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// Kept allocated past the file's end, so that appends go on working when the disk fills.
const RESERVE_BYTES: u64 = 512 << 10;
/// Under a lower `ulimit -f`, a burst of markers could bring the job a fatal SIGXFSZ.
const MIN_SIZE_LIMIT: u64 = 1 << 20;

/// Removed when dropped, with its folder.
pub struct CommandMarkerFile {
    path: PathBuf,
    folder: File,
    pub(super) file: File,
    is_left: bool,
}

impl CommandMarkerFile {
    /// The file is not in the output directory, which is often on a network file system.
    pub fn create(user: Option<&User>) -> io::Result<Self> {
        if size_limit() < MIN_SIZE_LIMIT {
            return Err(io::Error::other("`ulimit -f` allows less than 1 MiB"));
        }
        let others = FOLDERS[1..].iter().map(PathBuf::from).chain([env::temp_dir()]);
        Self::create_in(FOLDERS[0].as_ref(), user).or_else(|cause| {
            others.filter_map(|folder| Self::create_in(&folder, user).ok()).next().ok_or_else(
                || io::Error::other(format!("no file can be made in {}: {cause}", FOLDERS[0])),
            )
        })
    }

    fn create_in(parent: &Path, user: Option<&User>) -> io::Result<Self> {
        let random = || uuid::Uuid::new_v4().simple().to_string();
        let folder = path::absolute(parent.join(format!("stormlog-markers-{}", &random()[..12])))?;
        DirBuilder::new().mode(0o700).create(&folder)?;
        let own = Self::at(&folder.join(random()), OFlags::CREATE | OFlags::EXCL)
            .inspect_err(|_| _ = fs::remove_dir(&folder))?;
        reserve(&own.file, 0)?;
        for (file, mode) in [(&own.file, 0o622), (&own.folder, 0o711)] {
            file.set_permissions(Permissions::from_mode(mode))?;
            user.map_or(Ok(()), |user| fchown(file, Some(user.uid), Some(user.gid)))?;
        }
        Ok(own)
    }

    /// The companion's handle on the file that the observer made.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::at(path, OFlags::empty())
    }

    fn at(path: &Path, flags: OFlags) -> io::Result<Self> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::NotFound)?;
        let safe = OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = File::from(rustix::fs::open(parent, safe | OFlags::DIRECTORY, Mode::empty())?);
        let file = openat(&folder, name, flags | safe | OFlags::RDWR, Mode::RUSR | Mode::WUSR)?;
        // systemd clears old files out of /tmp unless their folder is locked.
        let _ = folder.try_lock_shared();
        Ok(Self { path: path.into(), folder, file: file.into(), is_left: false })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Throws away what the job has written.
    pub fn empty(&self) {
        if self.file.metadata().is_ok_and(|metadata| metadata.len() > 0) {
            let _ = self.file.set_len(0).and_then(|()| reserve(&self.file, 0));
        }
    }

    /// Keeps the file when this is dropped, for the companion to remove.
    pub fn leave(&mut self) {
        self.is_left = true;
    }
}

impl Drop for CommandMarkerFile {
    fn drop(&mut self) {
        if let (false, Some(folder), Some(name)) =
            (self.is_left, self.path.parent(), self.path.file_name())
        {
            let _ = unlinkat(&self.folder, name, AtFlags::empty());
            let _ = fs::remove_dir(folder);
        }
    }
}

/// Keeps room for what is appended after `size`. It fails only for lack of room.
pub(super) fn reserve(file: &File, size: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::KEEP_SIZE, size, RESERVE_BYTES) {
        Err(cause @ (Errno::NOSPC | Errno::DQUOT)) => Err(cause.into()),
        _ => Ok(()),
    }
}

/// The size that `ulimit -f` lets the job's files reach.
pub(super) fn size_limit() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}
