use std::time::Duration;

use observer_model::Body;

use super::*;
use crate::archive::quota::{DiskQuota, IndexEntry, MAX_SESSIONS, RetentionStep};

#[test]
fn tiny_sessions_count_in_blocks_and_an_older_oom_outlives_them() {
    let test = TestArchive::new(MIB);
    test.with_oom("oom");
    for number in 100..400 {
        test.healthy(&number.to_string());
    }
    test.wait_for_retention();

    let (mut ids, usage) = (test.ids(), test.archive.usage());
    assert_eq!((usage.sessions, usage.removed_sessions), (ids.len() as u64, 301 - usage.sessions));
    assert_eq!(ids.pop().unwrap(), "oom");
    let removals = test.archive.take_removals();
    assert!(
        removals.iter().any(|removal| removal.starts_with("removed the session 100,")),
        "{removals:?}"
    );
    assert!(ids.iter().map(|id| id.parse::<usize>().unwrap()).eq(400 - ids.len()..400));
    let taken = du(test.out.path());
    assert!((MIB * 3 / 4..=MIB).contains(&taken) && usage.bytes <= MIB, "{taken}, {usage:?}");
}

#[test]
fn a_flood_costs_neither_a_live_neighbour_nor_an_oom() {
    let test = TestArchive::new(MIB);
    test.with_oom("oom");
    test.healthy("healthy");
    let (quiet, loud) = (test.start("quiet"), test.start("loud"));
    flood(&quiet, 0..15_000);
    flood(&loud, 0..120_000);
    finish(loud, 0);
    test.wait_for_retention();
    assert!(du(test.out.path()) <= MIB);
    finish(quiet, 0);

    assert_eq!(test.ids(), ["loud", "oom", "quiet"]);
    assert!(!test.folder("quiet").join("000001.jsonl.zst.part").exists());
    assert_eq!(read(test.out.path(), "quiet").0.len(), 15_002);
    let (records, warnings) = read(test.out.path(), "loud");
    assert!(warnings[0].contains("were removed") && records.contains(&at(0, free(119_999).body)));
    assert!(records.iter().any(
        |record| matches!(&record.body, Body::Loss(loss) if loss.causes["records_expired"] > 0)
    ));
}

#[test]
fn old_ooms_give_way_to_a_live_session_up_to_half() {
    let test = TestArchive::new(MIB);
    for number in 10..40 {
        test.with_oom(&number.to_string());
    }
    let live = test.start("live");
    flood(&live, 0..100_000);
    test.wait_for_retention();
    assert!(du(&test.folder("live")) > MIB / 4);
    let ids = test.ids();
    assert!(ids.len() > 4 && ids.contains(&"39".into()), "{ids:?}");
}

#[test]
fn an_ended_session_loses_its_start_before_its_report() {
    let test = TestArchive::new(MIB);
    let writer = test.start("a");
    // Each second has an event of Stormlog's.
    for first in (0..500).step_by(50) {
        writer.push((first..first + 50).map(|second| process(second * 1000, 7)).collect());
        writer.dump(OomDump::default());
        wait_until(|| writer.queued() == 0);
    }
    finish(writer, 0);
    let segments = || json(&test.folder("a").join("manifest.json"))["segments"].take();
    let before = segments();
    test.squeeze();
    assert_eq!(segments().as_array().unwrap()[..], before.as_array().unwrap()[1..]);
    assert!(!test.folder("a").join("segment-000001.jsonl").exists());
    assert!(test.folder("a").join("report.json").exists());
}

#[test]
fn a_live_sessions_manifest_lists_what_is_left() {
    let test = TestArchive::new(MIB / 4);
    let writer = test.start("a");
    let first = test.folder("a").join("segment-000001.jsonl");
    let seconds = std::cell::Cell::new(0);
    wait_until(|| {
        let from = seconds.replace(seconds.get() + 2);
        writer.push(vec![process(from * 1000, 7), process(from * 1000 + 1000, 7)]);
        !first.exists()
    });
    let listed = || fs::read_to_string(test.folder("a").join("manifest.json")).unwrap();
    wait_until(|| {
        writer.push(vec![free(0)]);
        !listed().contains("segment-000001")
    });
}

#[test]
fn a_session_keeps_its_first_bundles_and_its_latest() {
    let test = TestArchive::new(64 * MIB);
    let writer = test.start("a");
    let bundle = |number| {
        test.folder("a").join(format!("oom_dumps/oom_dump_19700101T000000Z_0_cpu_{number}"))
    };
    for number in 1..=20 {
        writer.dump(OomDump::default());
        wait_until(|| bundle(number).exists());
    }
    finish(writer, 0);
    assert!((1..=20).filter(|&number| bundle(number).exists()).eq((1..=8).chain(13..=20)));
    assert!(test.archive.usage().bytes >= du(&test.folder("a")));
}

#[test]
fn age_takes_even_an_oom_and_no_live_session() {
    let test = TestArchive::new(MIB);
    test.with_oom("oom");
    let _live = test.start("live");
    wait_until(|| {
        test.archive.set_limits(StoreLimits { max_age: Duration::ZERO, ..limits(MIB) });
        !test.folder("oom").exists()
    });
    assert_eq!(test.ids(), ["live"]);
}

fn ended(id: usize, uid: u32, oom: bool) -> IndexEntry {
    IndexEntry {
        id: id.to_string().into(),
        uid,
        bytes: 1,
        ended_s: Some(id as u64),
        oom,
        unindexed: false,
    }
}

#[test]
fn the_number_of_sessions_is_bounded() {
    let entries = (0..=MAX_SESSIONS).map(|id| ended(id, 0, id < 5));
    let mut quota = DiskQuota::new(StoreLimits::default(), entries.collect());
    assert_eq!(quota.next_step(0), Some(RetentionStep::Remove { id: "5".into() }));
    quota.removed("5");
    assert_eq!(quota.next_step(0), None);
}

#[test]
fn one_users_many_sessions_push_out_their_own_first() {
    let entries = (0..=MAX_SESSIONS).map(|id| ended(id, u32::from(id > 9), false));
    let quota = DiskQuota::new(StoreLimits::default(), entries.collect());
    assert_eq!(quota.next_step(0), Some(RetentionStep::Remove { id: "10".into() }));
}

#[test]
fn one_users_ooms_push_out_their_own_first() {
    let entries = (0..5).map(|id| ended(id, u32::from(id > 0), true));
    let quota = DiskQuota::new(limits(4), entries.collect());
    assert_eq!(quota.next_step(0), Some(RetentionStep::Remove { id: "1".into() }));
}
