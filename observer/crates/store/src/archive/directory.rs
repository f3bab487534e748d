//! The agent's directory itself, and the lock that keeps a second agent out of it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use observer_journal::layout::{AGENT_LOCK, SESSIONS};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use crate::dir::WritableDir;
use crate::error::WriteError;

/// An agent that was just killed needs a moment to let go.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const TRY_EVERY: Duration = Duration::from_millis(20);

/// The folders that this process holds, by device and inode.
static HELD: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());

pub(super) struct ArchiveDir {
    root: WritableDir,
    /// The folder of all sessions.
    pub sessions: WritableDir,
    lock: File,
    /// After `lock`, which must be closed first.
    _process_lock: ProcessLock,
}

/// Keeps this process from opening the directory twice. The lock on the file is a record lock, so
/// that a forked child never holds it. But such a lock does not keep out the process that holds it,
/// which would even lose the lock by closing the file again.
struct ProcessLock((u64, u64));

impl ArchiveDir {
    pub fn open(path: &Path) -> Result<Self, WriteError> {
        let root = WritableDir::make_public(path)?;
        let sessions = root.make_child(SESSIONS)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            if let Some((lock, _process_lock)) = try_lock(&sessions)? {
                return Ok(Self { root, sessions, lock, _process_lock });
            }
            if Instant::now() > deadline {
                return Err(WriteError::Taken { path: path.into() });
            }
            std::thread::sleep(TRY_EVERY);
        }
    }

    /// Whether someone has removed the directory from under us.
    pub fn is_gone(&self) -> bool {
        let unlinked = |stat: rustix::fs::Stat| stat.st_nlink == 0;
        self.sessions.own_stat().is_ok_and(unlinked)
            && rustix::fs::fstat(&self.lock).is_ok_and(unlinked)
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let us = rustix::process::geteuid();
        for dir in [&self.root, &self.sessions] {
            let (Ok(stat), path) = (dir.own_stat(), dir.path().display()) else { continue };
            if us.is_root() && stat.st_mode & 0o005 != 0o005 {
                warnings.push(format!(
                    "{path} is closed to other users, so a job's owner cannot read its sessions; \
                     `chmod go+rx {path}` lets each read their own"
                ));
            }
            let is_sticky = stat.st_mode & 0o1000 != 0;
            if stat.st_uid != us.as_raw() || stat.st_mode & 0o022 != 0 && !is_sticky {
                warnings.push(format!(
                    "another user can write to {path}, and so move anyone's sessions away; \
                     give it to the agent's user, with mode 755"
                ));
            }
        }
        warnings
    }
}

/// `None` while another agent has it.
fn try_lock(sessions: &WritableDir) -> Result<Option<(File, ProcessLock)>, WriteError> {
    let stat = sessions.own_stat().map_err(|cause| sessions.write_error("", cause))?;
    let key = (stat.st_dev, stat.st_ino);
    if !HELD.lock().unwrap_or_else(PoisonError::into_inner).insert(key) {
        return Ok(None);
    }
    let process_lock = ProcessLock(key);
    let file = sessions.lock_file(AGENT_LOCK)?;
    Ok(match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => None,
        // Any other failure means a file system without locks, where one agent works all the same.
        _ => Some((file, process_lock)),
    })
}

impl Drop for ProcessLock {
    fn drop(&mut self) {
        HELD.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
    }
}
