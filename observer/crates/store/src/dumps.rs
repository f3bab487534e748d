//! Keeps a session's OOM bundles within their limits.

use std::io::Read;
use std::time::Duration;

use serde::Deserialize;

use super::Limits;
use super::dir::Dir;
use super::format::SESSIONS;
use super::sessions::is_live;
use super::stormlog::COLLECTOR;
use super::stormlog::dump::{
    DUMPS, FILES, MANIFEST, {self},
};
use super::tally::Tally;

/// A session keeps this many of its first bundles, which show the cause, and as many of its latest.
pub(super) const EACH_END: usize = 8;
/// They may take one part in this many of the session.
const PARTS: u64 = 16;
/// Ours are under 1 kB.
const MAX_MANIFEST_BYTES: u64 = 64 << 10;

#[derive(Deserialize)]
struct Manifest {
    collector: String,
    session_id: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Bundle {
    modified: Duration,
    /// Files that were written within one tick of the clock have the same time.
    number: Option<u32>,
    name: String,
    session_id: String,
    bytes: u64,
}

/// Removes the bundles of session `id` that are too many, and any of ours that have expired. Gives
/// the size of those that the session keeps. Its newest stays, however large.
pub(super) fn prune(root: &Dir, id: &str, limits: &Limits, tally: &Tally) -> u64 {
    let Ok(dumps) = root.child(DUMPS) else { return 0 };
    let remove = |bundle: &Bundle, why: &str| {
        dump::remove(&dumps, &bundle.name);
        tally.announce(format!("removed {}, {why}", dumps.path().join(&bundle.name).display()));
    };
    let names = dumps.names().unwrap_or_default().into_iter();
    let mut bundles: Vec<_> = names.filter_map(|name| describe(&dumps, name)).collect();
    bundles.sort();
    let is_anothers_and_live = |bundle: &Bundle| {
        let folder = root.child(SESSIONS).and_then(|it| it.child(&bundle.session_id));
        bundle.session_id != id && folder.is_ok_and(|it| is_live(&it))
    };
    let has_expired =
        |it: &mut Bundle| limits.has_expired(it.modified) && !is_anothers_and_live(it);
    for bundle in bundles.extract_if(.., has_expired) {
        remove(&bundle, "which is older than --max-age");
    }
    bundles.retain(|it| it.session_id == id);

    let mut kept_bytes = 0_u64;
    for (place, bundle) in bundles.iter().enumerate().rev() {
        let (later, bytes) = (bundles.len() - 1 - place, kept_bytes.saturating_add(bundle.bytes));
        if place >= EACH_END && later >= EACH_END {
            remove(bundle, "since a session keeps only its first OOM bundles and its latest");
        } else if later > 0 && bytes > limits.max_bytes / PARTS {
            remove(bundle, "to stay within --max-size");
        } else {
            kept_bytes = bytes;
        }
    }
    kept_bytes
}

/// `None` for anything but a bundle of ours.
fn describe(dumps: &Dir, name: String) -> Option<Bundle> {
    let folder = dumps.child(&name).ok()?;
    let mut text = Vec::new();
    folder.read(MANIFEST).ok()?.take(MAX_MANIFEST_BYTES).read_to_end(&mut text).ok()?;
    let Manifest { collector, session_id } = serde_json::from_slice(&text).ok()?;
    let stat = folder.stat(MANIFEST).filter(|_| collector == COLLECTOR)?;
    let sizes = FILES.iter().filter_map(|file| Some(folder.stat(file)?.st_size as u64));
    Some(Bundle {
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

    use super::*;
    use crate::fixtures::*;
    use crate::{Dump, Status};

    fn numbers(out: &Path) -> Vec<u32> {
        let names = Dir::open(&out.join(DUMPS)).unwrap().names().unwrap();
        let numbers = names.iter().filter_map(|name| name.rsplit('_').next()?.parse().ok());
        let mut numbers: Vec<_> = numbers.collect();
        numbers.sort_unstable();
        numbers
    }

    /// Writes a session with this many OOMs.
    fn dump(out: &Path, id: &str, limits: Limits, count: u32) {
        let writer = create(out, id, limits);
        for number in 1..=count {
            writer.dump(Dump { reason: "test", ..Dump::default() });
            wait_until(|| out.join(DUMPS).exists() && numbers(out).last() >= Some(&number));
        }
        writer.finish(vec![end(1)], |_| "{}".into()).unwrap();
    }

    #[test]
    fn a_bundle_and_the_records_before_it_are_on_disk_while_the_session_runs() {
        let out = tempfile::tempdir().unwrap();
        let writer = create(out.path(), "a", Limits::default());
        writer.push(vec![process(1, 7)]);
        writer.dump(Dump { reason: "test", ..Dump::default() });
        let bundle = "oom_dumps/oom_dump_19700101T000000Z_0_cpu_1";
        wait_until(|| out.path().join(bundle).join(MANIFEST).exists());
        assert!(FILES.iter().all(|file| out.path().join(bundle).join(file).is_file()));
        assert_eq!(session(out.path(), "a").status, Status::Running);
        assert_eq!(read(out.path(), "a").0, [start("a"), process(1, 7)]);
        let events = || std::fs::read_to_string(out.path().join("segment-000001.jsonl")).unwrap();
        wait_until(|| events().contains(&format!(r#""oom_dump_path":"{bundle}""#)));
    }

    #[test]
    fn a_session_keeps_its_first_bundles_and_its_latest() {
        let out = tempfile::tempdir().unwrap();
        dump(out.path(), "a", Limits::default(), 20);
        assert_eq!(numbers(out.path()), Vec::from_iter((1..=8).chain(13..=20)));
    }

    #[test]
    fn a_small_session_keeps_its_newest_and_only_ours_expire_when_asked() {
        let out = tempfile::tempdir().unwrap();
        dump(out.path(), "a", Limits { max_bytes: 32 << 10, ..Limits::default() }, 3);
        assert_eq!(numbers(out.path()), [3]);
        let theirs = out.path().join(DUMPS).join("oom_dump_20260101T000000Z_5_cuda_9");
        std::fs::create_dir(&theirs).unwrap();
        std::fs::write(theirs.join(MANIFEST), r#"{"session_id": "a"}"#).unwrap();
        write(out.path(), "b", Limits { max_bytes: 1 << 10, ..Limits::default() }, vec![]);
        assert_eq!(numbers(out.path()), [3, 9]);
        write(out.path(), "c", expiring_at_once(), vec![]);
        assert_eq!(numbers(out.path()), [9]);
    }

    #[test]
    fn a_link_in_place_of_the_folder_is_not_followed_and_costs_only_the_bundle() {
        let (out, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(other.path(), out.path().join(DUMPS)).unwrap();
        let writer = create(out.path(), "a", Limits::default());
        writer.dump(Dump { reason: "test", ..Dump::default() });
        writer
            .finish(vec![end(1)], |it| it.causes["oom_bundles_dropped"].to_string().as_str().into())
            .unwrap();
        assert!(tree(other.path()).is_empty());
        assert_eq!(json(&out.path().join("observe/a/report.json")), 1);
        let events = std::fs::read_to_string(out.path().join("segment-000001.jsonl")).unwrap();
        assert!(events.contains(r#""oom_reason":"test""#), "{events}");
    }
}
