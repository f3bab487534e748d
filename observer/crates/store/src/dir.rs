//! A directory to write in, held by descriptor.
//!
//! Nothing inside it is reached through a link, and a file is only ever written through the
//! descriptor that created it. So whoever else can write to the directory cannot steer root's writes
//! out of it. Reading is left to the journal's [`Dir`].

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use observer_journal::Dir;
use rustix::fs;
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, RenameFlags, Stat};
use rustix::io::Errno;

use crate::error::WriteError;

/// The kernel's own limit on links in one path.
const MAX_LINKS: u32 = 40;
/// How many names are tried for a new directory.
const MAX_NAMES: usize = 100;
const FILE_MODE: Mode = Mode::RUSR.union(Mode::WUSR);
const PUBLIC_MODE: Mode = Mode::from_raw_mode(0o755);
/// Gives a handle on whatever has the name, a link included, and needs no right to read it.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// The user who is given the files, when that is not the user who writes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileOwner {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct WritableDir {
    /// Clones share it, so that all follow when the directory has to be made again.
    dir: Arc<Mutex<Dir>>,
    path: PathBuf,
    owner: Option<FileOwner>,
    /// Whether anyone may list the directories that `make_child` makes.
    public: bool,
}

impl WritableDir {
    /// The directory as it is now, for reading.
    pub fn readable(&self) -> Dir {
        self.dir.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Another directory, with the same owner for what is made in it.
    fn with_dir(&self, dir: Dir) -> Self {
        Self { path: dir.path().into(), dir: Arc::new(dir.into()), ..*self }
    }

    pub fn is_deleted(&self) -> bool {
        !self.own_stat().is_ok_and(|stat| stat.st_nlink > 0)
    }

    /// Makes this and its clones stand for another directory.
    pub fn redirect(&self, to: &Self) {
        let dir = to.readable();
        *self.dir.lock().unwrap_or_else(PoisonError::into_inner) = dir;
    }

    /// Makes the directory at its path, as [`Self::make`] did.
    pub fn make_again(&self) -> Result<Self, WriteError> {
        Self::make(&self.path, self.owner)
    }

    /// Makes the directory and its parents as needed.
    pub fn make(path: &Path, owner: Option<FileOwner>) -> Result<Self, WriteError> {
        Self::make_as(path, owner, false)
    }

    /// The same, and anyone may list what it makes, whatever the umask.
    pub fn make_public(path: &Path) -> Result<Self, WriteError> {
        Self::make_as(path, None, true)
    }

    fn make_as(path: &Path, owner: Option<FileOwner>, public: bool) -> Result<Self, WriteError> {
        let failed = |cause: Errno| WriteError::Write { path: path.into(), cause: cause.into() };
        let fd = fs::openat(CWD, if path.has_root() { "/" } else { "." }, HANDLE, Mode::empty());
        let dir = Dir::from_fd(fd.map_err(failed)?, Path::new(""));
        let start = Self { dir: Arc::new(dir.into()), path: PathBuf::new(), owner, public };
        Ok(Self { path: path.into(), ..start.walk(path, true, &mut 0)? })
    }

    fn walk(mut self, path: &Path, make: bool, links: &mut u32) -> Result<Self, WriteError> {
        for name in path {
            let failed = |cause: Errno| self.write_error(name, cause);
            let fd = match fs::openat(self.readable(), name, HANDLE, Mode::empty()) {
                Err(Errno::NOENT) if make => {
                    self = self.make_child(name)?;
                    continue;
                }
                other => other.map_err(failed)?,
            };
            let stat = fs::fstat(&fd).map_err(failed)?;
            self = match FileType::from_raw_mode(stat.st_mode) {
                FileType::Directory => self.with_dir(Dir::from_fd(fd, &self.path.join(name))),
                FileType::Symlink => self.follow(name, &fd, stat.st_uid, links)?,
                _ => return Err(failed(Errno::NOTDIR)),
            };
        }
        Ok(self)
    }

    /// Root follows its own links, and the owner's where they lead to a directory of the owner's.
    fn follow(
        &self,
        name: &OsStr,
        link: &OwnedFd,
        uid: u32,
        links: &mut u32,
    ) -> Result<Self, WriteError> {
        let failed = |cause: Errno| self.write_error(name, cause);
        let foreign = || WriteError::ForeignLink { path: self.path.join(name), uid };
        let trusted = uid == 0 || !rustix::process::geteuid().is_root();
        if !trusted && self.owner.is_none_or(|owner| owner.uid != uid) {
            return Err(foreign());
        }
        *links += 1;
        if *links > MAX_LINKS {
            return Err(failed(Errno::LOOP));
        }
        let text = fs::readlinkat(link, "", Vec::new()).map_err(failed)?;
        let target =
            self.clone().walk(Path::new(OsStr::from_bytes(text.as_bytes())), false, links)?;
        if !trusted && fs::fstat(target.readable()).map_err(failed)?.st_uid != uid {
            return Err(foreign());
        }
        Ok(target)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write_error(&self, name: impl AsRef<Path>, cause: impl Into<io::Error>) -> WriteError {
        WriteError::Write { path: self.path.join(name), cause: cause.into() }
    }

    pub fn child(&self, name: impl AsRef<Path>) -> io::Result<Self> {
        let child = self.readable().child(&name)?;
        Ok(Self { path: self.path.join(name), ..self.with_dir(child) })
    }

    /// What is made in it from now on goes to `owner`.
    pub fn for_owner(self, owner: Option<FileOwner>) -> Self {
        Self { owner, public: false, ..self }
    }

    pub fn for_its_owner(self) -> io::Result<Self> {
        let stat = self.own_stat()?;
        Ok(self.for_owner(Some(FileOwner { uid: stat.st_uid, gid: stat.st_gid })))
    }

    /// Gives the directory, which we have just made, to its owner.
    pub fn give_to_owner(&self) {
        if self.owner.is_some() && self.is_as_we_make_it() {
            self.chown_to_owner(self.readable());
        }
    }

    /// Whether it is ours and private. Between our making a directory and opening it, someone may
    /// have put another in its place.
    fn is_as_we_make_it(&self) -> bool {
        let us = rustix::process::geteuid().as_raw();
        self.own_stat().is_ok_and(|stat| stat.st_uid == us && stat.st_mode & 0o077 == 0)
    }

    pub fn own_stat(&self) -> io::Result<Stat> {
        Ok(fs::fstat(self.readable())?)
    }

    /// Opens a directory, which it makes if there is none.
    pub fn make_child(&self, name: impl AsRef<Path>) -> Result<Self, WriteError> {
        let name = name.as_ref();
        let made = match fs::mkdirat(self.readable(), name, Mode::RWXU) {
            Ok(()) => true,
            Err(Errno::EXIST) => false,
            Err(cause) => return Err(self.write_error(name, cause)),
        };
        let child = self.child(name).map_err(|cause| {
            match fs::statat(self.readable(), name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) if FileType::from_raw_mode(stat.st_mode).is_symlink() => {
                    WriteError::ForeignLink { path: self.path.join(name), uid: stat.st_uid }
                }
                _ => self.write_error(name, cause),
            }
        })?;
        if made && self.public && child.is_as_we_make_it() {
            // Some file systems have no modes.
            let _ = fs::chmodat(child.readable(), ".", PUBLIC_MODE, AtFlags::empty());
        } else if made {
            child.give_to_owner();
        }
        Ok(child)
    }

    /// Makes a directory, with the first of these names that is not taken.
    pub fn make_new_child(
        &self,
        names: impl IntoIterator<Item = String>,
    ) -> Result<(String, Self), WriteError> {
        for name in names.into_iter().take(MAX_NAMES) {
            match fs::mkdirat(self.readable(), &name, Mode::RWXU) {
                Err(Errno::EXIST) => continue,
                made => made.map_err(|cause| self.write_error(&name, cause))?,
            }
            let child = self.child(&name).map_err(|cause| self.write_error(&name, cause))?;
            child.give_to_owner();
            return Ok((name, child));
        }
        Err(self.write_error("", Errno::EXIST))
    }

    /// The directory as a file, so that it can be synced.
    pub fn handle(&self) -> io::Result<File> {
        Ok(fs::openat(self.readable(), ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?
            .into())
    }

    /// Makes a file that does not exist yet.
    pub fn create(&self, name: &str) -> Result<File, WriteError> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let fd = fs::openat(self.readable(), name, flags, FILE_MODE);
        let fd = fd.map_err(|cause| self.write_error(name, cause))?;
        self.chown_to_owner(&fd);
        Ok(fd.into())
    }

    fn chown_to_owner(&self, fd: impl AsFd) {
        if let Some(FileOwner { uid, gid }) = self.owner {
            let (uid, gid) = (fs::Uid::from_raw(uid), fs::Gid::from_raw(gid));
            // FAT and root-squashed NFS refuse this, and a session there is better than none.
            let _ = fs::chownat(fd, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH);
        }
    }

    pub fn read(&self, name: &str) -> io::Result<File> {
        self.readable().read(name)
    }

    /// Opens a file only if it belongs to the directory's owner. We pass its contents on to that
    /// user, and a hard link may lead to someone else's file.
    pub fn read_owners(&self, name: &str) -> io::Result<File> {
        let file = self.read(name)?;
        let is_owners = fs::fstat(&file)?.st_uid == self.own_stat()?.st_uid;
        if is_owners { Ok(file) } else { Err(io::ErrorKind::PermissionDenied.into()) }
    }

    /// Opens a file to lock it, which NFS allows only with write access.
    pub fn lock_file(&self, name: &str) -> Result<File, WriteError> {
        self.create(name).or_else(|error| match self.readable().open_regular(name, OFlags::RDWR) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Err(error),
            other => other.map_err(|cause| self.write_error(name, cause)),
        })
    }

