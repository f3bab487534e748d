//! `manifest.json` and `stormlog_attachments.json`, which all sessions of a directory share.

use std::fs::{File, TryLockError};
use std::io;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::time::{Duration, Instant};

use observer_formats::stormlog::{ATTACHMENTS, MANIFEST, ManifestSegment, SinkManifest};
use observer_journal::format::MAX_RECORD_BYTES;
use observer_journal::layout::{LOCK, SESSIONS, is_session_id};
use observer_journal::{SessionStatus, folder};
use observer_model::SECOND_NS;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;

use crate::dir::WritableDir;
use crate::error::WriteError;

/// Room for some 50,000 sessions.
const MAX_FILE_BYTES: u64 = 32 << 20;
/// Another observer holds the lock for milliseconds, unless it is stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Reads, changes and writes the manifest while no other observer does.
pub(crate) fn edit<T>(
    root: &WritableDir,
    change: impl FnOnce(&mut SinkManifest) -> Result<T, WriteError>,
) -> Result<T, WriteError> {
    let lock = lock(&root.make_child(SESSIONS)?)?;
    let result = load(root).and_then(|before| {
        let mut manifest = before.clone();
        let result = change(&mut manifest)?;
        if manifest != before {
            save(root, MANIFEST, manifest.text())?;
        }
        if !manifest.our_ids().eq(before.our_ids()) {
            let old = read_json(root, ATTACHMENTS)?.unwrap_or_default();
            save(root, ATTACHMENTS, manifest.attachments(old, |id| format!("{SESSIONS}/{id}")))?;
        }
        Ok(result)
    });
    let _ = lock.unlock();
    result
}

fn load(root: &WritableDir) -> Result<SinkManifest, WriteError> {
    let manifest: SinkManifest = read_json(root, MANIFEST)?.unwrap_or_default();
    if !manifest.is_stormlogs() {
        return Err(WriteError::ForeignFile { path: root.path().join(MANIFEST) });
    }
    Ok(manifest)
}

/// Replaces a file, or removes it if there is no text.
pub(super) fn save(root: &WritableDir, name: &str, text: Option<String>) -> Result<(), WriteError> {
    let Some(text) = text else {
        root.remove(name);
        return Ok(());
    };
    root.replace(name, text.as_bytes())
}

/// Makes the entries of our sessions agree with the disk. It ends those whose writer died, with
/// their true counts, and drops what is gone. `parent` is the folder of all sessions.
pub(crate) fn repair(manifest: &mut SinkManifest, root: &WritableDir, parent: &WritableDir) {
    let SinkManifest { sessions, segments, .. } = manifest;
    sessions.retain_mut(|session| {
        if !session.is_ours() || !is_session_id(&session.session_id) {
            return true;
        }
        let id = &session.session_id;
        segments.retain(|segment| !segment.is_of(id) || root.stat(&segment.filename).is_some());
        let has_events = segments.iter().any(|segment| segment.is_of(id));
        // A removed session's folder stays if it has other people's files, but its lock file goes.
        let folder =
            parent.readable().child(id).and_then(|folder| folder.read(LOCK).map(|_| folder));
        let status = match folder.and_then(|folder| folder::status(&folder)) {
            Ok(status) => status,
            Err(cause) if cause.kind() == ErrorKind::NotFound && !has_events => return false,
            Err(cause) if cause.kind() == ErrorKind::NotFound => SessionStatus::Interrupted,
            Err(_) => return true,
        };
        if session.status == json!(SessionStatus::Running) && status != SessionStatus::Running {
            session.status = json!(status);
            for segment in
                segments.iter_mut().filter(|segment| segment.is_of(id) && !segment.closed)
            {
                session.ended_at_ns = session.ended_at_ns.max(recount(segment, root, u64::MAX));
            }
        }
        true
    });
}

