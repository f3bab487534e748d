//! The marker file that `run` makes for its command.

use std::{
    env,
    fs::{self, File},
    io,
    os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown},
    path::{self, Path, PathBuf},
};

use crate::target::User;

/// Removed when dropped. A killed observer leaves it, so that the job's appends go on working.
pub(crate) struct OwnFile {
    path: PathBuf,
    pub(super) file: File,
}

impl OwnFile {
    /// Not in the output directory, which is often on a network file system.
    pub fn create(user: Option<&User>) -> io::Result<Self> {
        // Root's own temporary folder may be closed to the user.
        let folder = if user.is_some() { "/tmp".into() } else { env::temp_dir() };
        Self::create_in(&folder, user).map_err(|cause| {
            io::Error::other(format!("no file can be made in {}: {cause}", folder.display()))
        })
    }

    fn create_in(folder: &Path, user: Option<&User>) -> io::Result<Self> {
        let name = format!("stormlog-markers-{}", uuid::Uuid::new_v4().simple());
        let path = path::absolute(folder.join(name))?;
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        let own = Self { path, file };
        // Whatever the umask.
        own.file.set_permissions(fs::Permissions::from_mode(0o600))?;
        user.map_or(Ok(()), |it| fchown(&own.file, Some(it.uid), Some(it.gid)))?;
        // systemd clears old files out of /tmp unless they are locked.
        let _ = own.file.try_lock_shared();
        Ok(own)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
