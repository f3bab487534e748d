//! What the retention worker does inside a session's folder. The owner may have changed anything
//! there, so each step is bounded, goes by the names that we give, and leaves all else alone.

use std::io::Read;

use observer_formats::stormlog::oom_bundle::{DUMPS, FILES, PREFIX};
use observer_formats::stormlog::{ATTACHMENTS, MANIFEST, segment_number};
use observer_journal::SessionStatus;
use observer_journal::folder::names;
use observer_journal::layout::{LOCK, REPORT, STATUS, SegmentName};
use rustix::fs::Stat;
use serde_json::{Map, Value, json};

use super::quota::{IndexEntry, SegmentId};
use crate::dir::WritableDir;
use crate::heartbeat::SPARE_STATUS;
use crate::limits::{BLOCK_BYTES, StoreLimits, on_disk};
use crate::stormlog::{oom_bundle, private};

/// What every session takes: a block each for the folder, the manifest, the attachments and both
/// status files, and one for its entries in the index and in the folder above.
pub(super) const BASE_BYTES: u64 = 6 * BLOCK_BYTES;
/// What a segment's name takes in its folder and in the manifest.
pub(super) const LISTING_BYTES: u64 = 256;
/// Several times what a session keeps.
const MAX_BUNDLES: usize = 64;
/// Our `status.json` is under 1 kB.
const MAX_STATUS_BYTES: u64 = 16 << 10;

/// Files that are made through it go to the folder's owner.
pub(super) fn open(parent: &WritableDir, id: &str) -> Option<WritableDir> {
    parent.child(id).and_then(WritableDir::for_its_owner).ok()
}

/// The journal's segments and Stormlog's, each in order.
fn segments(folder: &WritableDir) -> [Vec<String>; 2] {
    let (mut journal, mut events) = (Vec::new(), Vec::new());
    for name in names(&folder.readable()).into_iter().flatten().flatten() {
        if let Some(segment) = SegmentName::parse(&name) {
            journal.push((segment.number, name));
        } else if let Some(number) = segment_number(&name) {
            events.push((number, name));
        }
    }
    [journal, events].map(|mut series| {
        series.sort();
        series.into_iter().map(|(_, name)| name).collect()
    })
}

fn bundles(dumps: &WritableDir) -> impl Iterator<Item = String> {
    let names = names(&dumps.readable()).into_iter().flatten().flatten();
    names.filter(|name| name.starts_with(PREFIX)).take(MAX_BUNDLES)
}

/// A hole takes no room, and room that was set aside past the end is not of our making.
fn size(stat: &Stat) -> u64 {
    on_disk((stat.st_size as u64).min((stat.st_blocks as u64).saturating_mul(512)))
}

/// Whether someone has removed everything in it that takes room.
pub(super) fn is_emptied(folder: &WritableDir) -> bool {
    let has = |name| folder.stat(name).is_some();
    !has(REPORT) && !has(DUMPS) && segments(folder).iter().all(Vec::is_empty)
}

