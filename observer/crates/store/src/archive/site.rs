//! The agent's directory itself, and the lock that keeps a second agent out of it.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use crate::Error;
use crate::dir::Dir;
use crate::format::{AGENT_LOCK, SESSIONS};

/// An agent that was just killed needs a moment to let go.
const PATIENCE: Duration = Duration::from_secs(2);
const TRY_EVERY: Duration = Duration::from_millis(20);

/// The folders that this process holds, by device and inode.
static HELD: Mutex<BTreeSet<(u64, u64)>> = Mutex::new(BTreeSet::new());

pub(super) struct Site {
    root: Dir,
    /// The folder of all sessions.
    pub sessions: Dir,
    lock: File,
    /// After `lock`, which must be closed first.
    _claim: Claim,
}

/// A record lock is a process's own, so that a forked child never holds it. For the same reason it
/// does not keep out the process itself, which would even lose it by closing the file again.
struct Claim((u64, u64));

impl Site {
    pub fn open(path: &Path) -> Result<Self, Error> {
        let root = Dir::make_public(path)?;
        let sessions = root.make_child(SESSIONS)?;
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some((lock, _claim)) = try_lock(&sessions)? {
                return Ok(Self { root, sessions, lock, _claim });
            }
            if Instant::now() > deadline {
                return Err(Error::Taken { path: path.into() });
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
fn try_lock(sessions: &Dir) -> Result<Option<(File, Claim)>, Error> {
    let stat = sessions.own_stat().map_err(|cause| sessions.write_error("", cause))?;
    let key = (stat.st_dev, stat.st_ino);
    if !HELD.lock().unwrap_or_else(PoisonError::into_inner).insert(key) {
        return Ok(None);
    }
    let claim = Claim(key);
    let file = sessions.lock_file(AGENT_LOCK)?;
    Ok(match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::AGAIN | Errno::ACCESS) => None,
        // Any other failure means a file system without locks, where one agent works all the same.
        _ => Some((file, claim)),
    })
}

impl Drop for Claim {
    fn drop(&mut self) {
        HELD.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.0);
    }
}
