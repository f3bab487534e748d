//! Which of Stormlog's sessions a path holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use serde_json::Value;

use super::bundle::{Bundle, json};
use super::event::{Event, Figures, News, Who};
use super::scan::{Form, Scan};
use super::{Error, Progress, Recording, SessionEntry};
use crate::stormlog::{COLLECTOR, MANIFEST};
use crate::{Status, list_sessions};

/// Enough for `runs/NAME/rank0/oom_dumps/BUNDLE`.
const MAX_DEPTH: u32 = 4;
/// A folder of more is no run's.
const MAX_ENTRIES: usize = 20_000;
/// In one file.
const MAX_SESSIONS: usize = 10_000;
const MAX_RANKS: usize = 4096;

struct Candidate {
    path: PathBuf,
    started_ns: u64,
    /// Unknown for a segment that the manifest vouches for.
    ended_ns: Option<u64>,
    status: Status,
    recording: Recording,
}

struct Found<'a> {
    progress: &'a Arc<Progress>,
    theirs: BTreeMap<String, Candidate>,
    ours: Vec<SessionEntry>,
    /// Why the first file that gave nothing did not.
    excuse: Option<String>,
    entries: usize,
}

pub(crate) fn in_file(path: &Path, progress: &Arc<Progress>) -> Result<Vec<SessionEntry>, Error> {
    let mut found = Found::new(progress);
    match Form::of(path) {
        Some(form) => found.index(path, form, None),
        None => found.excuse = Some("its name does not end in .jsonl, .json or .csv".into()),
    }
    found.finish(path)
}

/// In a folder and those below it. Ours are among them.
pub(crate) fn under(folder: &Path, progress: &Arc<Progress>) -> Result<Vec<SessionEntry>, Error> {
    let mut found = Found::new(progress);
    found.folder(folder, 0);
    if found.entries > MAX_ENTRIES {
        let cause = format!("it has over {MAX_ENTRIES} files; name the folder of one run");
        return Err(Error::Read { path: folder.into(), cause: io::Error::other(cause) });
    }
    found.finish(folder)
}

/// Those that Stormlog's own tracker has added to one of our directories.
pub(crate) fn beside_ours(folder: &Path, progress: &Arc<Progress>) -> Vec<SessionEntry> {
    let mut found = Found::new(progress);
    found.sink(folder, &json(&folder.join(MANIFEST)), |it| it["source"] != COLLECTOR);
    found.finish(folder).unwrap_or_default()
}

impl<'a> Found<'a> {
    fn new(progress: &'a Arc<Progress>) -> Self {
        Self { progress, theirs: BTreeMap::new(), ours: Vec::new(), excuse: None, entries: 0 }
    }

