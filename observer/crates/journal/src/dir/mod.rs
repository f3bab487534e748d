//! A directory that is opened for reading, and whose owner may be hostile.
//!
//! Nothing inside it is reached through a link, and only regular files are opened. This is the one
//! place where the portable crates tell platforms apart. Both `Dir` types have the same methods.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(any(test, not(target_os = "linux")))]
mod portable;

use std::time::Duration;

#[cfg(target_os = "linux")]
pub use self::linux::Dir;
#[cfg(not(target_os = "linux"))]
pub use self::portable::Dir;

/// The size and age of a regular file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FileInfo {
    pub bytes: u64,
    /// Unix time.
    pub modified: Duration,
}

/// Whose a directory is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DirOwner {
    pub uid: u32,
    /// Whether this process may list the session: it runs as that user, or as root.
    pub may_list: bool,
    /// When the directory was made, in Unix time. Its owner cannot set this, and not every file
    /// system records it.
    pub created_s: Option<u64>,
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::symlink;

    use rustix::fs::{CWD, FileType, Mode, mknodat};

    /// A file, a folder, a link to each, and a FIFO.
    fn directory() -> tempfile::TempDir {
        let temp = tempfile::tempdir().unwrap();
        let path = |name| temp.path().join(name);
        std::fs::write(path("file"), "text").unwrap();
        std::fs::create_dir(path("folder")).unwrap();
        symlink("file", path("file-link")).unwrap();
        symlink("folder", path("folder-link")).unwrap();
        mknodat(CWD, path("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        temp
    }

    macro_rules! assert_opens_only_plain_files_and_folders {
        ($dir:ty) => {{
            let temp = directory();
            let dir = <$dir>::open(temp.path()).unwrap();
            assert_eq!(std::io::read_to_string(dir.read("file").unwrap()).unwrap(), "text");
            let info = dir.file_info("file").unwrap();
            assert!(info.bytes == 4 && !info.modified.is_zero());
            for name in ["file-link", "fifo", "folder", "missing"] {
                assert!(dir.read(name).is_err() && dir.file_info(name).is_none(), "{name}");
            }
            assert_eq!(dir.child("folder").unwrap().path(), temp.path().join("folder"));
            for name in ["folder-link", "fifo", "file"] {
                assert!(dir.child(name).is_err(), "{name}");
            }
            assert_eq!(dir.names(usize::MAX).unwrap().count(), 5);
            assert!(dir.names(3).unwrap().count() <= 3);
            // The user chose this path, so it may be a link.
            <$dir>::open(&temp.path().join("folder-link")).unwrap();
            let error = <$dir>::open(&temp.path().join("file")).unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::NotADirectory);
            dir
        }};
    }

    #[test]
    fn on_linux_neither_a_link_nor_a_fifo_is_opened() {
        let dir = assert_opens_only_plain_files_and_folders!(super::linux::Dir);
        assert!(dir.owner().is_some_and(|owner| owner.may_list));
    }

    #[test]
    fn on_other_platforms_neither_a_link_nor_a_fifo_is_opened() {
        let dir = assert_opens_only_plain_files_and_folders!(super::portable::Dir);
        assert!(dir.owner().is_none());
    }
}
