//! What an owner does in a session's folder costs only that session.

use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::*;

fn put(path: &Path, make: impl FnOnce(&Path)) {
    let _ = fs::remove_file(path);
    make(path);
}

fn fifo(path: &Path) {
    mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
}

/// Larger than the size limit, from the future, and with the look of an OOM.
fn inflate(folder: &Path) {
    fs::write(folder.join("000009.jsonl.zst"), vec![1; 2 * MIB as usize]).unwrap();
    let sparse = fs::File::create(folder.join("segment-000009.jsonl")).unwrap();
    sparse.set_len(1 << 40).unwrap();
    fs::create_dir_all(folder.join("oom_dumps/oom_dump_1")).unwrap();
    let future = SystemTime::now() + Duration::from_hours(1000);
    for path in tree(folder) {
        fs::File::open(path).unwrap().set_modified(future).unwrap();
    }
}

#[test]
fn sizes_times_marks_and_locks_change_no_order() {
    let test = TestArchive::new(MIB);
    for id in ["a", "b", "c"] {
        test.healthy(id);
    }
    let before = test.archive.usage().bytes;
    for id in ["a", "c"] {
        inflate(&test.folder(id));
    }
    let lock = fs::File::open(test.folder("a").join("lock")).unwrap();
    lock.lock().unwrap();
    let test = test.restart(|_| ());
    assert_eq!(test.archive.usage().bytes, before);
    test.archive.set_limits(limits(before / 2));
    test.wait_for_retention();
    assert_eq!(test.ids(), ["c"]);
}

#[test]
fn a_killed_session_counts_for_little_more_than_was_written() {
    let test = TestArchive::new(MIB);
    test.healthy("a");
    let test = super::restart::kill(test, "b", |_| (), inflate);
    test.wait_for_retention();
    assert_eq!(test.ids(), ["a", "b"]);
}

#[test]
fn links_and_fifos_lead_nowhere_and_other_files_stay() {
    let outside = tempfile::tempdir().unwrap();
    let [file, bundle] = ["file", "oom_dump_1/manifest.json"].map(|name| outside.path().join(name));
    fs::create_dir(bundle.parent().unwrap()).unwrap();
    for path in [&file, &bundle] {
        fs::write(path, "kept").unwrap();
    }
    let tamper = |folder: &Path| {
        put(&folder.join("oom_dumps"), |path| symlink(outside.path(), path).unwrap());
        for name in ["manifest.json.tmp", "status.json.tmp", "report.json", "000002.jsonl.zst"] {
            put(&folder.join(name), |path| symlink(&file, path).unwrap());
        }
        put(&folder.join("segment-000001.jsonl"), |path| fs::hard_link(&file, path).unwrap());
        for name in ["manifest.json", "lock"] {
            put(&folder.join(name), fifo);
        }
        fs::write(folder.join("notes.txt"), "mine").unwrap();
    };

    let test = TestArchive::new(MIB);
    let writer = test.start("live");
    tamper(&test.folder("live"));
    writer.dump(OomDump::default());
    finish(writer, 0);
    let test = super::restart::kill(test, "killed", |_| (), tamper);
    test.archive.set_limits(limits(1));
    test.wait_for_retention();

    assert!([file, bundle].iter().all(|path| fs::read(path).unwrap() == b"kept"));
    assert_eq!(tree(outside.path()).len(), 3);
    assert!(["live", "killed"].iter().all(|id| test.folder(id).join("notes.txt").exists()));
    assert_eq!((test.ids().len(), test.archive.usage().bytes), (0, 0));
}

#[test]
fn a_segment_that_is_kept_from_rolling_stops_growing() {
    let test = TestArchive::new(MIB);
    test.with_oom("oom");
    let writer = test.start("a");
    let next = test.folder("a").join("000002.jsonl.zst.part");
    fs::create_dir(&next).unwrap();
    flood(&writer, 0..100_000);
    assert!(du(&test.folder("a")) < MIB / 2 && writer.counters().causes["write_failed"] > 0);
    assert_eq!(test.ids(), ["a", "oom"]);

    fs::remove_dir(&next).unwrap();
    writer.push(vec![process(0, 7)]);
    wait_until(|| {
        writer.push(vec![free(0)]);
        read(test.out.path(), "a").0.contains(&process(0, 7))
    });
}

#[test]
fn a_forged_header_passes_neither_for_another_session_nor_for_the_newest() {
    let test = TestArchive::new(MIB);
    test.healthy("a");
    let header = serde_json::json!({
        "type": "segment", "format": "stormlog.observe.journal", "session_id": "b", "started_ns": u64::MAX,
    });
    let forged = zstd::encode_all(format!("{header}\n").as_bytes(), 1).unwrap();
    fs::write(test.folder("a").join("000001.jsonl.zst"), forged).unwrap();
    let tells_birth = test.folder("a").metadata().unwrap().created().is_ok();
    assert_eq!(session(test.out.path(), "a").started_ns < u64::MAX, tells_birth);
}
