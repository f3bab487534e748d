//! `manifest.json` and `stormlog_attachments.json`, which all sessions of a directory share.

use std::fs::{File, TryLockError};
use std::io::{
    BufRead, BufReader, ErrorKind, Read, {self},
};
use std::time::{Duration, Instant};

use observer_model::SECOND_NS;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::COLLECTOR;
use super::event::push_line;
use crate::dir::Dir;
use crate::format::{LOCK, MAX_RECORD_BYTES, SESSIONS, is_session_id};
use crate::{Error, Status, sessions};

pub(crate) const MANIFEST: &str = "manifest.json";
const FORMAT: &str = "stormlog.append_only_telemetry_sink";
pub(crate) const ATTACHMENTS: &str = "stormlog_attachments.json";
const ATTACHMENT_KIND: &str = "stormlog_observe_journal";
/// Room for some 50,000 sessions.
const MAX_FILE_BYTES: u64 = 32 << 20;
/// Another observer holds the lock for milliseconds, unless it is stopped.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// Keys that we do not know are kept, as are the entries of Stormlog's own sessions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: String,
    #[serde(default)]
    pub sessions: Vec<Session>,
    pub segments: Vec<Segment>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Session {
    pub session_id: String,
    pub source: String,
    pub status: Value,
    pub ended_at_ns: Option<u64>,
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Segment {
    pub filename: String,
    pub session_id: Option<String>,
    pub event_count: u64,
    pub size_bytes: u64,
    pub closed: bool,
}

impl Manifest {
    /// Reads, changes and writes the manifest while no other observer does.
    pub(crate) fn edit<T>(
        root: &Dir,
        change: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let lock = lock(&root.make_child(SESSIONS)?)?;
        let result = Self::load(root).and_then(|before| {
            let mut manifest = before.clone();
            let result = change(&mut manifest)?;
            if manifest != before {
                manifest.save(root)?;
            }
            if !manifest.our_ids().eq(before.our_ids()) {
                manifest.save_attachments(root)?;
            }
            Ok(result)
        });
        let _ = lock.unlock();
        result
    }

    pub(super) fn empty() -> Self {
        Self { format: FORMAT.into(), ..Self::default() }
    }

    fn load(root: &Dir) -> Result<Self, Error> {
        match read_json::<Self>(root, MANIFEST)? {
            None => Ok(Self::empty()),
            Some(manifest) if manifest.format == FORMAT => Ok(manifest),
            Some(_) => Err(Error::ForeignFile { path: root.path().join(MANIFEST) }),
        }
    }

    pub(super) fn save(&self, root: &Dir) -> Result<(), Error> {
        let mut manifest = json!(self);
        manifest["schema_version"] = json!(2);
        let empty = self.sessions.is_empty() && self.segments.is_empty();
        write_json(root, MANIFEST, (!empty).then_some(&manifest))
    }

    /// Lists each session's folder, so that Stormlog's `query attachments` leads to the journal.
    fn save_attachments(&self, root: &Dir) -> Result<(), Error> {
        let file = read_json::<Map<_, _>>(root, ATTACHMENTS)?.unwrap_or_default();
        self.attach(root, file, |id| format!("{SESSIONS}/{id}"))
    }

    /// Writes `file` with our items anew. `path` leads from `root` to a session's folder.
    pub(super) fn attach(
        &self,
        root: &Dir,
        mut file: Map<String, Value>,
        path: fn(&str) -> String,
    ) -> Result<(), Error> {
        let mut items =
            file.get("attachments").and_then(Value::as_array).cloned().unwrap_or_default();
        items.retain(|item| item["kind"] != ATTACHMENT_KIND);
        items.extend(self.our_ids().map(|id| {
            json!({
                "title": "stormlog-observe journal and report",
                "kind": ATTACHMENT_KIND,
                "path": path(id),
                "session_id": id,
            })
        }));
        let empty = items.is_empty();
        file.insert("schema_version".into(), json!(1));
        file.insert("format".into(), json!("stormlog.attachments"));
        file.insert("attachments".into(), json!(items));
        write_json(root, ATTACHMENTS, (!empty).then_some(&json!(file)))
    }

    fn our_ids(&self) -> impl Iterator<Item = &String> {
        let ours = self.sessions.iter().filter(|session| session.source == COLLECTOR);
        ours.map(|session| &session.session_id)
    }

    /// The segments of one of our sessions. A name that we would not have given is not among them.
    pub fn segments_of(&self, id: &str) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(move |segment| segment.is_of(id))
    }

    /// A name that no listed segment has, and that is not among `names`.
    pub(super) fn next_segment_name(&self, names: &[String]) -> String {
        let names = names.iter().chain(self.segments.iter().map(|segment| &segment.filename));
        let last = names.filter_map(|name| segment_number(name)).max().unwrap_or(0);
        format!("segment-{:06}.jsonl", u64::from(last) + 1)
    }

    /// Makes the entries of our sessions agree with the disk: ends those whose writer died, with
    /// their true counts, and drops what is gone.
    pub(crate) fn repair(&mut self, root: &Dir, parent: &Dir) {
        let Self { sessions, segments, .. } = self;
        sessions.retain_mut(|session| {
            if session.source != COLLECTOR || !is_session_id(&session.session_id) {
                return true;
            }
            let id = &session.session_id;
            segments.retain(|segment| !segment.is_of(id) || root.stat(&segment.filename).is_some());
            let has_events = segments.iter().any(|segment| segment.is_of(id));
            // A folder may stay for the sake of other people's files, but its lock goes.
            let folder = parent.child(id).and_then(|folder| folder.read(LOCK).map(|_| folder));
            let status = match folder.and_then(|folder| sessions::status(&folder)) {
                Ok(status) => status,
                Err(cause) if cause.kind() == ErrorKind::NotFound && !has_events => return false,
                Err(cause) if cause.kind() == ErrorKind::NotFound => Status::Interrupted,
                Err(_) => return true,
            };
            if session.status == json!(Status::Running) && status != Status::Running {
                session.status = json!(status);
                for segment in segments.iter_mut().filter(|s| s.is_of(id) && !s.closed) {
                    session.ended_at_ns = session.ended_at_ns.max(segment.recount(root, u64::MAX));
                }
            }
            true
        });
    }
}

