use std::os::unix::fs::FileExt;
use std::path::Path;

use observer_journal::SessionStatus;
use proptest::prelude::*;

use super::*;
use crate::fixtures::*;

/// With `segment_bytes` of 1, each flush starts a new segment.
fn journal(folder: &Path, segment_bytes: u64) -> JournalWriter {
    let header = SegmentHeader::new("a".into(), 0);
    let limits = StoreLimits { segment_bytes, ..StoreLimits::default() };
    let dir = WritableDir::make(folder, None).unwrap();
    let mut journal = JournalWriter::create(dir, header, limits, false, Arc::default()).unwrap();
    journal.append(&start("a"));
    journal
}

fn any_record() -> impl Strategy<Value = Record> {
    (0..4, 0..1_000u64, 1..4u32).prop_map(|(kind, ms, pid)| match kind {
        0 => process(ms, pid),
        1 => memory(ms, pid, ms, ms),
        2 => exit(ms, pid),
        _ => free(ms),
    })
}

fn any_batches() -> impl Strategy<Value = Vec<Vec<Record>>> {
    prop::collection::vec(prop::collection::vec(any_record(), 0..12), 1..8)
}

proptest! {
    #![proptest_config(observer_model::testing::seeded(32))]

    #[test]
    fn each_record_is_read_once_however_segments_fall(batches in any_batches(), size in 1..600u64) {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = journal(folder.path(), size);
        for batch in &batches {
            for record in batch {
                journal.append(record);
            }
            journal.flush().unwrap();
        }
        journal.append(&end(1_000));
        journal.close(true).unwrap();
        let expected = [vec![start("a")], batches.concat(), vec![end(1_000)]].concat();
        prop_assert_eq!(read(folder.path(), "a"), (expected, vec![]));
    }
}

proptest! {
    #![proptest_config(observer_model::testing::seeded(3))]

    #[test]
    fn truncation_at_any_byte_keeps_every_whole_flush(batches in any_batches()) {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = journal(folder.path(), u64::MAX);
        // The file's length after each flush, and the records that it then held.
        let mut flushes = Vec::new();
        for batch in [vec![]].iter().chain(&batches) {
            for record in batch {
                journal.append(record);
            }
            journal.flush().unwrap();
            flushes.push((journal.segment.bytes, journal.segment.records as usize));
        }
        journal.close(true).unwrap();
        let all = [vec![start("a")], batches.concat()].concat();
        let entry = session(folder.path(), "a");
        for length in (0..journal.segment.bytes).rev() {
            journal.segment.file.set_len(length).unwrap();
            let mut records = Vec::new();
            let result = entry.read(|record| records.push(record));
            prop_assert_eq!(gaps(&records).len(), usize::from(result.is_ok()));
            let records = without_gaps(records);
            let flushed = flushes.iter().rfind(|flush| flush.0 <= length).map_or(0, |flush| flush.1);
            prop_assert!(records.len() >= flushed && all.starts_with(&records), "at {length}");
            match result {
                Ok(warnings) => prop_assert!(warnings[0].contains("cut short")),
                Err(_) => prop_assert!(records.is_empty()),
            }
        }
    }
}

#[test]
fn no_flipped_bit_changes_or_hides_a_record_unseen() {
    for is_sealed in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let (mut journal, mut all) = (journal(folder.path(), u64::MAX), vec![start("a")]);
        for ms in 1..=4 {
            all.push(if ms == 4 && is_sealed { end(ms) } else { memory(ms, 7, ms * 1234, 99) });
            journal.append(&all[ms as usize]);
            journal.flush().unwrap();
        }
        if is_sealed {
            journal.close(true).unwrap();
        }
        let (entry, file) = (session(folder.path(), "a"), &journal.segment.file);
        let mut kept_later_records = false;
        for (at, bit) in (0..journal.segment.bytes).flat_map(|at| (0..8).map(move |bit| (at, bit)))
        {
            let mut byte = [0];
            file.read_exact_at(&mut byte, at).unwrap();
            file.write_all_at(&[byte[0] ^ 1 << bit], at).unwrap();
            let mut records = Vec::new();
            let result = entry.read(|record| records.push(record));
            file.write_all_at(&byte, at).unwrap();

            let has_gap = !gaps(&records).is_empty();
            let records = without_gaps(records);
            assert!(records.iter().all(|record| all.contains(record)), "{at}.{bit}: {records:?}");
            let is_told = result.map_or(true, |warnings| has_gap && !warnings.is_empty());
            assert!(records == all || is_told, "{at}.{bit}: {records:?}");
            kept_later_records |= records != all && records.last() == all.last();
        }
        assert!(kept_later_records);
    }
}

#[test]
fn a_missing_segment_is_a_gap_and_the_next_one_makes_up_for_its_processes() {
    for (missing, expected) in [
        (2, vec![start("a"), start("a"), process(2, 7), free(3), end(4)]),
        (4, vec![start("a"), process(2, 7), free(1), free(3)]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let mut journal = journal(folder.path(), 1);
        for batch in [vec![], vec![process(2, 7), free(1)], vec![free(3)]] {
            for record in &batch {
                journal.append(record);
            }
            journal.flush().unwrap();
        }
        journal.append(&end(4));
        journal.close(true).unwrap();
        std::fs::remove_file(folder.path().join(format!("00000{missing}.jsonl.zst"))).unwrap();
        let (records, warnings) = read(folder.path(), "a");
        assert_eq!(Vec::from_iter(gaps(&records).iter().map(|gap| &gap.reason)), [Gap::MISSING]);
        assert!(warnings[0].contains("missing"), "{warnings:?}");
        assert_eq!(without_gaps(records), expected);
    }
}

#[test]
fn a_full_disk_drops_and_counts_and_then_repeats_the_carried_records() {
    let folder = tempfile::tempdir().unwrap();
    let mut journal = journal(folder.path(), u64::MAX);
    let full = File::options().write(true).open("/dev/full").unwrap();
    let file = mem::replace(&mut journal.segment.file, full);
    journal.append(&process(1, 7));
    assert!(journal.flush().unwrap_err().to_string().contains("free space"));
    for record in &[free(2), exit(3, 7)] {
        journal.append(record);
    }

    journal.segment.file = file;
    journal.flush().unwrap();
    journal.append(&free(4));
    journal.close(true).unwrap();
    let records = read(folder.path(), "a").0;
    let gap = gaps(&records)[0];
    assert_eq!((gap.start_ns, gap.end_ns, &*gap.reason), (2_000_000, Some(3_000_000), UNWRITTEN));
    assert_eq!(without_gaps(records), [start("a"), process(1, 7), exit(3, 7), free(4)]);
    assert_eq!(journal.stats.counters().causes["write_failed"], 2);
}

#[test]
fn a_failed_seal_is_tried_again() {
    let folder = tempfile::tempdir().unwrap();
    let mut journal = journal(folder.path(), 1);
    let sealed = folder.path().join("000001.jsonl.zst");
    std::fs::create_dir(&sealed).unwrap();
    assert!(journal.flush().is_err());
    std::fs::remove_dir(&sealed).unwrap();
    journal.flush().unwrap();
    assert!(sealed.is_file());
    assert_eq!(session(folder.path(), "a").status, SessionStatus::Interrupted);
}

#[test]
fn an_old_segment_is_sealed_only_if_it_holds_a_record() {
    let folder = tempfile::tempdir().unwrap();
    let mut journal = journal(folder.path(), u64::MAX);
    journal.limits.segment_age = std::time::Duration::ZERO;
    for _ in 0..3 {
        journal.flush().unwrap();
    }
    assert_eq!(journal.number(), 2);
}
