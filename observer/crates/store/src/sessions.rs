//! Which sessions a directory holds, and in what state.

use std::fs::File;
use std::io::{
    ErrorKind, {self},
};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use observer_model::SECOND_NS;
use serde::Serialize;

use super::dir::Dir;
use super::format::{
    AGENT_LOCK, DERIVED, LOCK, PAGE, REPORT, SESSIONS, SPARE_STATUS, STATUS, SegmentName,
    is_session_id,
};
use super::import::{
    Recording, {self},
};
use super::reader::read_header;
use super::stormlog::MANIFEST;
use super::{Error, Progress};

/// A session's folder is not read past this many entries, which is a terabyte of segments.
const MAX_FOLDER_ENTRIES: usize = 100_000;
/// Each may cost a megabyte of reading, and a session's owner can make any number.
const MAX_HEADERS_TRIED: usize = 16;
/// A session starts before its folder is made. This allows for a wall clock that was set back.
const START_SLACK_S: u64 = 60;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionEntry {
    pub id: String,
    /// The session's own folder.
    pub path: PathBuf,
    pub started_ns: u64,
    pub status: Status,
    /// Whose it is, in an agent's directory.
    pub owner: Option<u32>,
    /// Set if Stormlog wrote it. The path is then that of its sink or file.
    pub recording: Option<Arc<Recording>>,
}

impl SessionEntry {
    /// What reading it takes off the disk.
    pub fn bytes(&self) -> u64 {
        let journal = || {
            let folder = Dir::open(&self.path).ok()?;
            let sizes =
                segments(&folder).ok()?.into_iter().filter_map(|it| folder.stat(&it.file()));
            Some(sizes.map(|it| it.st_size as u64).fold(0, u64::saturating_add))
        };
        self.recording.as_ref().map(|it| it.bytes()).or_else(journal).unwrap_or(0)
    }

    /// One that was running may have ended since it was listed.
    pub fn status_now(&self) -> Status {
        match (self.status, &self.recording) {
            (Status::Running, None) => {
                Dir::open(&self.path).and_then(|it| status(&it)).unwrap_or(self.status)
            }
            _ => self.status,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Running,
    Completed,
    /// Its writer is gone, and did not write the end.
    Interrupted,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Completed => "completed",
            Self::Interrupted => "interrupted",
        }
    }
}

/// Ours and Stormlog's, oldest first, in whatever a user names. Finding none is an error.
pub fn find_sessions(path: &Path, progress: &Arc<Progress>) -> Result<Vec<SessionEntry>, Error> {
    if path.metadata().is_ok_and(|it| !it.is_dir()) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // These stand for the folder that they are in.
        if ![MANIFEST, REPORT, PAGE].contains(&&*name) && SegmentName::parse(&name).is_none() {
            return import::in_file(path, progress);
        }
        let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
        return find_sessions(folder.unwrap_or(Path::new(".")), progress);
    }
    let mut sessions = match list_sessions(path) {
        Err(Error::NothingToRead { .. }) => return import::under(path, progress),
        ours => ours?,
    };
    let theirs = import::beside_ours(path, progress).into_iter();
    sessions
        .extend(Vec::from_iter(theirs.filter(|it| sessions.iter().all(|ours| ours.id != it.id))));
    sessions.sort_by_key(|it| it.started_ns);
    Ok(sessions)
}

/// The sessions in an output directory, oldest first, or the one whose own folder `dir` is.
/// Finding none is an error. In an agent's directory, only root gets other users' sessions.
pub fn list_sessions(dir: &Path) -> Result<Vec<SessionEntry>, Error> {
    let nothing = || Error::NothingToRead { path: dir.into() };
    let failed = |cause: io::Error| match cause.kind() {
        ErrorKind::NotADirectory => nothing(),
        _ => Error::Read { path: dir.into(), cause },
    };
    let root = Dir::open(dir).map_err(failed)?;
    if let Some(session) = describe(&root, None).map_err(failed)? {
        return Ok(vec![session]);
    }
    let parent = root.child(SESSIONS).unwrap_or(root);
    let (is_agents, us) = (is_agents(&parent), rustix::process::geteuid());
    let mut sessions = Vec::new();
    let (mut refused, mut of_others) = (None, None);
    for (_, folder) in folders(&parent).map_err(failed)? {
        let owner = is_agents.then(|| folder.own_stat().ok()).flatten().map(|stat| stat.st_uid);
        // Even if its owner has opened it to all, it must not pass for one of ours.
        if !us.is_root() && owner.is_some_and(|owner| owner != us.as_raw()) {
            of_others.get_or_insert_with(|| Error::NoneOfYours { path: dir.into() });
            continue;
        }
        match describe(&folder, owner) {
            Ok(session) => sessions.extend(session),
            Err(cause) => refused = Some(Error::Read { path: folder.path().into(), cause }),
        }
    }
    if sessions.is_empty() {
        return Err(refused.or(of_others).unwrap_or_else(nothing));
    }
    sessions.sort_by(|a, b| (a.started_ns, &a.id).cmp(&(b.started_ns, &b.id)));
    Ok(sessions)
}