    /// Gives a file new contents in one step. The caller must be its only writer.
    pub fn replace(&self, name: &str, contents: &[u8]) -> Result<(), WriteError> {
        self.replace_and_keep(name, contents).map(drop)
    }

    /// The same, and gives the new file.
    pub fn replace_and_keep(&self, name: &str, contents: &[u8]) -> Result<File, WriteError> {
        let draft = format!("{name}.tmp");
        self.remove(&draft);
        let mut file = self.create(&draft)?;
        let result = file.write_all(contents).map_err(|cause| self.write_error(name, cause));
        result.and_then(|()| self.rename(&draft, name)).map(|()| file).inspect_err(|_| {
            self.remove(&draft);
        })
    }

    /// Makes a file with the first bytes of another, which may have lost its name.
    pub fn create_from(&self, name: &str, mut old: &File, bytes: u64) -> Result<File, WriteError> {
        let mut file = self.create(name)?;
        let copied = old.rewind().and_then(|()| io::copy(&mut old.take(bytes), &mut file));
        copied.map(|_| file).map_err(|cause| {
            self.remove(name);
            self.write_error(name, cause)
        })
    }

    /// Whether `name` is still this file.
    pub fn holds(&self, name: &str, file: &File) -> bool {
        self.stat(name).zip(fs::fstat(file).ok()).is_some_and(|(a, b)| a.st_ino == b.st_ino)
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<(), WriteError> {
        fs::renameat(self.readable(), from, self.readable(), to)
            .map_err(|cause| self.write_error(to, cause))
    }

    /// Swaps two files, and tells whether this file system could.
    pub fn exchange(&self, a: &str, b: &str) -> bool {
        fs::renameat_with(self.readable(), a, self.readable(), b, RenameFlags::EXCHANGE).is_ok()
    }

    /// Tells whether the file is gone.
    pub fn remove(&self, name: &str) -> bool {
        matches!(fs::unlinkat(self.readable(), name, AtFlags::empty()), Ok(()) | Err(Errno::NOENT))
    }

    pub fn remove_if_empty(&self, name: &str) {
        let _ = fs::unlinkat(self.readable(), name, AtFlags::REMOVEDIR);
    }

    /// `None` for anything but a regular file.
    pub fn stat(&self, name: &str) -> Option<Stat> {
        self.readable().stat(name)
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        self.readable().names(usize::MAX)?.collect()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{chown, lchown, symlink};

    use super::*;

    #[test]
    fn nothing_inside_is_reached_through_a_link() {
        let (out, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let file = other.path().join("file");
        std::fs::write(&file, "kept").unwrap();
        symlink(other.path(), out.path().join("folder")).unwrap();
        for name in ["a", "a.tmp"] {
            symlink(&file, out.path().join(name)).unwrap();
        }
        let dir = WritableDir::make(out.path(), None).unwrap();
        assert!(matches!(dir.make_child("folder"), Err(WriteError::ForeignLink { .. })));
        assert!(dir.create("a").is_err() && dir.read("a").is_err() && dir.lock_file("a").is_err());
        dir.replace("a", b"new").unwrap();
        assert_eq!(std::fs::read(file).unwrap(), b"kept");
    }

    #[test]
    fn root_follows_only_links_that_give_their_maker_nothing() {
        let temp = tempfile::tempdir().unwrap();
        let (real, link) = (temp.path().join("real"), temp.path().join("link"));
        std::fs::create_dir(&real).unwrap();
        symlink("real", &link).unwrap();
        let make = |owner| WritableDir::make(&link.join("out"), owner);
        make(None).unwrap();
        assert!(real.join("out").is_dir());

        let owner = Some(FileOwner { uid: 4242, gid: 4242 });
        lchown(&link, Some(4242), None).expect("this test needs root");
        assert!(matches!(make(None), Err(WriteError::ForeignLink { uid: 4242, .. })));
        assert!(matches!(make(owner), Err(WriteError::ForeignLink { .. })));
        chown(&real, Some(4242), None).unwrap();
        make(owner).unwrap();
    }

    #[test]
    fn a_loop_of_links_is_an_error() {
        let temp = tempfile::tempdir().unwrap();
        symlink("out", temp.path().join("out")).unwrap();
        assert!(matches!(
            WritableDir::make(&temp.path().join("out"), None),
            Err(WriteError::Write { .. })
        ));
    }
}
