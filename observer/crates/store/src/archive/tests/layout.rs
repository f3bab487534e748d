use std::os::unix::fs::PermissionsExt;

use observer_journal::SessionStatus;

use super::*;
use crate::{FileOwner, WriteError};

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o777
}

#[test]
fn all_of_a_session_is_in_its_owners_folder() {
    let temp = tempfile::tempdir().unwrap();
    let out = temp.path().join("new/out");
    let archive = Archive::open(&out, StoreLimits::default()).unwrap();
    assert!(archive.warnings().is_empty());
    let uid = Some(rustix::process::geteuid().as_raw()).filter(|&uid| uid != 0).unwrap_or(4242);
    let owner = FileOwner { uid, gid: rustix::process::getegid().as_raw() };
    let writer =
        SessionWriter::create_in(&archive, &start("a"), Clock::start(), Some(owner), owner.uid)
            .unwrap();
    writer.dump(OomDump { reason: "test", ..OomDump::default() });
    finish(writer, 0);

    let folder = out.join("observe/a");
    for path in tree(temp.path()) {
        match path.strip_prefix(temp.path()).unwrap().to_str().unwrap() {
            "new" | "new/out" | "new/out/observe" => assert_eq!(mode(&path), 0o755),
            "new/out/observe/agent.lock" | "new/out/observe/agent.index" => {
                assert_eq!(mode(&path), 0o600)
            }
            _ => {
                assert!(path.starts_with(&folder), "{path:?}");
                assert_eq!((path.metadata().unwrap().uid(), mode(&path) & 0o077), (uid, 0));
            }
        }
    }
    assert_eq!(json(&folder.join("manifest.json"))["sessions"][0]["status"], "completed");
    assert_eq!(json(&folder.join("stormlog_attachments.json"))["attachments"][0]["path"], ".");
    for dir in [&out, &folder] {
        assert_eq!(session(dir, "a").status, SessionStatus::Completed);
        assert_eq!(read(dir, "a"), (vec![start("a"), end(0)], vec![]));
    }
}

#[test]
fn a_directory_that_was_there_keeps_its_mode_and_gets_a_warning() {
    let out = tempfile::tempdir().unwrap();
    fs::set_permissions(out.path(), fs::Permissions::from_mode(0o770)).unwrap();
    let warnings = Archive::open(out.path(), StoreLimits::default()).unwrap().warnings().join("\n");
    assert_eq!(mode(out.path()), 0o770);
    assert!(warnings.contains("another user can write"), "{warnings}");
    assert_eq!(warnings.contains("chmod go+rx"), rustix::process::geteuid().is_root());
}

#[test]
fn a_second_archive_is_refused_until_the_first_is_gone() {
    let test = TestArchive::new(MIB);
    assert!(matches!(Archive::open(test.out.path(), limits(MIB)), Err(WriteError::Taken { .. })));
    test.restart(|_| ()).healthy("a");
}

#[test]
fn a_session_id_cannot_be_a_path_or_be_used_twice() {
    let test = TestArchive::new(MIB);
    test.healthy("a");
    for id in ["../b", "", "a", "agent.index"] {
        assert!(
            SessionWriter::create_in(&test.archive, &start(id), Clock::start(), None, 0).is_err()
        );
    }
    assert_eq!((test.archive.usage().sessions, read(test.out.path(), "a").0.len()), (1, 2));
}

#[test]
fn a_quiet_session_is_flushed_and_has_a_heartbeat() {
    let test = TestArchive::new(MIB);
    let writers = ["a", "b"].map(|id| (id, test.start(id)));
    for pid in 1..3 {
        for (id, writer) in &writers {
            let heartbeat = || fs::read(test.folder(id).join("status.json")).unwrap();
            let before = heartbeat();
            writer.push(vec![process(1, pid)]);
            wait_until(|| {
                read(test.out.path(), id).0.contains(&process(1, pid)) && heartbeat() != before
            });
        }
    }
}

#[test]
fn a_discarded_session_leaves_nothing() {
    let test = TestArchive::new(MIB);
    test.start("a").discard();
    let usage = test.archive.usage();
    assert_eq!((test.folder("a").exists(), usage.sessions, usage.bytes), (false, 0, 0));
}

#[test]
fn run_and_the_agent_each_give_up_only_their_own() {
    let test = TestArchive::new(MIB);
    let out = test.out.path().to_owned();
    write(&out, "run1", StoreLimits::default(), vec![]);
    test.healthy("agent");
    write(&out, "run2", expiring_at_once(), vec![]);
    assert_eq!(["run1", "agent"].map(|id| test.folder(id).exists()), [false, true]);

    let test = test.restart(|_| ());
    test.archive.set_limits(limits(1));
    wait_until(|| !test.folder("agent").exists());
    assert_eq!(read(&out, "run2").0, [start("run2"), end(0)]);
    assert_eq!(json(&out.join("manifest.json"))["sessions"][0]["session_id"], "run2");
}

#[test]
fn a_directory_that_was_emptied_is_made_again() {
    let test = TestArchive::new(MIB);
    test.healthy("a");
    fs::remove_dir_all(test.folder("")).unwrap();
    test.with_oom("b");
    assert_eq!((test.ids(), test.archive.usage().sessions), (vec!["b".into()], 1));
    assert!(fs::read_to_string(test.folder("agent.index")).unwrap().contains(r#""oom":true"#));
}
