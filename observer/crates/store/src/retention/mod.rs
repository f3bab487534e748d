//! Removes old files outside an archive. A session keeps itself within the size limit, and removes
//! other sessions only if the user gave a maximum age. Every removal is announced.

pub(crate) mod bundles;

use std::collections::BTreeSet;
use std::time::Duration;

use observer_formats::stormlog::SinkManifest;
use observer_journal::folder;
use observer_journal::layout::{LOCK, STATUS};
use observer_model::units::{bytes, count};

use crate::dir::WritableDir;
use crate::limits::StoreLimits;
use crate::session_folder;
use crate::stats::WriterStats;

/// A segment of a journal, or of Stormlog's events.
struct SegmentFile<'a> {
    dir: &'a WritableDir,
    name: String,
    modified: Duration,
    bytes: u64,
    /// Its number in the journal.
    number: Option<u32>,
    is_closed: bool,
}

/// The session whose writer is applying the limits.
pub(crate) struct OwnSession<'a> {
    pub id: &'a str,
    pub open_segment: u32,
    pub stats: &'a WriterStats,
}

/// Returns the numbers of our own journal's segments that went. The manifest still lists what was
/// removed.
pub(crate) fn prune(
    root: &WritableDir,
    parent: &WritableDir,
    manifest: &SinkManifest,
    own: &OwnSession,
    limits: &StoreLimits,
) -> Vec<u32> {
    if limits.is_age_given {
        expire_others(root, parent, manifest, own, limits);
    }
    let bundle_bytes = bundles::prune(root, own.id, limits, own.stats);
    let Ok(folder) = parent.child(own.id) else { return Vec::new() };
    let mut files = segment_files(root, &folder, manifest, own.id);
    let status_bytes = folder.stat(STATUS).map_or(0, |stat| stat.st_size as u64);
    let mut total = size(&files).saturating_add(bundle_bytes).saturating_add(status_bytes);
    // The two open segments will grow before we are here again.
    let room = limits.max_bytes - 2 * limits.segment_size();
    let limit = if total > room { "--max-size" } else { "--max-age" };
    files.retain(|file| {
        let goes = file.is_closed
            && file.number.is_none_or(|number| number < own.open_segment)
            && (total > room || limits.has_expired(file.modified))
            && file.dir.remove(&file.name);
        total = total.saturating_sub(if goes { file.bytes } else { 0 });
        goes
    });
    if !files.is_empty() {
        own.stats.announce(format!("removed {} of this session, for {limit}", oldest(&files)));
    }
    files.iter().filter_map(|file| file.number).collect()
}

/// Removes what is too old from sessions that have ended.
fn expire_others(
    root: &WritableDir,
    parent: &WritableDir,
    manifest: &SinkManifest,
    own: &OwnSession,
    limits: &StoreLimits,
) {
    // Only the agent removes its sessions, which are not in this manifest.
    let is_agents = folder::is_agents(&parent.readable());
    let listed: BTreeSet<_> =
        manifest.sessions.iter().map(|session| session.session_id.as_str()).collect();
    for id in folder::session_ids(&parent.readable()).unwrap_or_default() {
        let Ok(folder) = parent.child(&id) else { continue };
        // Every session has a lock file, so a folder without one is somebody else's.
        let is_ours = folder.stat(LOCK).is_some() && (!is_agents || listed.contains(id.as_str()));
        if !is_ours || id == own.id || folder::is_live(&folder.readable()) {
            continue;
        }
        let mut files = segment_files(root, &folder, manifest, &id);
        let is_all =
            files.iter().all(|file| file.number.is_none() || limits.has_expired(file.modified));
        files.retain(|file| {
            (is_all || limits.has_expired(file.modified)) && file.dir.remove(&file.name)
        });
        if files.is_empty() {
            continue;
        }
        if is_all {
            session_folder::remove(parent, &id);
        }
        let what = if is_all { "the session".into() } else { oldest(&files) + " of" };
        own.stats.announce(format!("removed {what} {}, for --max-age", folder.path().display()));
    }
}

