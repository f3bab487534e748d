use std::time::Duration;

use observer_model::Body;

use super::*;
use crate::archive::books::{Books, Entry, MAX_SESSIONS, Step};

#[test]
fn tiny_sessions_count_in_blocks_and_an_older_oom_outlives_them() {
    let bed = Bed::new(MIB);
    bed.with_oom("oom");
    (100..400).for_each(|number| bed.healthy(&number.to_string()));
    bed.settle();

    let (mut ids, usage) = (bed.ids(), bed.archive.usage());
    assert_eq!((usage.sessions, usage.removed_sessions), (ids.len() as u64, 301 - usage.sessions));
    assert_eq!(ids.pop().unwrap(), "oom");
    let removals = bed.archive.take_removals();
    assert!(removals.iter().any(|it| it.starts_with("removed the session 100,")), "{removals:?}");
    assert!(ids.iter().map(|id| id.parse::<usize>().unwrap()).eq(400 - ids.len()..400));
    let taken = du(bed.out.path());
    assert!((MIB * 3 / 4..=MIB).contains(&taken) && usage.bytes <= MIB, "{taken}, {usage:?}");
}

#[test]
fn a_flood_costs_neither_a_live_neighbour_nor_an_oom() {
    let bed = Bed::new(MIB);
    bed.with_oom("oom");
    bed.healthy("healthy");
    let (quiet, loud) = (bed.start("quiet"), bed.start("loud"));
    flood(&quiet, 0..15_000);
    flood(&loud, 0..120_000);
    finish(loud);
    bed.settle();
    assert!(du(bed.out.path()) <= MIB);
    finish(quiet);

    assert_eq!(bed.ids(), ["loud", "oom", "quiet"]);
    assert!(!bed.folder("quiet").join("000001.jsonl.zst.part").exists());
    assert_eq!(read(bed.out.path(), "quiet").0.len(), 15_002);
    let (records, warnings) = read(bed.out.path(), "loud");
    assert!(warnings[0].contains("were removed") && records.contains(&at(0, free(119_999).body)));
    assert!(
        records
            .iter()
            .any(|it| matches!(&it.body, Body::Loss(it) if it.causes["records_expired"] > 0))
    );
}

#[test]
fn old_ooms_give_way_to_a_live_session_up_to_half() {
    let bed = Bed::new(MIB);
    (10..40).for_each(|number| bed.with_oom(&number.to_string()));
    let live = bed.start("live");
    flood(&live, 0..100_000);
    bed.settle();
    assert!(du(&bed.folder("live")) > MIB / 4);
    let ids = bed.ids();
    assert!(ids.len() > 4 && ids.contains(&"39".into()), "{ids:?}");
}

#[test]
fn an_ended_session_loses_its_start_before_its_report() {
    let bed = Bed::new(MIB);
    let writer = bed.start("a");
    // Each second has an event of Stormlog's.
    for first in (0..500).step_by(50) {
        writer.push((first..first + 50).map(|second| process(second * 1000, 7)).collect());
        writer.dump(Dump::default());
        wait_until(|| writer.queued() == 0);
    }
    finish(writer);
    let segments = || json(&bed.folder("a").join("manifest.json"))["segments"].take();
    let before = segments();
    bed.squeeze();
    assert_eq!(segments().as_array().unwrap()[..], before.as_array().unwrap()[1..]);
    assert!(!bed.folder("a").join("segment-000001.jsonl").exists());
    assert!(bed.folder("a").join("report.json").exists());
}

#[test]
fn a_live_sessions_manifest_lists_what_is_left() {
    let bed = Bed::new(MIB / 4);
    let writer = bed.start("a");
    let first = bed.folder("a").join("segment-000001.jsonl");
    let seconds = std::cell::Cell::new(0);
    wait_until(|| {
        let from = seconds.replace(seconds.get() + 2);
        writer.push(vec![process(from * 1000, 7), process(from * 1000 + 1000, 7)]);
        !first.exists()
    });
    let listed = || fs::read_to_string(bed.folder("a").join("manifest.json")).unwrap();
    wait_until(|| {
        writer.push(vec![free(0)]);
        !listed().contains("segment-000001")
    });
}

#[test]
fn a_session_keeps_its_first_bundles_and_its_latest() {
    let bed = Bed::new(64 * MIB);
    let writer = bed.start("a");
    let bundle = |number| {
        bed.folder("a").join(format!("oom_dumps/oom_dump_19700101T000000Z_0_cpu_{number}"))
    };
    for number in 1..=20 {
        writer.dump(Dump::default());
        wait_until(|| bundle(number).exists());
    }
    finish(writer);
    assert!((1..=20).filter(|&number| bundle(number).exists()).eq((1..=8).chain(13..=20)));
    assert!(bed.archive.usage().bytes >= du(&bed.folder("a")));
}

#[test]
fn age_takes_even_an_oom_and_no_live_session() {
    let bed = Bed::new(MIB);
    bed.with_oom("oom");
    let _live = bed.start("live");
    wait_until(|| {
        bed.archive.set_limits(Limits { max_age: Duration::ZERO, ..limits(MIB) });
        !bed.folder("oom").exists()
    });
    assert_eq!(bed.ids(), ["live"]);
}

fn ended(id: usize, uid: u32, oom: bool) -> Entry {
    Entry { id: id.to_string().into(), uid, bytes: 1, ended_s: Some(id as u64), oom, stray: false }
}

#[test]
fn the_number_of_sessions_is_bounded() {
    let entries = (0..=MAX_SESSIONS).map(|id| ended(id, 0, id < 5));
    let mut books = Books::new(Limits::default(), entries.collect());
    assert_eq!(books.next_step(0), Some(Step::Remove { id: "5".into() }));
    books.removed("5");
    assert_eq!(books.next_step(0), None);
}

#[test]
fn one_users_many_sessions_push_out_their_own_first() {
    let entries = (0..=MAX_SESSIONS).map(|id| ended(id, u32::from(id > 9), false));
    let books = Books::new(Limits::default(), entries.collect());
    assert_eq!(books.next_step(0), Some(Step::Remove { id: "10".into() }));
}

#[test]
fn one_users_ooms_push_out_their_own_first() {
    let entries = (0..5).map(|id| ended(id, u32::from(id > 0), true));
    let books = Books::new(limits(4), entries.collect());
    assert_eq!(books.next_step(0), Some(Step::Remove { id: "1".into() }));
}
