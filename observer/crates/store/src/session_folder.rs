//! A session's own folder: its name, its lock, and the files that we put in it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use observer_journal::folder;
use observer_journal::layout::{INFER, LOCK, PAGE, REPORT, STATUS, is_session_id};
use observer_model::{Body, Record, SessionStart};

use crate::dir::{FileOwner, WritableDir};
use crate::error::WriteError;
use crate::heartbeat::SPARE_STATUS;

/// The files that are made from the journal when a session ends.
pub(crate) const DERIVED: [&str; 3] = [PAGE, INFER[0], INFER[1]];

/// What a session's first record says, if its id is fit to name a folder in `dir`.
pub(crate) fn session_start<'a>(
    first: &'a Record,
    dir: &Path,
) -> Result<&'a SessionStart, WriteError> {
    match &first.body {
        Body::SessionStart(start) if is_session_id(&start.session_id) => Ok(start),
        _ => {
            let cause = io::Error::other("the first record gives no usable session id");
            Err(WriteError::Write { path: dir.into(), cause })
        }
    }
}

/// Makes a new file in the folder of a session that has ended.
pub fn add_file(folder: &Path, owner: Option<FileOwner>, name: &str) -> Result<File, WriteError> {
    WritableDir::make(folder, owner)?.create(name)
}

/// Removes the files that we write in a session's folder, and the folder if it has no others.
pub(crate) fn remove(parent: &WritableDir, id: &str) {
    let Ok(folder) = parent.child(id) else { return };
    for segment in folder::segments(&folder.readable()).unwrap_or_default() {
        folder.remove(&segment.file());
    }
    for name in DERIVED.into_iter().chain([REPORT, STATUS, SPARE_STATUS, LOCK]) {
        folder.remove(name);
    }
    parent.remove_if_empty(id);
}

/// Shows readers that a session has a writer. The kernel releases it when the writer dies.
#[derive(Debug)]
pub(crate) struct SessionLock(Mutex<File>);

impl SessionLock {
    /// Fails if the session has had a writer before.
    pub fn take(folder: &WritableDir) -> Result<Self, WriteError> {
        Ok(Self(Self::create_file(folder)?.into()))
    }

    /// Takes the lock again if its file was deleted.
    pub fn restore(&self, folder: &WritableDir) -> Result<(), WriteError> {
        if folder.stat(LOCK).is_none() {
            *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Self::create_file(folder)?;
        }
        Ok(())
    }

    fn create_file(folder: &WritableDir) -> Result<File, WriteError> {
        let file = folder.create(LOCK)?;
        // On a file system without locks this fails, and so does a reader's test of the lock.
        let _ = file.lock();
        Ok(file)
    }
}

impl Drop for SessionLock {
    fn drop(&mut self) {
        // Closing is not enough while a child that has not yet called exec shares the descriptor.
        let _ = self.0.get_mut().unwrap_or_else(PoisonError::into_inner).unlock();
    }
}
