//! Faults and disk reads of llama.cpp on a real model, against the kernel's own accounting.

use std::fs::{self, File};

use serde_json::Value;

use crate::harness::*;
use crate::{asset, real_bed};

const TOLERANCE: f64 = 0.02;

/// The path and size of a model that is not in the page cache.
pub fn cold_model(bed: &TestBed) -> (String, u64) {
    // A copy, since pages that another process has mapped cannot be evicted.
    let model = bed.path("model.gguf");
    let model_bytes = fs::copy(asset("model/smollm2.gguf"), &model).unwrap();
    File::open(&model).unwrap().sync_all().unwrap();
    RunOutput::of(&mut bed.command(&script(&[&format!("evict {model}")]))).ok();
    (model, model_bytes)
}

/// Benchmarks a model that is not in the page cache. Gives what was seen, and the model's size.
fn check(within: impl FnOnce(Vec<String>) -> Vec<String>) -> (Value, u64) {
    let bed = real_bed();
    let (model, model_bytes) = cold_model(&bed);
    let mut bench = vec![asset("llama/bin/llama-bench"), "--model".into(), model];
    bench.extend("-p 0 -n 2 -r 1 -t 1 --no-warmup".split(' ').map(String::from));
    let parent = vec![asset("stormlog/bin/python"), source("real/rusage.py")];
    let truth = bed.run("", &[parent, within(bench)].concat()).ok().json();
    let seen = process(&bed.payload(), &truth["pid"]).clone();

    let sum =
        |part: &str, key: &str| list(&seen[part]).iter().map(|entry| number(&entry[key])).sum();
    let figures: [(&str, u64, &str); 5] = [
        ("minor faults", number(&seen["faults"]["minor"]), "minor"),
        ("major faults", number(&seen["faults"]["major"]), "major"),
        ("bytes read", number(&seen["disk"]["read_bytes"]), "read_bytes"),
        // These two come from tracepoints alone, and not from the counters that wait4 reads.
        ("major faults by file", sum("fault_files", "major_faults"), "major"),
        ("bytes read by disk", sum("disks", "read_bytes"), "read_bytes"),
    ];
    for (what, ours, key) in figures {
        eprintln!("{what}: {ours}, and {} by the kernel", truth[key]);
    }
    for (_, ours, key) in figures {
        assert_near(ours, number(&truth[key]), TOLERANCE);
    }
    assert!(number(&truth["read_bytes"]) >= model_bytes, "the model was still in the page cache");
    (seen, model_bytes)
}

/// Readahead can keep ahead of the whole load, so the model need not take any major fault.
#[test]
fn a_cold_start_is_within_two_percent_of_the_kernel() {
    check(|bench| bench);
}

#[test]
fn a_model_that_does_not_fit_its_cgroup_is_seen_read_again_and_again() {
    let cgroup = MemoryCgroup::new(&format!("stormlog-test-{}", std::process::id()), 220 << 20);
    let (seen, model_bytes) = check(|bench| cgroup.around(bench));
    assert!(number(&seen["disk"]["read_bytes"]) > model_bytes * 3 / 2, "{seen:#}");
    let is_model = |file: &Value| file["path"].as_str().unwrap().ends_with("/model.gguf");
    assert!(list(&seen["fault_files"]).iter().any(is_model), "{seen:#}");
    assert!(number(&seen["waits"]["reclaim"]["count"]) > 0, "{seen:#}");
}
