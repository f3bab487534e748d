//! Which sessions a directory holds.

use std::io;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use observer_model::SECOND_NS;

use crate::dir::{Dir, DirOwner};
use crate::entry::SessionEntry;
use crate::error::ReadError;
use crate::folder::{SessionStatus, is_agents, is_live, segments, session_ids, status};
use crate::layout::{SESSIONS, is_session_id};
use crate::lines::SegmentLines;

/// Each header may cost a megabyte of reading, and a session's owner can make any number of them.
const MAX_HEADERS_TRIED: usize = 16;
/// A session starts before its folder is made. This allows for a wall clock that was set back.
const START_SLACK_S: u64 = 60;

/// The sessions in an output directory, oldest first, or the one whose own folder `dir` is.
/// Finding none is an error. In an agent's directory, only root gets other users' sessions.
pub fn list_sessions(dir: &Path) -> Result<Vec<SessionEntry>, ReadError> {
    let nothing = || ReadError::NothingToRead { path: dir.into() };
    let failed = |cause: io::Error| match cause.kind() {
        ErrorKind::NotADirectory => nothing(),
        _ => ReadError::Io { path: dir.into(), cause },
    };
    let root = Dir::open(dir).map_err(failed)?;
    if let Some(session) = describe(&root, None).map_err(failed)? {
        return Ok(vec![session]);
    }
    let parent = root.child(SESSIONS).unwrap_or(root);
    let is_agents = is_agents(&parent);
    let mut sessions = Vec::new();
    let (mut unreadable, mut of_others) = (None, None);
    for id in session_ids(&parent).map_err(failed)? {
        let Ok(folder) = parent.child(id) else { continue };
        let owner = if is_agents { folder.owner() } else { None };
        // Another user may have opened a session to all, and it must not pass for one of ours.
        if owner.is_some_and(|owner| !owner.may_list) {
            of_others.get_or_insert_with(|| ReadError::NoneOfYours { path: dir.into() });
            continue;
        }
        match describe(&folder, owner) {
            Ok(session) => sessions.extend(session),
            Err(cause) => unreadable = Some(ReadError::Io { path: folder.path().into(), cause }),
        }
    }
    if sessions.is_empty() {
        return Err(unreadable.or(of_others).unwrap_or_else(nothing));
    }
    sessions.sort_by(|a, b| (a.started_ns, &a.id).cmp(&(b.started_ns, &b.id)));
    Ok(sessions)
}

/// `None` for a folder without a journal.
fn describe(folder: &Dir, owner: Option<DirOwner>) -> io::Result<Option<SessionEntry>> {
    let segments = segments(folder)?;
    let (Some(first), Some(last)) = (segments.first(), segments.last()) else { return Ok(None) };
    // A listing that was taken while the writer changed segments can lack the open one.
    let status =
        if last.sealed && !is_live(folder) { SessionStatus::Completed } else { status(folder)? };
    let name = || {
        let name = folder.path().file_name().unwrap_or_default().to_string_lossy();
        name.escape_default().to_string()
    };
    let header = (segments.iter().take(MAX_HEADERS_TRIED))
        .find_map(|&segment| Some(SegmentLines::open(folder, segment, &Arc::default()).ok()?.0));
    let (mut id, mut started_ns) = match header {
        Some(header) if is_session_id(&header.session_id) => (header.session_id, header.started_ns),
        _ => {
            let modified_s = folder.file_info(&first.file()).map(|info| info.modified.as_secs());
            (name(), modified_s.unwrap_or(0).saturating_mul(SECOND_NS))
        }
    };
    // The owner can forge the header, to make the session pass for another or stay the newest.
    if let Some(owner) = owner {
        let latest_s = owner.created_s.map_or(u64::MAX, |created_s| created_s + START_SLACK_S);
        (id, started_ns) = (name(), started_ns.min(latest_s.saturating_mul(SECOND_NS)));
    }
    let (path, owner) = (folder.path().into(), owner.map(|owner| owner.uid));
    Ok(Some(SessionEntry { id, path, started_ns, status, owner, imported: None }))
}
