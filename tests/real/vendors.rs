//! Probes on the vendors' own libraries. With no GPU every call fails, but its arguments are real.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::{Value, json};

use crate::asset;
use crate::harness::*;

const DRIVER_595: &str = "libcuda-595/libcuda.so.1";
const DRIVER_575: &str = "libcuda-575/libcuda.so.1";
const RUNTIMES: [&str; 2] = ["cudart-12/libcudart.so.12", "cudart-13/libcudart.so.13"];
const HIP: &str = "hip/lib/libamdhip64.so.6";
const THREADS: u64 = 4;
const ROUNDS: u64 = 100;

/// A bed whose loader looks in the folders of these libraries.
fn bed_with(libraries: &[&str]) -> TestBed {
    let folder =
        |library: &&str| Path::new(&asset(library)).parent().unwrap().display().to_string();
    TestBed::new()
        .with("LD_LIBRARY_PATH", &libraries.iter().map(folder).collect::<Vec<_>>().join(":"))
}

fn calls(flags: &str, library: &str) -> Vec<String> {
    let line = format!("vendor-calls --threads {THREADS} --rounds {ROUNDS}{flags}");
    [workload(&line), vec![asset(library)]].concat()
}

/// Holds the session against the workload's tally, and gives the one library that was probed.
#[track_caller]
fn assert_exact(bed: &TestBed, output: RunOutput, api: &str) -> Value {
    let (tally, payload) = (output.ok().json(), bed.payload());
    assert_eq!(tally["launches"]["count"], THREADS * ROUNDS);
    assert_totals(&payload, &tally);
    let seen = process(&payload, &tally["pid"]);

    // The end of a launch has no probe. HIP's waits get theirs only after their first calls.
    let is_whole = |function: &str| {
        !function.contains("Launch") && (api != "hip" || function.contains("Malloc"))
    };
    let mut failures = BTreeSet::new();
    for (function, codes) in tally["codes"].as_object().unwrap() {
        let is_seen = is_whole(function);
        let codes = codes.as_object().unwrap().iter().filter(|(code, _)| is_seen && *code != "0");
        failures
            .extend(codes.map(|(code, count)| format!("{function} gave {code}, {count} times")));
    }
    let calls = list(&seen["failed_calls"]);
    let described = |call: &Value| {
        format!(
            "{} gave {}, {} times",
            call["function"].as_str().unwrap(),
            call["code"],
            call["recorded"]
        )
    };
    let whole = calls.iter().filter(|call| is_whole(call["function"].as_str().unwrap()));
    assert_eq!(whole.map(described).collect::<BTreeSet<_>>(), failures);
    let sized = calls.iter().filter(|call| !call["requested_bytes"].is_null());
    let sized = sized.map(|call| json!({"bytes": call["requested_bytes"], "code": call["code"]}));
    assert_eq!(sized.collect::<Vec<_>>(), Vec::from_iter(list(&tally["failures"]).last().cloned()));

    let [library] = list(&seen["libraries"]) else { panic!("{seen:#}") };
    assert_eq!(library["api"], api);
    library.clone()
}

#[track_caller]
fn check(libraries: &[&str], options: &str, api: &str) -> Value {
    let bed = bed_with(libraries);
    let output = bed.run(&format!("--budget off {options}"), &calls("", libraries[0]));
    let library = assert_exact(&bed, output, api);
    assert_eq!(bed.payload()["coverage"]["gaps"], json!([]));
    library
}

#[test]
fn drivers_are_exact_and_never_single_stepped() {
    for driver in [DRIVER_595, DRIVER_575] {
        assert_eq!(check(&[driver], "", "cuda_driver")["single_stepped"], 0, "{driver}");
    }
}

#[test]
fn runtimes_with_no_driver_are_exact_and_never_single_stepped() {
    for runtime in RUNTIMES {
        assert_eq!(check(&[runtime], "", "cuda_runtime")["single_stepped"], 0, "{runtime}");
    }
}

#[test]
fn runtimes_over_a_driver_are_exact_when_asked_for() {
    for runtime in RUNTIMES {
        let library = check(&[runtime, DRIVER_595], "--api runtime", "cuda_runtime");
        assert_eq!(library["path"], asset(runtime));
    }
}

#[test]
fn hip_is_exact_and_single_stepped_only_where_it_starts_by_moving_the_stack() {
    // `hipDeviceSynchronize` and `hipDeviceReset`.
    assert_eq!(check(&[HIP], "", "hip")["single_stepped"], 2);
}

#[test]
fn every_api_is_exact_when_attached_by_pid() {
    for (library, api) in [(DRIVER_595, "cuda_driver"), (RUNTIMES[1], "cuda_runtime"), (HIP, "hip")]
    {
        let bed = bed_with(&[library]);
        assert_exact(&bed, bed.run_attached("--budget off", &calls(" --wait", library)), api);
    }
}
