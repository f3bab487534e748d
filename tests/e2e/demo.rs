//! The workload of `cargo xtask demo`, in both its forms.

use std::fs;

use serde_json::Value;

use crate::harness::*;

const MIB: u64 = 1 << 20;

fn gpu_of(bytes: u64) -> TestBed {
    TestBed::new().with("SIMGPU_MEMORY", &bytes.to_string()).with("SIMGPU_DEVICES", "1")
}

/// Checks that it dies of its OOM and that only the leaking line is blamed. Gives the `oom` finding.
fn leaks_and_dies(bed: &TestBed, line: &str) -> Value {
    let output = bed.run("", &workload(line));
    assert_eq!(output.code, Some(12), "{output:?}");
    let report = bed.report();
    let only = |kind: &str| {
        let all = list(&report["findings"]).iter().zip(list(&report["payload"]["finding_details"]));
        let found: Vec<_> = all.filter(|(finding, _)| finding["kind"] == kind).collect();
        assert_eq!(found.len(), 1, "{kind} in {}", output.stderr);
        found[0]
    };
    let text = fs::read_to_string(source("workloads/demo.c")).unwrap();
    let line = 1 + text.lines().position(|line| line.ends_with("// LEAK")).unwrap();
    let [site] = list(&only("leak").1["sites"]) else { panic!("{}", output.stderr) };
    let place = site["place"].as_str().unwrap();
    assert!(place.ends_with(&format!("demo.c:{line} in log_output")), "{place}");
    // The simulated driver charges only allocations, and a reading may fall in the middle of one.
    let unexplained = &report["payload"]["processes"][0]["layers"][0]["unexplained_bytes"];
    assert!(number(unexplained) <= 96 * MIB, "{}", output.stderr);
    only("oom").0.clone()
}

#[test]
fn on_a_small_gpu_the_leak_is_traced_and_ends_the_job() {
    let oom = leaks_and_dies(&gpu_of(640 * MIB), "demo --until-full");
    assert_eq!(oom["metrics"]["requested_bytes"], 96 * MIB);
}

#[test]
fn on_a_gpu_that_others_may_use_it_fails_without_filling_it() {
    let bed = gpu_of(4096 * MIB);
    assert_eq!(leaks_and_dies(&bed, "demo")["metrics"]["requested_bytes"], 8192 * MIB);
    assert_eq!(bed.payload()["processes"][0]["device_memory"]["peak_bytes"], 660 * MIB);
}

#[test]
fn on_a_crowded_gpu_it_does_not_start() {
    let output = RunOutput::of(&mut gpu_of(1024 * MIB).command(&workload("demo")));
    assert!(output.code == Some(1) && output.stderr.contains("1024 MiB free"), "{output:?}");
}