    fn folder(&mut self, folder: &Path, depth: u32) {
        if let Ok(ours) = list_sessions(folder) {
            return self.ours.extend(ours.into_iter().chain(beside_ours(folder, self.progress)));
        }
        let manifest = json(&folder.join(MANIFEST));
        if let Some(Bundle { file: (name, form), who, request }) = Bundle::of(folder, &manifest) {
            let id = who.session_id.clone();
            self.index(&folder.join(name), form, Some(who));
            let session = id.and_then(|id| self.theirs.get_mut(&id));
            return session.into_iter().for_each(|it| it.recording.requests.extend(request));
        }
        let listed = self.sink(folder, &manifest, |_| true);
        let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_ENTRIES + 1);
        let mut entries: Vec<_> = entries.collect();
        self.entries += entries.len();
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            if self.entries > MAX_ENTRIES {
                return;
            }
            if name.starts_with('.') || listed.contains(&name) || is_bookkeeping(&name) {
                continue;
            }
            if entry.file_type().is_ok_and(|it| it.is_dir()) && depth < MAX_DEPTH {
                self.folder(&path, depth + 1);
            } else if let Some(form) = Form::of(&path) {
                self.index(&path, form, None);
            }
        }
    }

    /// Takes the manifest's word on whose each segment is, which saves a pass over them. Gives the
    /// names of those segments.
    fn sink(
        &mut self,
        folder: &Path,
        manifest: &Value,
        is_wanted: impl Fn(&Value) -> bool,
    ) -> BTreeSet<String> {
        let list = |key: &str| manifest[key].as_array().into_iter().flatten();
        let sessions: BTreeMap<_, _> =
            list("sessions").filter_map(|it| Some((it["session_id"].as_str()?, it))).collect();
        let segments: BTreeMap<_, _> = (list("segments"))
            .filter_map(|it| it["filename"].as_str().zip(it["session_id"].as_str()))
            .collect();
        let mut listed = BTreeSet::new();
        for (name, id) in segments {
            let Some(session) = sessions.get(id).filter(|it| is_wanted(it)) else { continue };
            let file = folder.join(name);
            if name.contains('/') || !file.metadata().is_ok_and(|it| it.len() > 0) {
                continue;
            }
            listed.insert(name.into());
            let rank = session["rank"].as_u64().and_then(|it| it.try_into().ok());
            let recording = Recording {
                files: vec![(file, Form::Lines)],
                takes_unnamed: true,
                ranks: [rank.unwrap_or(0)].into(),
                job_id: session["job_id"].as_str().filter(|&it| it != "none").map(String::from),
                ..Recording::default()
            };
            let status = match session["status"].as_str() {
                Some("completed") => Status::Completed,
                Some("running") => Status::Running,
                _ => Status::Interrupted,
            };
            let (path, started_ns) =
                (folder.into(), session["started_at_ns"].as_u64().unwrap_or(0));
            self.add(id.into(), Candidate { path, started_ns, ended_ns: None, status, recording });
        }
        listed
    }

    /// Reads a file through, to learn its sessions and their order.
    fn index(&mut self, path: &Path, form: Form, who: Option<Who>) {
        let mut sessions = BTreeMap::<Option<String>, Candidate>::new();
        let mut has_memory = false;
        let mut each = |event: Event| {
            has_memory |= event.figures != Figures::default();
            let id = &event.who.session_id;
            if !sessions.contains_key(id) && sessions.len() < MAX_SESSIONS {
                let recording = Recording {
                    files: vec![(path.into(), form)],
                    is_shared: true,
                    takes_unnamed: id.is_none(),
                    who: who.clone(),
                    ..Recording::default()
                };
                let (path, started_ns, status) = (path.into(), event.at_ns, Status::Interrupted);
                let new = Candidate { path, started_ns, ended_ns: None, status, recording };
                sessions.insert(id.clone(), new);
            }
            sessions.get_mut(id).into_iter().for_each(|it| it.count(&event));
        };
        let warnings = Scan::new(path, who.clone(), self.progress, &mut each).run(form);
        // Any log has timestamps.
        if !has_memory {
            let why = || format!("{}: no event has a figure for memory", path.display());
            self.excuse.get_or_insert_with(|| warnings.into_iter().next().unwrap_or_else(why));
            return;
        }
        for (id, session) in sessions {
            // Stormlog makes one up from the path, which would change with each copy.
            let id = id.or_else(|| self.legacy_sink_of(path));
            self.add(id.unwrap_or_else(|| format!("legacy-{}", session.started_ns)), session);
        }
    }

    /// The id that an earlier segment in the same folder was given.
    fn legacy_sink_of(&self, path: &Path) -> Option<String> {
        let is_sibling = |it: &Path| is_segment(it) && it.parent() == path.parent();
        let mut legacy = self.theirs.iter().filter(|it| it.0.starts_with("legacy-"));
        let found = legacy.find(|it| is_sibling(path) && is_sibling(&it.1.recording.files[0].0));
        found.map(|it| it.0.clone())
    }

    /// A run is often in a sink, an export and a bundle at once, and the fullest of those is read.
    fn add(&mut self, id: String, mut new: Candidate) {
        let Some(mut old) = self.theirs.remove(&id) else {
            return drop(self.theirs.insert(id, new));
        };
        let [(old_file, old_form), (new_file, new_form)] =
            [&old, &new].map(|it| it.recording.files[0].clone());
        let is_sequel = is_segment(&old_file)
            && is_segment(&new_file)
            && old_file.parent() == new_file.parent();
        if is_sequel || old.recording.ranks.is_disjoint(&new.recording.ranks) {
            old.absorb(new, is_sequel);
        } else {
            let worth = |it: &Candidate, file, form| {
                let is_bundle = it.recording.who.is_some();
                (is_segment(file), !is_bundle, it.recording.events, std::cmp::Reverse(form))
            };
            if worth(&new, &new_file, new_form) > worth(&old, &old_file, old_form) {
                (old, new) = (new, old);
            }
            old.recording.requests.extend(new.recording.requests);
        }
        self.theirs.insert(id, old);
    }

    fn finish(self, path: &Path) -> Result<Vec<SessionEntry>, Error> {
        let mut sessions = self.ours;
        for (id, Candidate { path, started_ns, status, recording, .. }) in self.theirs {
            if sessions.iter().all(|it| it.id != id) {
                let recording = Some(Arc::new(recording));
                sessions.push(SessionEntry {
                    id,
                    path,
                    started_ns,
                    status,
                    owner: None,
                    recording,
                });
            }
        }
        sessions.sort_by(|a, b| (a.started_ns, &a.id).cmp(&(b.started_ns, &b.id)));
        match (sessions.is_empty(), self.excuse) {
            (false, _) => Ok(sessions),
            (true, Some(why)) => Err(Error::NoEvents { path: path.into(), why }),
            (true, None) => Err(Error::NothingToRead { path: path.into() }),
        }
    }
}

impl Candidate {
    fn count(&mut self, event: &Event) {
        let recording = &mut self.recording;
        recording.events += 1;
        // Threads write a little out of turn, which reading puts right.
        let is_late = |ended_ns: u64| event.at_ns + observer_model::SECOND_NS / 10 < ended_ns;
        recording.needs_sorting |= self.ended_ns.is_some_and(is_late);
        if recording.ranks.len() < MAX_RANKS {
            recording.ranks.insert(event.who.rank.map_or(0, |it| it.rank));
        }
        if recording.job_id.is_none() {
            recording.job_id.clone_from(&event.who.job_id);
        }
        self.started_ns = self.started_ns.min(event.at_ns);
        self.ended_ns = self.ended_ns.max(Some(event.at_ns));
        if matches!(event.news.as_deref(), Some(News::Stop)) {
            self.status = Status::Completed;
        }
    }

    fn absorb(&mut self, other: Self, is_sequel: bool) {
        let (mine, theirs) = (&mut self.recording, other.recording);
        let overlaps = self.ended_ns.is_some_and(|ended_ns| other.started_ns < ended_ns);
        mine.needs_sorting |= theirs.needs_sorting || overlaps || !is_sequel;
        mine.files.extend(theirs.files);
        mine.events += theirs.events;
        mine.is_shared |= theirs.is_shared;
        mine.ranks.extend(theirs.ranks);
        mine.requests.extend(theirs.requests);
        self.started_ns = self.started_ns.min(other.started_ns);
        self.ended_ns = self.ended_ns.max(other.ended_ns);
        if other.status == Status::Completed {
            self.status = other.status;
        }
    }
}

fn is_segment(path: &Path) -> bool {
    path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"segment-"))
}

fn is_bookkeeping(name: &str) -> bool {
    [MANIFEST, "rollups.json", "stormlog_attachments.json", "stormlog_run.json"].contains(&name)
}