/// Closes a segment that a crash left open, and returns when it was last written. A last line that
/// is cut short stays, since Stormlog skips it.
pub(super) fn recount(
    segment: &mut ManifestSegment,
    root: &WritableDir,
    max_bytes: u64,
) -> Option<u64> {
    let stat = root.stat(&segment.filename)?;
    let mut file = BufReader::new(root.read(&segment.filename).ok()?.take(max_bytes));
    let mut line = Vec::new();
    (segment.event_count, segment.size_bytes, segment.closed) = (0, stat.st_size as u64, true);
    while file.by_ref().take(MAX_RECORD_BYTES as u64).read_until(b'\n', &mut line).is_ok()
        && serde_json::from_slice::<IgnoredAny>(&line).is_ok()
    {
        segment.event_count += 1;
        line.clear();
    }
    u64::try_from(stat.st_mtime).ok()?.checked_add(1)?.checked_mul(SECOND_NS)
}

fn lock(parent: &WritableDir) -> Result<File, WriteError> {
    let file = parent.lock_file(LOCK)?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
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
fn read_json<T: DeserializeOwned>(root: &WritableDir, name: &str) -> Result<Option<T>, WriteError> {
    let foreign = || WriteError::ForeignFile { path: root.path().join(name) };
    let mut text = Vec::new();
    match root.read(name).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut text)) {
        Ok(0) => Ok(None),
        Ok(_) => serde_json::from_slice(&text).map(Some).map_err(|_| foreign()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(_) if root.stat(name).is_none() => Err(foreign()),
        Err(cause) => Err(root.write_error(name, cause)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::path::Path;

    use observer_formats::stormlog::ManifestSession;
    use observer_host::Clock;

    use super::*;
    use crate::fixtures::*;
    use crate::{SessionWriter, StoreLimits};

    fn load(out: &Path) -> SinkManifest {
        super::load(&WritableDir::make(out, None).unwrap()).unwrap()
    }

    #[test]
    fn observers_that_share_a_directory_all_get_true_counts() {
        let out = tempfile::tempdir().unwrap();
        let limits = StoreLimits { segment_bytes: 1, ..StoreLimits::default() };
        let records: Vec<_> = (0..5).map(|second| process(second * 1000, 7)).collect();
        std::thread::scope(|scope| {
            for id in ["a", "b", "c", "d"] {
                scope.spawn(|| write(out.path(), id, limits, records.clone()));
            }
        });
        let manifest = load(out.path());
        assert_eq!(
            manifest.sessions.iter().filter(|session| session.status == "completed").count(),
            4
        );
        assert_eq!(manifest.segments.iter().map(|segment| segment.event_count).sum::<u64>(), 4 * 7);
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
        drop(create(out.path(), "killed", StoreLimits::default()));
        let _live = create(out.path(), "live", StoreLimits::default());
        let path = out.path().join("segment-000001.jsonl");
        File::options().append(true).open(path).unwrap().write_all(b"{}\n{\"torn").unwrap();
        edit(&WritableDir::make(out.path(), None).unwrap(), |manifest| {
            (manifest.sessions[0].status, manifest.segments[0].closed) = (json!("running"), false);
            manifest
                .sessions
                .push(ManifestSession { status: json!("running"), ..ManifestSession::default() });
            Ok(())
        })
        .unwrap();

        write(out.path(), "next", StoreLimits::default(), vec![]);
        let manifest = load(out.path());
        let statuses: Vec<_> = manifest.sessions.iter().map(|session| &session.status).collect();
        assert_eq!(statuses, ["interrupted", "running", "running", "completed"]);
        assert_eq!((manifest.segments[0].event_count, manifest.segments[0].closed), (2, true));
    }

    #[test]
    fn another_programs_manifest_is_not_overwritten() {
        let out = tempfile::tempdir().unwrap();
        std::fs::write(out.path().join(MANIFEST), r#"{"name":"app"}"#).unwrap();
        let writer = SessionWriter::create(
            out.path(),
            &start("a"),
            Clock::start(),
            StoreLimits::default(),
            None,
        );
        assert!(matches!(writer, Err(WriteError::ForeignFile { .. })));
        assert_eq!(json(&out.path().join(MANIFEST)), json!({"name": "app"}));
    }
}