/// What the files with our names take.
pub(super) fn measure(folder: &WritableDir) -> u64 {
    let size_of = |dir: &WritableDir, name: &str| dir.stat(name).as_ref().map_or(0, size);
    let mut sizes = vec![BASE_BYTES, size_of(folder, REPORT)];
    sizes.extend(
        segments(folder).iter().flatten().map(|segment| size_of(folder, segment) + LISTING_BYTES),
    );
    if let Ok(dumps) = folder.child(DUMPS) {
        for bundle in bundles(&dumps).filter_map(|name| dumps.child(name).ok()) {
            sizes.extend(FILES.map(|name| size_of(&bundle, name)));
            sizes.push(2 * BLOCK_BYTES);
        }
    }
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// An entry for a folder that the index lacks, if an agent made it. A folder that `run` made has
/// no manifest.
pub(super) fn describe(folder: &WritableDir, id: String, now_s: u64) -> Option<IndexEntry> {
    let modified_s = folder.stat(MANIFEST)?.st_mtime.max(0) as u64;
    Some(IndexEntry {
        id: id.into(),
        uid: folder.own_stat().ok()?.st_uid,
        bytes: measure(folder),
        ended_s: Some(modified_s.min(now_s)),
        oom: folder.child(DUMPS).is_ok(),
        unindexed: true,
    })
}

pub(super) fn remove_segment(folder: &WritableDir, id: &SegmentId) {
    match *id {
        SegmentId::Journal(number) => {
            // In this order, the writer cannot seal it in between and so keep it.
            for sealed in [false, true] {
                folder.remove(&SegmentName { number, sealed }.file());
            }
        }
        SegmentId::Events(ref name) => _ = folder.remove(name),
    }
}

/// Removes the oldest segments until `bytes` are free, and tells how many are. Removes none if the
/// last of either kind would have to go.
pub(super) fn trim(folder: &WritableDir, bytes: u64) -> Option<u64> {
    let mut older = Vec::new();
    for mut series in segments(folder) {
        series.pop();
        let mut time = (0, 0);
        for name in series {
            let Some(stat) = folder.stat(&name) else { continue };
            // Whatever the times say, a series loses its start first.
            time = time.max((stat.st_mtime, stat.st_mtime_nsec));
            // We write none that is larger, so the rest is not in the quota.
            let ours = size(&stat).min(2 * StoreLimits::default().segment_bytes);
            older.push((time, ours + LISTING_BYTES, name));
        }
    }
    older.sort_by_key(|&(time, ..)| time);
    let mut freed = 0_u64;
    let last = older.iter().position(|&(_, size, _)| {
        freed = freed.saturating_add(size);
        freed >= bytes
    })?;
    for (.., name) in &older[..=last] {
        folder.remove(name);
    }
    update_manifest(folder);
    Some(freed)
}

/// Removes the files that we write, and the folder if it has no others.
pub(super) fn remove(parent: &WritableDir, id: &str) {
    let Ok(folder) = parent.child(id) else { return };
    for name in [MANIFEST, ATTACHMENTS, REPORT, STATUS] {
        folder.remove(name);
        folder.remove(&format!("{name}.tmp"));
    }
    folder.remove(LOCK);
    for name in segments(&folder).iter().flatten() {
        folder.remove(name);
    }
    if let Ok(dumps) = folder.child(DUMPS) {
        for name in bundles(&dumps) {
            oom_bundle::remove(&dumps, &name);
        }
        folder.remove_if_empty(DUMPS);
    }
    parent.remove_if_empty(id);
}

/// Makes an ended session's manifest agree with its files.
pub(super) fn update_manifest(folder: &WritableDir) {
    private::repair(folder, final_status(folder));
}

/// Ends a session whose agent was killed.
pub(super) fn repair(folder: &WritableDir) {
    // Whoever holds the lock now is not the session's writer.
    folder.remove(LOCK);
    folder.remove(SPARE_STATUS);
    let status = final_status(folder);
    let mut text = Vec::new();
    if folder
        .read_owners(STATUS)
        .and_then(|file| file.take(MAX_STATUS_BYTES).read_to_end(&mut text))
        .is_ok()
        && let Ok(mut keys) = serde_json::from_slice::<Map<String, Value>>(&text)
        && keys.insert("status".into(), json!(status)) == Some(json!(SessionStatus::Running))
    {
        let _ = folder.replace(STATUS, format!("{}\n", json!(keys)).as_bytes());
    }
    private::repair(folder, status);
}

fn final_status(folder: &WritableDir) -> SessionStatus {
    match observer_journal::folder::segments(&folder.readable()).unwrap_or_default().last() {
        Some(last) if last.sealed => SessionStatus::Completed,
        _ => SessionStatus::Interrupted,
    }
}
