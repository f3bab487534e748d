//! `--cold-start`: drops files from the page cache, one by one, and counts what was there.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{io, ptr};

use observer_host::target::{Credentials, User};
use observer_model::{ColdStart, units};
use rustix::fs::{Advice, fadvise};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::{PreparationError, check_for_stop};
use crate::signals::Signals;

/// How much of a file is asked about at once.
const WINDOW_BYTES: u64 = 1 << 30;
/// Past this many files with several names, one may be counted twice.
const MAX_LINKED: usize = 100_000;

pub(super) fn check(paths: &[PathBuf], user: Option<&User>) -> Result<(), PreparationError> {
    paths.iter().try_for_each(|path| as_user(user, |_| resolve(path).map(drop)))
}

pub(super) fn start(
    paths: &[PathBuf],
    user: Option<&User>,
    signals: &Signals,
    say: fn(&str),
) -> Result<Vec<ColdStart>, PreparationError> {
    let results: Vec<_> = as_user(user, |sees_all_files| {
        paths
            .iter()
            .map(|path| CacheEviction::of(path, sees_all_files, signals))
            .collect::<Result<_, _>>()
    })?;
    for ColdStart { path, files, skipped, still_cached_bytes, .. } in &results {
        let warnings = [
            (*files == 0).then(|| format!("{path} holds no file to drop from the page cache")),
            units::if_any(*skipped, |skipped| {
                format!(
                    "{} under {path} could not be dropped from the page cache",
                    units::count(skipped, "item")
                )
            }),
            units::if_any(*still_cached_bytes, |bytes| {
                format!(
                    "{} of {path} stayed in the page cache: a process has it mapped, or it is on tmpfs",
                    units::bytes(bytes)
                )
            }),
        ];
        for warning in warnings.into_iter().flatten() {
            say(&format!("warning: {warning}"));
        }
    }
    Ok(results)
}

/// Tells `work` whether the kernel will say what is cached of other users' files.
fn as_user<T: Send>(
    user: Option<&User>,
    work: impl FnOnce(bool) -> Result<T, PreparationError> + Send,
) -> Result<T, PreparationError> {
    let work = || {
        // This opens no file that the user could not.
        let sees_all_files = capabilities(None).is_ok_and(|mut sets| {
            sets.effective |= CapabilitySet::FOWNER;
            set_capabilities(None, sets).is_ok()
        });
        work(sees_all_files)
    };
    match user {
        Some(user) => Credentials::from(user).lend(work).map_err(PreparationError::Rights)?,
        None => work(),
    }
}

/// The real path of a file or folder that can be read.
fn resolve(path: &Path) -> Result<(PathBuf, Metadata), PreparationError> {
    let resolved = fs::metadata(path).and_then(|metadata| {
        if !metadata.is_file() && !metadata.is_dir() {
            return Err(io::Error::other("it is neither a file nor a folder"));
        }
        open(path)?;
        Ok((path.canonicalize()?, metadata))
    });
    resolved.map_err(|cause| PreparationError::Path { path: path.into(), cause })
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// The walk of one path that the user named.
struct CacheEviction<'a> {
    top: PathBuf,
    /// Folders on another device are not entered.
    device: u64,
    sees_all_files: bool,
    signals: &'a Signals,
    linked: BTreeSet<(u64, u64)>,
    result: ColdStart,
}

impl<'a> CacheEviction<'a> {
    fn of(
        path: &Path,
        sees_all_files: bool,
        signals: &'a Signals,
    ) -> Result<ColdStart, PreparationError> {
        let (top, metadata) = resolve(path)?;
        let result = ColdStart {
            path: path.to_string_lossy().into_owned(),
            cached_bytes: Some(0),
            still_cached_bytes: Some(0),
            ..ColdStart::default()
        };
        let (device, linked) = (metadata.dev(), BTreeSet::new());
        let mut eviction =
            Self { top: top.clone(), device, sees_all_files, signals, linked, result };
        eviction.visit(&top)?;
        Ok(eviction.result)
    }

    fn visit(&mut self, path: &Path) -> Result<(), PreparationError> {
        check_for_stop(self.signals)?;
        let is_done = match fs::symlink_metadata(path) {
            Ok(metadata) if metadata.is_dir() => {
                metadata.dev() == self.device && self.enter(path)?
            }
            // Hugging Face's cache names each of a model's files by a link.
            Ok(metadata) if metadata.is_symlink() => path.canonicalize().is_ok_and(|target| {
                target.starts_with(&self.top)
                    || (target.is_file() && self.evict(&target, true).is_ok())
            }),
            Ok(metadata) => !metadata.is_file() || self.evict(path, metadata.nlink() > 1).is_ok(),
            Err(_) => false,
        };
        self.result.skipped += u64::from(!is_done);
        Ok(())
    }

    fn enter(&mut self, folder: &Path) -> Result<bool, PreparationError> {
        let Ok(entries) = fs::read_dir(folder) else { return Ok(false) };
        for entry in entries {
            let Ok(entry) = entry else { return Ok(false) };
            self.visit(&entry.path())?;
        }
        Ok(true)
    }

    fn evict(&mut self, path: &Path, may_recur: bool) -> io::Result<()> {
        let file = open(path)?;
        let metadata = file.metadata()?;
        let identity = (metadata.dev(), metadata.ino());
        if may_recur && self.linked.len() < MAX_LINKED && !self.linked.insert(identity) {
            return Ok(());
        }
        // Of a file that is not ours, the kernel may say that all is cached.
        let can_see_cache =
            self.sees_all_files || metadata.uid() == rustix::process::geteuid().as_raw();
        let cached = || can_see_cache.then(|| cached_bytes(&file, metadata.len()).ok()).flatten();
        let before = cached();
        fadvise(&file, 0, None, Advice::DontNeed)?;
        let mut after = cached();
        // Dirty pages stay. A flush can take milliseconds even without any, so it comes second.
        if after != Some(0) && file.sync_data().is_ok() {
            fadvise(&file, 0, None, Advice::DontNeed)?;
            after = cached();
        }
        let result = &mut self.result;
        let add = |sum: Option<u64>, bytes: Option<u64>| Some(sum?.saturating_add(bytes?));
        result.files += 1;
        result.size_bytes = result.size_bytes.saturating_add(metadata.len());
        result.cached_bytes = add(result.cached_bytes, before);
        result.still_cached_bytes = add(result.still_cached_bytes, after);
        Ok(())
    }
}

fn cached_bytes(file: &File, size: u64) -> io::Result<u64> {
    let page_bytes = rustix::param::page_size();
    let mut cached = 0;
    for offset in (0..size).step_by(WINDOW_BYTES as usize) {
        let length = (size - offset).min(WINDOW_BYTES) as usize;
        let mut pages = vec![0u8; length.div_ceil(page_bytes)];
        // SAFETY: the mapping is new and is never touched, and the list has a byte for each page.
        unsafe {
            let start =
                mmap(ptr::null_mut(), length, ProtFlags::empty(), MapFlags::SHARED, file, offset)?;
            let error = (libc::mincore(start, length, pages.as_mut_ptr()) != 0)
                .then(io::Error::last_os_error);
            munmap(start, length)?;
            error.map_or(Ok(()), Err)?;
        }
        cached +=
            (pages.iter().filter(|&page| page & 1 == 1).count() * page_bytes).min(length) as u64;
    }
    Ok(cached)
}