/// Whether an agent has used this folder of sessions.
pub(super) fn is_agents(parent: &Dir) -> bool {
    parent.stat(AGENT_LOCK).is_some()
}

fn describe(folder: &Dir, owner: Option<u32>) -> io::Result<Option<SessionEntry>> {
    let segments = segments(folder)?;
    let (Some(first), Some(last)) = (segments.first(), segments.last()) else { return Ok(None) };
    // A listing that was taken while a segment rolled can lack the open one.
    let status = if last.sealed && !is_live(folder) { Status::Completed } else { status(folder)? };
    let name = || {
        let name = folder.path().file_name().unwrap_or_default().to_string_lossy();
        name.escape_default().to_string()
    };
    let mut tried = segments.iter().take(MAX_HEADERS_TRIED);
    let (mut id, mut started_ns) = match tried.find_map(|&segment| read_header(folder, segment)) {
        Some(header) if is_session_id(&header.session_id) => (header.session_id, header.started_ns),
        _ => {
            let modified = folder.stat(&first.file()).map_or(0, |stat| stat.st_mtime as u64);
            (name(), modified.saturating_mul(SECOND_NS))
        }
    };
    // An owner must not make a session pass for another, or for the newest for ever.
    if owner.is_some() {
        let latest_s = folder.born_s().map_or(u64::MAX, |born_s| born_s + START_SLACK_S);
        (id, started_ns) = (name(), started_ns.min(latest_s.saturating_mul(SECOND_NS)));
    }
    Ok(Some(SessionEntry {
        id,
        path: folder.path().into(),
        started_ns,
        status,
        owner,
        recording: None,
    }))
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

/// What is in a session's folder, within a bound.
pub(super) fn names(folder: &Dir) -> io::Result<impl Iterator<Item = io::Result<String>> + use<>> {
    folder.names_within(MAX_FOLDER_ENTRIES)
}

/// A session's journal, in order.
pub(super) fn segments(folder: &Dir) -> io::Result<Vec<SegmentName>> {
    let mut segments = Vec::new();
    for name in names(folder)? {
        segments.extend(SegmentName::parse(&name?));
    }
    segments.sort();
    segments.dedup_by_key(|segment| segment.number);
    Ok(segments)
}

/// A writer's hold on its session. The kernel releases it when the writer dies.
#[derive(Debug)]
pub(super) struct Hold(Mutex<File>);

impl Hold {
    /// Fails if the session has had a writer before.
    pub fn take(folder: &Dir) -> Result<Self, Error> {
        Ok(Self(Self::lock(folder)?.into()))
    }

    /// Takes it again, if its file was deleted.
    pub fn restore(&self, folder: &Dir) -> Result<(), Error> {
        if folder.stat(LOCK).is_none() {
            *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Self::lock(folder)?;
        }
        Ok(())
    }

    fn lock(folder: &Dir) -> Result<File, Error> {
        let file = folder.create(LOCK)?;
        // On a file system without locks this fails, and so does the test in `is_live`.
        let _ = file.lock();
        Ok(file)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Closing is not enough while a child that has not yet called exec shares the descriptor.
        let _ = self.0.get_mut().unwrap_or_else(PoisonError::into_inner).unlock();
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
    for name in DERIVED.into_iter().chain([REPORT, STATUS, SPARE_STATUS, LOCK]) {
        folder.remove(name);
    }
    parent.remove_if_empty(id);
}
