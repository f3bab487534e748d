//! Journals that were cut short, or that a later version wrote.

use std::fs;

use crate::harness::*;

#[test]
fn a_journal_cut_anywhere_gives_its_whole_records_or_names_the_cause() {
    let bed = Bed::new();
    let words = script(&["repeat 2", "alloc a 1M", "ready", "end"]);
    let mut job = Running::until("ready", &mut bed.runner("", &words));
    bed.wait_for_record("memory", |it| it["device"]["allocations"] == 1);
    job.step();
    job.finish().ok();
    let [segment] = &bed.segments()[..] else { panic!("not one segment") };
    let whole = fs::read(segment).unwrap();

    let mut random = fastrand::Rng::with_seed(3);
    let mut cuts: Vec<_> = (0..40).map(|_| random.usize(..whole.len())).collect();
    cuts.extend([0, 1, 5, whole.len() - 1]);
    cuts.sort();
    let mut allocations = Vec::new();
    for cut in cuts {
        fs::write(segment, &whole[..cut]).unwrap();
        let ran = Ran::of(&mut bed.observer("analyze --json"));
        assert!(
            ran.stderr.contains("cut short") && ran.stderr.lines().count() == 1,
            "{cut}: {ran:?}"
        );
        if bed.records("session_start").is_empty() {
            assert_eq!(ran.code, Some(5), "{cut}: {ran:?}");
            continue;
        }
        let payload = ran.ok().json()["payload"].take();
        let seen = payload["processes"][0]["device_memory"]["allocations"].as_u64().unwrap_or(0);
        let last = bed.records("memory").pop().map_or(0, |it| number(&it["device"]["allocations"]));
        assert_eq!(seen, last, "{cut}");
        allocations.push(seen);
    }
    assert!(allocations.is_sorted() && allocations.last() >= Some(&1), "{allocations:?}");
}

/// Records a session, and changes the text of its journal.
fn edited(from: &str, to: &str) -> Bed {
    let bed = Bed::new();
    bed.run("", &script(&["alloc a 1M", "launch 2"])).ok();
    let segment = &bed.segments()[0];
    let text = String::from_utf8(zstd::decode_all(&*fs::read(segment).unwrap()).unwrap()).unwrap();
    assert!(text.contains(from));
    fs::write(segment, zstd::encode_all(text.replacen(from, to, 1).as_bytes(), 1).unwrap())
        .unwrap();
    bed
}

#[test]
fn a_newer_format_version_is_refused_by_name() {
    let ran = Ran::of(&mut edited(r#""version":1"#, r#""version":2"#).observer("analyze"));
    assert_eq!((ran.code, ran.stderr.lines().count(), &*ran.stdout), (Some(5), 1, ""));
    assert!(ran.stderr.contains("journal format 2") && ran.stderr.contains("upgrade"), "{ran:?}");
}

#[test]
fn a_newer_record_type_costs_only_its_records() {
    let bed = edited(r#""type":"allocation""#, r#""type":"tensor""#);
    let ran = Ran::of(&mut bed.observer("analyze --json")).ok();
    assert!(ran.stderr.contains(r#""tensor""#), "{ran:?}");
    assert_eq!(ran.json()["payload"]["processes"][0]["launches"]["count"], 2);
}
