//! Which sessions a directory holds, and in what state.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::format::{LOCK, REPORT, SESSIONS, SPARE_STATUS, STATUS, SegmentName, is_session_id};
use super::{Error, dir::Dir, reader::read_header};
use crate::record::SECOND_NS;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SessionEntry {
    pub id: String,
    /// The session's own folder.
    pub path: PathBuf,
    pub started_ns: u64,
    pub status: Status,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Status {
    Running,
    Completed,
    /// Its writer is gone, and did not write the end.
    Interrupted,
}

/// The sessions in an output directory, oldest first, or the one whose own folder `dir` is.
/// Finding none is an error.
pub(crate) fn list_sessions(dir: &Path) -> Result<Vec<SessionEntry>, Error> {
    let nothing = || Error::NothingToRead { path: dir.into() };
    let failed = |cause: io::Error| match cause.kind() {
        ErrorKind::NotADirectory => nothing(),
        _ => Error::Read { path: dir.into(), cause },
    };
    let root = Dir::open(dir).map_err(failed)?;
    if let Some(session) = describe(&root).map_err(failed)? {
        return Ok(vec![session]);
    }
    let parent = root.child(SESSIONS).unwrap_or(root);
    let mut sessions = Vec::new();
    let mut refused = None;
    for (_, folder) in folders(&parent).map_err(failed)? {
        match describe(&folder) {
            Ok(session) => sessions.extend(session),
            Err(cause) => refused = Some(Error::Read { path: folder.path().into(), cause }),
        }
    }
    if sessions.is_empty() {
        return Err(refused.unwrap_or_else(nothing));
    }
    sessions.sort_by(|a, b| (a.started_ns, &a.id).cmp(&(b.started_ns, &b.id)));
    Ok(sessions)
}

fn describe(folder: &Dir) -> io::Result<Option<SessionEntry>> {
    let segments = segments(folder)?;
    let Some(first) = segments.first() else { return Ok(None) };
    let status = status(folder)?;
    let header = segments.iter().find_map(|&segment| read_header(folder, segment));
    let (id, started_ns) = match header {
        Some(header) if is_session_id(&header.session_id) => (header.session_id, header.started_ns),
        _ => {
            let name = folder.path().file_name().unwrap_or_default().to_string_lossy();
            let modified = folder.stat(&first.file()).map_or(0, |stat| stat.st_mtime as u64);
            (name.escape_default().to_string(), modified.saturating_mul(SECOND_NS))
        }
    };
    Ok(Some(SessionEntry { id, path: folder.path().into(), started_ns, status }))
}

pub(super) fn status(folder: &Dir) -> io::Result<Status> {
    // Asked first, or a session that ends between the two looks would seem interrupted.
    let live = is_live(folder);
    Ok(match (segments(folder)?.last().is_some_and(|last| last.sealed), live) {
        (true, _) => Status::Completed,
        (false, true) => Status::Running,
        (false, false) => Status::Interrupted,
    })
}

/// The folders that could be sessions, with their names.
pub(super) fn folders(parent: &Dir) -> io::Result<impl Iterator<Item = (String, Dir)>> {
    let names = parent.names()?.into_iter().filter(|name| is_session_id(name));
    Ok(names.filter_map(|name| parent.child(&name).ok().map(|folder| (name, folder))))
}

/// A session's journal, in order.
pub(super) fn segments(folder: &Dir) -> io::Result<Vec<SegmentName>> {
    let names = folder.names()?;
    let mut segments: Vec<_> = names.iter().filter_map(|name| SegmentName::parse(name)).collect();
    segments.sort();
    segments.dedup_by_key(|segment| segment.number);
    Ok(segments)
}

/// A writer's hold on its session. The kernel releases it when the writer dies.
#[derive(Debug)]
pub(super) struct Hold(File);

impl Hold {
    /// Fails if the session has had a writer before.
    pub fn take(folder: &Dir) -> Result<Self, Error> {
        let file = folder.create(LOCK)?;
        // On a file system without locks this fails, and so does the test in `is_live`.
        let _ = file.lock();
        Ok(Self(file))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Closing is not enough while a child that has not yet called exec shares the descriptor.
        let _ = self.0.unlock();
    }
}

/// Whether a writer holds the session. When we cannot tell, it is safer to say that one does.
pub(super) fn is_live(folder: &Dir) -> bool {
    match folder.read(LOCK) {
        Ok(file) => file.try_lock_shared().is_err(),
        Err(cause) => cause.kind() != ErrorKind::NotFound,
    }
}

/// Removes the files that we write in a session's folder, and the folder if it has no others.
pub(super) fn remove(parent: &Dir, id: &str) {
    let Ok(folder) = parent.child(id) else { return };
    for segment in segments(&folder).unwrap_or_default() {
        folder.remove(&segment.file());
    }
    for name in [REPORT, STATUS, SPARE_STATUS, LOCK] {
        folder.remove(name);
    }
    parent.remove_if_empty(id);
}
