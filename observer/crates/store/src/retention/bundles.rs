//! Keeps a session's OOM bundles within their limits.

use std::io::Read;
use std::time::Duration;

use observer_formats::stormlog::MANIFEST;
use observer_formats::stormlog::oom_bundle::{DUMPS, FILES, session_id};
use observer_journal::folder::is_live;
use observer_journal::layout::SESSIONS;

use crate::dir::WritableDir;
use crate::limits::StoreLimits;
use crate::stats::WriterStats;
use crate::stormlog::oom_bundle;
use crate::stormlog::oom_bundle::KEPT_AT_EACH_END;

/// Bundles may take one part in this many of the session's size limit.
const BUNDLE_PARTS: u64 = 16;
/// The manifest of a bundle of ours is under 1 kB.
const MAX_MANIFEST_BYTES: u64 = 64 << 10;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StoredBundle {
    modified: Duration,
    /// Files that were written within one tick of the clock have the same time.
    number: Option<u32>,
    name: String,
    session_id: String,
    bytes: u64,
}

/// Removes the bundles of session `id` that are too many, and any of ours that have expired. Gives
/// the size of those that the session keeps. Its newest stays, however large.
pub(crate) fn prune(
    root: &WritableDir,
    id: &str,
    limits: &StoreLimits,
    stats: &WriterStats,
) -> u64 {
    let Ok(dumps) = root.child(DUMPS) else { return 0 };
    let remove = |bundle: &StoredBundle, why: &str| {
        oom_bundle::remove(&dumps, &bundle.name);
        stats.announce(format!("removed {}, {why}", dumps.path().join(&bundle.name).display()));
    };
    let names = dumps.names().unwrap_or_default().into_iter();
    let mut bundles: Vec<_> = names.filter_map(|name| describe(&dumps, name)).collect();
    bundles.sort();
    let is_anothers_and_live = |bundle: &StoredBundle| {
        let folder =
            root.readable().child(SESSIONS).and_then(|sessions| sessions.child(&bundle.session_id));
        bundle.session_id != id && folder.is_ok_and(|folder| is_live(&folder))
    };
    let has_expired = |bundle: &mut StoredBundle| {
        limits.has_expired(bundle.modified) && !is_anothers_and_live(bundle)
    };
    for bundle in bundles.extract_if(.., has_expired) {
        remove(&bundle, "which is older than --max-age");
    }
    bundles.retain(|bundle| bundle.session_id == id);

    let mut kept_bytes = 0_u64;
    for (place, bundle) in bundles.iter().enumerate().rev() {
        let (later, bytes) = (bundles.len() - 1 - place, kept_bytes.saturating_add(bundle.bytes));
        if place >= KEPT_AT_EACH_END && later >= KEPT_AT_EACH_END {
            remove(bundle, "since a session keeps only its first OOM bundles and its latest");
        } else if later > 0 && bytes > limits.max_bytes / BUNDLE_PARTS {
            remove(bundle, "to stay within --max-size");
        } else {
            kept_bytes = bytes;
        }
    }
    kept_bytes
}

