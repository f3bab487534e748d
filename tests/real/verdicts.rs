//! What limits llama.cpp's decoding, with too little memory for the model and with enough.

use serde_json::Value;

use crate::harness::*;
use crate::llama::cold_model;
use crate::{asset, real_bed};

/// Its progress lines, as phases.
const MARKS: &str = "--mark starting=load --mark warmup=warm-up --mark generation.run=decode";

/// Decodes for a few seconds at least, on a disk and a CPU of any speed.
fn bench(bed: &TestBed, marks: &str, within: impl Fn(Vec<String>) -> Vec<String>) -> Value {
    let mut bench = vec![asset("llama/bin/llama-bench"), "--model".into(), cold_model(bed).0];
    bench.extend("-p 0 -n 1 -r 100000 -t 1 --progress".split(' ').map(String::from));
    let job = Running::until(
        "llama-bench: benchmark 1/1: generation run 2/",
        &mut bed.runner(marks, &within(bench)),
    );
    // Inferred phases need a steady stretch that is long beside the start.
    std::thread::sleep(std::time::Duration::from_secs(6));
    job.signal(rustix::process::Signal::TERM);
    job.finish();
    bed.report()
}

fn phase<'a>(report: &'a Value, name: &str) -> &'a Value {
    let phases = &report["payload"]["phases"];
    let found = list(phases).iter().find(|phase| phase["name"] == name);
    found
        .inspect(|phase| eprintln!("{}: {}", phase["limit"], phase["why"]))
        .unwrap_or_else(|| panic!("{phases:#}"))
}

#[test]
fn decoding_in_a_cgroup_smaller_than_the_model_is_limited_by_ram() {
    for (marks, name) in [(MARKS, "decode"), ("", "steady")] {
        let cgroup = MemoryCgroup::new(&format!("stormlog-test-{}", std::process::id()), 220 << 20);
        let report = bench(&real_bed(), marks, |bench| cgroup.around(bench));
        let decode = phase(&report, name);
        assert_eq!(decode["limit"], "ram", "{decode:#}");
        assert!(decode["why"].as_str().unwrap().contains("/model.gguf"), "{decode:#}");
        assert_eq!(findings(&report, "disk_reads")[0]["severity"], "warning");
    }
}

#[test]
fn decoding_with_enough_memory_is_limited_by_the_cpu() {
    for (marks, name) in [(MARKS, "decode"), ("", "steady")] {
        let report = bench(&real_bed(), marks, |bench| bench);
        let decode = phase(&report, name);
        assert_eq!(decode["limit"], "cpu (one thread)", "{decode:#}");
        assert!(findings(&report, "disk_reads").is_empty(), "{:#}", report["findings"]);
    }
}
