use super::*;
use crate::Status;

/// Leaves a session as a killed agent would, by putting back what was on disk while it lived.
pub(super) fn kill(
    bed: Bed,
    id: &str,
    live: impl FnOnce(&Writer),
    meanwhile: impl FnOnce(&Path),
) -> Bed {
    let writer = bed.start(id);
    live(&writer);
    let paths = tree(&bed.folder(id)).into_iter().chain([bed.folder("agent.index")]);
    let files: Vec<_> = paths.filter_map(|path| Some((fs::read(&path).ok()?, path))).collect();
    drop(writer);
    let bed = bed.restart(|sessions| {
        files.iter().for_each(|(contents, path)| fs::write(path, contents).unwrap());
        meanwhile(&sessions.join(id));
    });
    wait_until(|| bed.archive.0.shared.books().ended().all(|entry| entry.ended_s.is_some()));
    bed
}

#[test]
fn a_killed_session_is_interrupted_counted_and_protected() {
    let bed = Bed::new(MIB);
    let events = bed.folder("killed").join("segment-000001.jsonl");
    let live = |writer: &Writer| {
        flood(writer, 0..20_000);
        writer.dump(Dump { reason: "test", ..Dump::default() });
        wait_until(|| fs::read_to_string(&events).unwrap().contains("oom_reason"));
    };
    // A child of the dead agent's may still have the session's lock.
    let mut lock = None;
    let bed = kill(bed, "killed", live, |folder| {
        lock.insert(fs::File::open(folder.join("lock")).unwrap()).lock().unwrap();
    });

    assert_eq!(session(bed.out.path(), "killed").status, Status::Interrupted);
    assert_eq!(json(&bed.folder("killed").join("status.json"))["status"], "interrupted");
    let manifest = json(&bed.folder("killed").join("manifest.json"));
    assert_eq!(manifest["sessions"][0]["status"], "interrupted");
    assert_eq!(manifest["segments"][0]["event_count"], 2);
    assert!(bed.archive.usage().bytes >= du(&bed.folder("killed")));

    bed.healthy("newer");
    bed.squeeze();
    assert_eq!(bed.ids(), ["killed"]);
}

#[test]
fn the_order_outlives_a_restart_and_a_torn_line() {
    let bed = Bed::new(MIB);
    bed.with_oom("d");
    ["c", "a", "b"].iter().for_each(|id| bed.healthy(id));
    let bed = bed.restart(|sessions| {
        let index = sessions.join("agent.index");
        fs::write(&index, [&fs::read(&index).unwrap()[..], b"{\"id\":\"\xff"].concat()).unwrap();
    });
    bed.squeeze();
    assert_eq!(bed.ids(), ["a", "b", "d"]);
}

#[test]
fn sessions_that_the_index_lost_count_and_go_first() {
    let bed = Bed::new(MIB);
    bed.with_oom("a");
    bed.healthy("b");
    let bed = bed.restart(|sessions| fs::remove_file(sessions.join("agent.index")).unwrap());
    wait_until(|| bed.archive.usage().sessions == 2);
    assert!(bed.archive.usage().bytes >= du(&bed.folder("a")) + du(&bed.folder("b")));
    bed.healthy("c");
    for left in [&["a", "c"][..], &["c"]] {
        bed.squeeze();
        assert_eq!(bed.ids(), left);
    }
}

#[test]
fn a_session_that_someone_removed_stops_counting() {
    let bed = Bed::new(MIB);
    bed.healthy("a");
    let bed = bed.restart(|sessions| fs::remove_dir_all(sessions.join("a")).unwrap());
    wait_until(|| bed.archive.usage().bytes == 0);
}