/// `None` for anything but a bundle of ours.
fn describe(dumps: &WritableDir, name: String) -> Option<StoredBundle> {
    let folder = dumps.child(&name).ok()?;
    let mut text = Vec::new();
    folder.read(MANIFEST).ok()?.take(MAX_MANIFEST_BYTES).read_to_end(&mut text).ok()?;
    let (session_id, stat) = (session_id(&text)?, folder.stat(MANIFEST)?);
    let sizes = FILES.iter().filter_map(|file| Some(folder.stat(file)?.st_size as u64));
    Some(StoredBundle {
        modified: Duration::new(stat.st_mtime.max(0) as u64, stat.st_mtime_nsec as u32),
        number: name.rsplit('_').next().and_then(|number| number.parse().ok()),
        name,
        session_id,
        bytes: sizes.fold(0, u64::saturating_add),
    })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use observer_formats::stormlog::OomDump;
    use observer_journal::SessionStatus;

    use super::*;
    use crate::fixtures::*;

    fn numbers(out: &Path) -> Vec<u32> {
        let names = WritableDir::make(&out.join(DUMPS), None).unwrap().names().unwrap();
        let numbers = names.iter().filter_map(|name| name.rsplit('_').next()?.parse().ok());
        let mut numbers: Vec<_> = numbers.collect();
        numbers.sort_unstable();
        numbers
    }

    /// Writes a session with this many OOMs.
    fn dump(out: &Path, id: &str, limits: StoreLimits, count: u32) {
        let writer = create(out, id, limits);
        for number in 1..=count {
            writer.dump(OomDump { reason: "test", ..OomDump::default() });
            wait_until(|| out.join(DUMPS).exists() && numbers(out).last() >= Some(&number));
        }
        finish(writer, 1);
    }

    #[test]
    fn a_bundle_and_the_records_before_it_are_on_disk_while_the_session_runs() {
        let out = tempfile::tempdir().unwrap();
        let writer = create(out.path(), "a", StoreLimits::default());
        writer.push(vec![process(1, 7)]);
        writer.dump(OomDump { reason: "test", ..OomDump::default() });
        let bundle = "oom_dumps/oom_dump_19700101T000000Z_0_cpu_1";
        wait_until(|| out.path().join(bundle).join(MANIFEST).exists());
        assert!(FILES.iter().all(|file| out.path().join(bundle).join(file).is_file()));
        assert_eq!(session(out.path(), "a").status, SessionStatus::Running);
        assert_eq!(read(out.path(), "a").0, [start("a"), process(1, 7)]);
        let events = || std::fs::read_to_string(out.path().join("segment-000001.jsonl")).unwrap();
        wait_until(|| events().contains(&format!(r#""oom_dump_path":"{bundle}""#)));
    }

    #[test]
    fn a_session_keeps_its_first_bundles_and_its_latest() {
        let out = tempfile::tempdir().unwrap();
        dump(out.path(), "a", StoreLimits::default(), 20);
        assert_eq!(numbers(out.path()), Vec::from_iter((1..=8).chain(13..=20)));
    }

    #[test]
    fn a_small_session_keeps_its_newest_and_only_ours_expire_when_asked() {
        let out = tempfile::tempdir().unwrap();
        dump(out.path(), "a", StoreLimits { max_bytes: 32 << 10, ..StoreLimits::default() }, 3);
        assert_eq!(numbers(out.path()), [3]);
        let theirs = out.path().join(DUMPS).join("oom_dump_20260101T000000Z_5_cuda_9");
        std::fs::create_dir(&theirs).unwrap();
        std::fs::write(theirs.join(MANIFEST), r#"{"session_id": "a"}"#).unwrap();
        write(
            out.path(),
            "b",
            StoreLimits { max_bytes: 1 << 10, ..StoreLimits::default() },
            vec![],
        );
        assert_eq!(numbers(out.path()), [3, 9]);
        write(out.path(), "c", expiring_at_once(), vec![]);
        assert_eq!(numbers(out.path()), [9]);
    }

    #[test]
    fn a_link_in_place_of_the_folder_is_not_followed_and_costs_only_the_bundle() {
        let (out, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(other.path(), out.path().join(DUMPS)).unwrap();
        let writer = create(out.path(), "a", StoreLimits::default());
        writer.dump(OomDump { reason: "test", ..OomDump::default() });
        let closed = writer.close(vec![end(1)]);
        assert_eq!(closed.counters().causes["oom_bundles_dropped"], 1);
        closed.save(reports()).unwrap();
        assert!(tree(other.path()).is_empty());
        let events = std::fs::read_to_string(out.path().join("segment-000001.jsonl")).unwrap();
        assert!(events.contains(r#""oom_reason":"test""#), "{events}");
    }
}
