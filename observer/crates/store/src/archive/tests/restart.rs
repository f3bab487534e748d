use observer_journal::SessionStatus;

use super::*;

/// Leaves a session as a killed agent would, by putting back what was on disk while it lived.
pub(super) fn kill(
    test: TestArchive,
    id: &str,
    live: impl FnOnce(&SessionWriter),
    meanwhile: impl FnOnce(&Path),
) -> TestArchive {
    let writer = test.start(id);
    live(&writer);
    let paths = tree(&test.folder(id)).into_iter().chain([test.folder("agent.index")]);
    let files: Vec<_> = paths.filter_map(|path| Some((fs::read(&path).ok()?, path))).collect();
    drop(writer);
    let test = test.restart(|sessions| {
        for (contents, path) in &files {
            fs::write(path, contents).unwrap();
        }
        meanwhile(&sessions.join(id));
    });
    wait_until(|| test.archive.0.state.quota().ended().all(|entry| entry.ended_s.is_some()));
    test
}

#[test]
fn a_killed_session_is_interrupted_counted_and_protected() {
    let test = TestArchive::new(MIB);
    let events = test.folder("killed").join("segment-000001.jsonl");
    let live = |writer: &SessionWriter| {
        flood(writer, 0..20_000);
        writer.dump(OomDump { reason: "test", ..OomDump::default() });
        wait_until(|| fs::read_to_string(&events).unwrap().contains("oom_reason"));
    };
    // A child of the dead agent's may still have the session's lock.
    let mut lock = None;
    let test = kill(test, "killed", live, |folder| {
        lock.insert(fs::File::open(folder.join("lock")).unwrap()).lock().unwrap();
    });

    assert_eq!(session(test.out.path(), "killed").status, SessionStatus::Interrupted);
    assert_eq!(json(&test.folder("killed").join("status.json"))["status"], "interrupted");
    let manifest = json(&test.folder("killed").join("manifest.json"));
    assert_eq!(manifest["sessions"][0]["status"], "interrupted");
    assert_eq!(manifest["segments"][0]["event_count"], 2);
    assert!(test.archive.usage().bytes >= du(&test.folder("killed")));

    test.healthy("newer");
    test.squeeze();
    assert_eq!(test.ids(), ["killed"]);
}

#[test]
fn the_order_outlives_a_restart_and_a_torn_line() {
    let test = TestArchive::new(MIB);
    test.with_oom("d");
    for id in ["c", "a", "b"] {
        test.healthy(id);
    }
    let test = test.restart(|sessions| {
        let index = sessions.join("agent.index");
        fs::write(&index, [&fs::read(&index).unwrap()[..], b"{\"id\":\"\xff"].concat()).unwrap();
    });
    test.squeeze();
    assert_eq!(test.ids(), ["a", "b", "d"]);
}

#[test]
fn sessions_that_the_index_lost_count_and_go_first() {
    let test = TestArchive::new(MIB);
    test.with_oom("a");
    test.healthy("b");
    let test = test.restart(|sessions| fs::remove_file(sessions.join("agent.index")).unwrap());
    wait_until(|| test.archive.usage().sessions == 2);
    assert!(test.archive.usage().bytes >= du(&test.folder("a")) + du(&test.folder("b")));
    test.healthy("c");
    for left in [&["a", "c"][..], &["c"]] {
        test.squeeze();
        assert_eq!(test.ids(), left);
    }
}

#[test]
fn a_session_that_someone_removed_stops_counting() {
    let test = TestArchive::new(MIB);
    test.healthy("a");
    let test = test.restart(|sessions| fs::remove_dir_all(sessions.join("a")).unwrap());
    wait_until(|| test.archive.usage().bytes == 0);
}
