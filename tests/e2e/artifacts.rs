//! What a session leaves on disk.

use std::fs;

use serde_json::Value;

use crate::harness::*;

#[test]
fn the_journal_has_every_allocation_in_order_and_ends_with_the_report() {
    let bed = TestBed::new();
    bed.run("", &script(&["alloc a 1M", "alloc b 2M pinned", "free a"])).ok();
    let (allocations, frees) = (bed.records("allocation"), bed.records("free"));
    let described: Vec<_> = allocations
        .iter()
        .map(|allocation| (allocation["kind"].as_str().unwrap(), number(&allocation["bytes"])))
        .collect();
    assert_eq!(described, [("plain", 1 << 20), ("pinned", 2 << 20)]);
    assert_eq!(frees[0]["address"], allocations[0]["address"]);
    let [start, exit, end] =
        ["session_start", "exit", "session_end"].map(|kind| bed.records(kind).remove(0));
    assert!(
        [&start, &allocations[0], &frees[0], &exit, &end]
            .map(|record| number(&record["timestamp_ns"]))
            .is_sorted()
    );

    let written: Value =
        serde_json::from_slice(&fs::read(bed.session().join("report.json")).unwrap()).unwrap();
    assert_eq!(written["payload"], bed.payload());
}

/// Each output directory in `tests/sessions` was written by a release, and must open whole in every later one.
#[test]
fn sessions_of_every_format_version_still_open() {
    let entries = fs::read_dir(source("sessions")).unwrap().map(|entry| entry.unwrap().path());
    let folders: Vec<_> = entries.filter(|path| path.join("manifest.json").exists()).collect();
    assert!(!folders.is_empty());
    for folder in folders {
        let output = RunOutput::of(TestBed::new().observer("analyze --json").arg(&folder));
        assert_eq!(output.stderr, "");
        let report =
            files_under(&folder).into_iter().find(|path| path.ends_with("report.json")).unwrap();
        let then: Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
        assert!(then["payload"].is_object(), "{then}");
        assert_contains(&output.json()["payload"], &then["payload"], "payload");
    }
}

/// Later versions may add keys, measure what was not measured, and reword a sentence.
fn assert_contains(now: &Value, then: &Value, path: &str) {
    match then {
        Value::Null => {}
        Value::Object(keys) => {
            for (key, field) in keys {
                if !["why", "next_step", "notes"].contains(&key.as_str()) {
                    assert_contains(&now[key], field, &format!("{path}.{key}"));
                }
            }
        }
        Value::Array(items) => {
            for (index, element) in items.iter().enumerate() {
                assert_contains(&now[index], element, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(now, then, "{path}"),
    }
}