/// A session's segments of both kinds, oldest first.
fn segment_files<'a>(
    root: &'a WritableDir,
    folder: &'a WritableDir,
    manifest: &SinkManifest,
    id: &str,
) -> Vec<SegmentFile<'a>> {
    let journal = folder::segments(&folder.readable()).unwrap_or_default().into_iter();
    let journal =
        journal.map(|segment| (folder, segment.file(), Some(segment.number), segment.sealed));
    let events = manifest
        .segments_of(id)
        .map(|segment| (root, segment.filename.clone(), None, segment.closed));
    let mut files = Vec::new();
    for (dir, name, number, is_closed) in journal.chain(events) {
        let Some(stat) = dir.stat(&name) else { continue };
        let modified = Duration::new(stat.st_mtime.max(0) as u64, stat.st_mtime_nsec as u32);
        files.push(SegmentFile {
            dir,
            name,
            modified,
            bytes: stat.st_size as u64,
            number,
            is_closed,
        });
    }
    files.sort_by_key(|file| (file.modified, file.number));
    files
}

fn size(files: &[SegmentFile]) -> u64 {
    files.iter().map(|file| file.bytes).fold(0, u64::saturating_add)
}

fn oldest(files: &[SegmentFile]) -> String {
    format!("the oldest {} ({})", bytes(size(files)), count(files.len() as u64, "segment"))
}

#[cfg(test)]
mod tests {
    use observer_journal::list_sessions;
    use observer_model::Body;

    use super::*;
    use crate::fixtures::*;
    use crate::session_folder::DERIVED;

    #[test]
    fn past_the_cap_the_newest_records_and_all_totals_remain() {
        let out = tempfile::tempdir().unwrap();
        let limits = StoreLimits { max_bytes: 300_000, ..StoreLimits::default() };
        let carried = [process(0, 7), memory(0, 7, 5, 9)];
        write(
            out.path(),
            "a",
            limits,
            carried.iter().cloned().chain((0..40_000).map(free)).collect(),
        );

        let files = tree(out.path()).into_iter().filter(|path| path.is_file());
        assert!(files.map(|path| path.metadata().unwrap().len()).sum::<u64>() <= limits.max_bytes);
        let (records, warnings) = read(out.path(), "a");
        assert_eq!((&records[0], &records[2..4]), (&start("a"), &carried[..]));
        assert!(warnings[0].contains("were removed"));
        let [gap, frees @ .., loss, _] = &records[4..] else { panic!("too few records") };
        let Body::Gap(gap) = &gap.body else { panic!("no gap in {gap:?}") };
        assert_eq!((gap.start_ns, gap.end_ns), (0, Some(frees[0].timestamp_ns)));
        let Body::Loss(loss) = &loss.body else { panic!("no loss in {loss:?}") };
        assert_eq!(frees.last(), Some(&free(39_999)));
        assert_eq!(frees.len() as u64 + loss.causes["records_expired"], 40_003);
    }

    #[test]
    fn only_ended_sessions_and_only_our_files_expire() {
        let out = tempfile::tempdir().unwrap();
        write(out.path(), "ended", StoreLimits::default(), vec![]);
        for name in DERIVED {
            std::fs::write(out.path().join("observe/ended").join(name), "").unwrap();
        }
        let _live = create(out.path(), "live", StoreLimits::default());
        let theirs = ["segment-000900.jsonl", "observe/ended/notes.txt", "observe/x/status.json"];
        std::fs::create_dir(out.path().join("observe/x")).unwrap();
        for name in theirs {
            std::fs::write(out.path().join(name), "").unwrap();
        }

        let writer = create(out.path(), "new", expiring_at_once());
        let announcements = writer.announcements();
        finish(writer, 0);
        let folder = out.path().join("observe/ended");
        assert_eq!(
            announcements(),
            [format!("removed the session {}, for --max-age", folder.display())]
        );
        let ids: Vec<_> =
            list_sessions(out.path()).unwrap().into_iter().map(|session| session.id).collect();
        assert_eq!(ids, ["live", "new"]);
        assert!(theirs.iter().all(|name| out.path().join(name).exists()));
        assert!(!out.path().join("segment-000001.jsonl").exists());
        assert_eq!(out.path().join("observe/ended").read_dir().unwrap().count(), 1);
        let manifest = json(&out.path().join("manifest.json"));
        for list in ["segments", "sessions"] {
            let listed = manifest[list].as_array().unwrap().iter().map(|item| &item["session_id"]);
            assert!(listed.eq(&["live", "new"]), "{manifest}");
        }
    }
}
