//! Holding a session against a workload's own count.

use serde_json::Value;

use super::process;

const MEMORY: [&str; 5] = ["allocations", "frees", "failed", "live_bytes", "peak_bytes"];

#[track_caller]
pub fn assert_totals(payload: &Value, tally: &Value) {
    let seen = process(payload, &tally["pid"]);
    for pool in ["device_memory", "pinned_memory"] {
        for key in MEMORY {
            assert_eq!(seen[pool][key], tally[pool][key], "{pool}.{key} of {seen:#}");
        }
    }
    for part in ["launches", "copies"] {
        for (key, truth) in tally[part].as_object().unwrap() {
            assert_eq!(seen[part][key], *truth, "{part}.{key} of {seen:#}");
        }
    }
    for (kind, truth) in tally["syncs"].as_object().unwrap() {
        assert_eq!(seen["syncs"][kind]["count"], *truth, "{kind} syncs");
    }
    for part in ["device_memory", "launches", "copies", "syncs"] {
        assert_eq!(seen[part]["exact"], true, "{part}");
    }
    assert_eq!(payload["coverage"]["lost_events"], 0);
}