impl Segment {
    fn is_of(&self, id: &str) -> bool {
        self.session_id.as_deref() == Some(id) && segment_number(&self.filename).is_some()
    }

    /// Closes a segment that a crash left open, and tells when it was last written. A torn last
    /// line stays: Stormlog skips it.
    pub(super) fn recount(&mut self, root: &Dir, max_bytes: u64) -> Option<u64> {
        let stat = root.stat(&self.filename)?;
        let mut file = BufReader::new(root.read(&self.filename).ok()?.take(max_bytes));
        let mut line = Vec::new();
        (self.event_count, self.size_bytes, self.closed) = (0, stat.st_size as u64, true);
        while file.by_ref().take(MAX_RECORD_BYTES as u64).read_until(b'\n', &mut line).is_ok()
            && serde_json::from_slice::<IgnoredAny>(&line).is_ok()
        {
            self.event_count += 1;
            line.clear();
        }
        u64::try_from(stat.st_mtime).ok()?.checked_add(1)?.checked_mul(SECOND_NS)
    }
}

pub(crate) fn segment_number(name: &str) -> Option<u32> {
    name.strip_prefix("segment-")?.strip_suffix(".jsonl")?.parse().ok()
}

fn lock(parent: &Dir) -> Result<File, Error> {
    let file = parent.lock_file(LOCK)?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    // Any other failure means a file system without locks, where one observer works all the same.
    while let Err(TryLockError::WouldBlock) = file.try_lock() {
        if Instant::now() > deadline {
            return Err(parent.write_error(LOCK, io::Error::other("another process holds it")));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(file)
}

/// `None` for a file that is missing, or empty as a power cut can leave it.
fn read_json<T: DeserializeOwned>(root: &Dir, name: &str) -> Result<Option<T>, Error> {
    let foreign = || Error::ForeignFile { path: root.path().join(name) };
    let mut text = Vec::new();
    match root.read(name).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut text)) {
        Ok(0) => Ok(None),
        Ok(_) => serde_json::from_slice(&text).map(Some).map_err(|_| foreign()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(_) if root.stat(name).is_none() => Err(foreign()),
        Err(cause) => Err(root.write_error(name, cause)),
    }
}

/// Without contents, removes the file: Stormlog takes a manifest that lists nothing for an error.
pub(super) fn write_json(root: &Dir, name: &str, contents: Option<&Value>) -> Result<(), Error> {
    let Some(contents) = contents else {
        root.remove(name);
        return Ok(());
    };
    write_value(root, name, contents).map(drop)
}

/// Tells the file's length.
pub(super) fn write_value(root: &Dir, name: &str, contents: &Value) -> Result<u64, Error> {
    let mut text = String::new();
    push_line(contents, &mut text);
    root.replace(name, text.as_bytes()).map(|()| text.len() as u64)
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;

    use observer_host::Clock;

    use super::*;
    use crate::fixtures::*;
    use crate::{Limits, Writer};

    fn load(out: &Path) -> Manifest {
        Manifest::load(&Dir::open(out).unwrap()).unwrap()
    }

    #[test]
    fn observers_that_share_a_directory_all_get_true_counts() {
        let out = tempfile::tempdir().unwrap();
        let limits = Limits { segment_bytes: 1, ..Limits::default() };
        let records: Vec<_> = (0..5).map(|second| process(second * 1000, 7)).collect();
        std::thread::scope(|scope| {
            for id in ["a", "b", "c", "d"] {
                scope.spawn(|| write(out.path(), id, limits, records.clone()));
            }
        });
        let manifest = load(out.path());
        assert_eq!(manifest.sessions.iter().filter(|s| s.status == "completed").count(), 4);
        assert_eq!(manifest.segments.iter().map(|s| s.event_count).sum::<u64>(), 4 * 7);
        for segment in &manifest.segments {
            let text = std::fs::read_to_string(out.path().join(&segment.filename)).unwrap();
            assert_eq!(
                (text.lines().count() as u64, text.len() as u64, true),
                (segment.event_count, segment.size_bytes, segment.closed)
            );
        }
        assert_eq!(json(&out.path().join(ATTACHMENTS))["attachments"].as_array().unwrap().len(), 4);
    }

    #[test]
    fn the_next_writer_repairs_a_killed_session_and_spares_the_others() {
        let out = tempfile::tempdir().unwrap();
        drop(create(out.path(), "killed", Limits::default()));
        let _live = create(out.path(), "live", Limits::default());
        let path = out.path().join("segment-000001.jsonl");
        File::options().append(true).open(path).unwrap().write_all(b"{}\n{\"torn").unwrap();
        Manifest::edit(&Dir::open(out.path()).unwrap(), |manifest| {
            (manifest.sessions[0].status, manifest.segments[0].closed) = (json!("running"), false);
            manifest.sessions.push(Session { status: json!("running"), ..Session::default() });
            Ok(())
        })
        .unwrap();

        write(out.path(), "next", Limits::default(), vec![]);
        let manifest = load(out.path());
        let statuses: Vec<_> = manifest.sessions.iter().map(|session| &session.status).collect();
        assert_eq!(statuses, ["interrupted", "running", "running", "completed"]);
        assert_eq!((manifest.segments[0].event_count, manifest.segments[0].closed), (2, true));
    }

    #[test]
    fn another_programs_manifest_is_not_overwritten() {
        let out = tempfile::tempdir().unwrap();
        std::fs::write(out.path().join(MANIFEST), r#"{"name":"app"}"#).unwrap();
        let writer =
            Writer::create(out.path(), &start("a"), Clock::start(), Limits::default(), None);
        assert!(matches!(writer, Err(Error::ForeignFile { .. })));
        assert_eq!(json(&out.path().join(MANIFEST)), json!({"name": "app"}));
    }
}
