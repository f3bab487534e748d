//! What the janitor does inside a session's folder. The owner may have changed anything there, so
//! each step is bounded, goes by the names that we give, and leaves all else alone.

use std::io::Read;

use rustix::fs::Stat;
use serde_json::{Map, Value, json};

use super::account::{BASE_BYTES, LISTING_BYTES};
use super::books::{Entry, Part};
use crate::dir::Dir;
use crate::format::{BLOCK_BYTES, LOCK, REPORT, SPARE_STATUS, STATUS, SegmentName, on_disk};
use crate::stormlog::dump::DUMPS;
use crate::stormlog::{ATTACHMENTS, MANIFEST, Manifest, dump, segment_number};
use crate::{Limits, Status, sessions};

/// Several times what a session keeps.
const MAX_BUNDLES: usize = 64;
/// Ours is under 1 kB.
const MAX_STATUS_BYTES: u64 = 16 << 10;

/// Files that are made through it go to the folder's owner.
pub(super) fn open(parent: &Dir, id: &str) -> Option<Dir> {
    parent.child(id).and_then(Dir::for_its_owner).ok()
}

/// The journal's segments and Stormlog's, each in order.
fn segments(folder: &Dir) -> [Vec<String>; 2] {
    let (mut journal, mut events) = (Vec::new(), Vec::new());
    for name in sessions::names(folder).into_iter().flatten().flatten() {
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

fn bundles(dumps: &Dir) -> impl Iterator<Item = String> {
    let names = sessions::names(dumps).into_iter().flatten().flatten();
    names.filter(|name| name.starts_with(dump::PREFIX)).take(MAX_BUNDLES)
}

/// A hole takes no room, and room that was set aside past the end is not of our making.
fn size(stat: &Stat) -> u64 {
    on_disk((stat.st_size as u64).min((stat.st_blocks as u64).saturating_mul(512)))
}

/// Whether someone has removed everything in it that takes room.
pub(super) fn is_emptied(folder: &Dir) -> bool {
    let has = |name| folder.stat(name).is_some();
    !has(REPORT) && !has(DUMPS) && segments(folder).iter().all(Vec::is_empty)
}

/// What the files with our names take.
pub(super) fn measure(folder: &Dir) -> u64 {
    let size_of = |dir: &Dir, name: &str| dir.stat(name).as_ref().map_or(0, size);
    let mut sizes = vec![BASE_BYTES, size_of(folder, REPORT)];
    sizes.extend(segments(folder).iter().flatten().map(|it| size_of(folder, it) + LISTING_BYTES));
    if let Ok(dumps) = folder.child(DUMPS) {
        for bundle in bundles(&dumps).filter_map(|name| dumps.child(name).ok()) {
            sizes.extend(dump::FILES.map(|name| size_of(&bundle, name)));
            sizes.push(2 * BLOCK_BYTES);
        }
    }
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// An entry for a folder that the index lacks, if an agent made it. One of `run` has no manifest.
pub(super) fn describe(folder: &Dir, id: String, now_s: u64) -> Option<Entry> {
    let modified_s = folder.stat(MANIFEST)?.st_mtime.max(0) as u64;
    Some(Entry {
        id: id.into(),
        uid: folder.own_stat().ok()?.st_uid,
        bytes: measure(folder),
        ended_s: Some(modified_s.min(now_s)),
        oom: folder.child(DUMPS).is_ok(),
        stray: true,
    })
}

pub(super) fn remove_part(folder: &Dir, part: &Part) {
    match *part {
        Part::Journal(number) => {
            // In this order, the writer cannot seal it in between and so keep it.
            for sealed in [false, true] {
                folder.remove(&SegmentName { number, sealed }.file());
            }
        }
        Part::Events(ref name) => _ = folder.remove(name),
    }
}

/// Removes the oldest segments until `bytes` are free, and tells how many are. Removes none if the
/// last of either kind would have to go.
pub(super) fn trim(folder: &Dir, bytes: u64) -> Option<u64> {
    let mut older = Vec::new();
    for mut series in segments(folder) {
        series.pop();
        let mut time = (0, 0);
        for name in series {
            let Some(stat) = folder.stat(&name) else { continue };
            // Whatever the times say, a series loses its start first.
            time = time.max((stat.st_mtime, stat.st_mtime_nsec));
            // We write none that is larger, so the rest is not in the books.
            let ours = size(&stat).min(2 * Limits::default().segment_bytes);
            older.push((time, ours + LISTING_BYTES, name));
        }
    }
    older.sort_by_key(|&(time, ..)| time);
    let mut freed = 0_u64;
    let last = older.iter().position(|&(_, size, _)| {
        freed = freed.saturating_add(size);
        freed >= bytes
    })?;
    older[..=last].iter().for_each(|(.., name)| _ = folder.remove(name));
    mend(folder);
    Some(freed)
}

/// Removes the files that we write, and the folder if it has no others.
pub(super) fn remove(parent: &Dir, id: &str) {
    let Ok(folder) = parent.child(id) else { return };
    for name in [MANIFEST, ATTACHMENTS, REPORT, STATUS] {
        folder.remove(name);
        folder.remove(&format!("{name}.tmp"));
    }
    folder.remove(LOCK);
    segments(&folder).iter().flatten().for_each(|name| _ = folder.remove(name));
    if let Ok(dumps) = folder.child(DUMPS) {
        bundles(&dumps).for_each(|name| dump::remove(&dumps, &name));
        folder.remove_if_empty(DUMPS);
    }
    parent.remove_if_empty(id);
}

/// Makes an ended session's manifest agree with its files.
pub(super) fn mend(folder: &Dir) {
    Manifest::mend_private(folder, final_status(folder));
}

/// Ends a session whose agent was killed.
pub(super) fn repair(folder: &Dir) {
    // No one who holds it now is the session's writer.
    folder.remove(LOCK);
    folder.remove(SPARE_STATUS);
    let status = final_status(folder);
    let mut text = Vec::new();
    if folder
        .read_owners(STATUS)
        .and_then(|it| it.take(MAX_STATUS_BYTES).read_to_end(&mut text))
        .is_ok()
        && let Ok(mut beat) = serde_json::from_slice::<Map<String, Value>>(&text)
        && beat.insert("status".into(), json!(status)) == Some(json!(Status::Running))
    {
        let _ = folder.replace(STATUS, format!("{}\n", json!(beat)).as_bytes());
    }
    Manifest::mend_private(folder, status);
}

fn final_status(folder: &Dir) -> Status {
    match sessions::segments(folder).unwrap_or_default().last() {
        Some(last) if last.sealed => Status::Completed,
        _ => Status::Interrupted,
    }
}
