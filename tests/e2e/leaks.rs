//! From a leak to its line, through PyTorch's allocator or straight from the driver.

use serde_json::{Value, json};

use crate::harness::*;

const JOB: &str = "workloads/tensors.py";
/// 100,000 tensor calls a second, with activations 8,000 times the leak.
const HOT: &str = "--layers 500 --step-ms 10 --seconds 15";

fn big_gpu() -> Bed {
    Bed::new().with("SIMGPU_MEMORY", &(80u64 << 30).to_string())
}

fn is_sampled(bed: &Bed, pool: &str) -> bool {
    bed.records("sites").iter().any(|it| it["pool"] == pool && it["exact"] == false)
}

#[test]
fn a_hot_gpu_loop_under_the_default_budget_gets_its_leaking_line_and_no_other() {
    let bed = big_gpu();
    let tally = bed
        .run_attached("", &tensors("python3", &format!("{HOT} --leak 262144 --wait")))
        .ok()
        .json();
    assert!(is_sampled(&bed, "tensors"));
    assert_near(assert_blames_leak(&bed.report(), JOB), number(&tally["leaked"]) / 15, 0.3);
}

#[test]
fn a_hot_cpu_loop_does_too() {
    let bed = Bed::new();
    bed.run("", &tensors("python3", "--cpu --layers 100 --step-ms 2 --leak 65536")).ok();
    assert!(is_sampled(&bed, "host_tensors"));
    assert_blames_leak(&bed.report(), JOB);
}

#[test]
fn the_same_loop_without_its_leak_gets_no_finding() {
    let bed = big_gpu();
    bed.run("", &tensors("python3", HOT)).ok();
    assert!(is_sampled(&bed, "tensors"));
    assert_no_warning(&bed.report());
}

#[test]
fn allocated_and_reserved_bytes_are_the_allocators_own() {
    let bed = Bed::new();
    let tally =
        bed.run("--budget off", &tensors("python3", "--seconds 0.5 --leak 4096")).ok().json();
    let payload = bed.payload();
    let seen = process(&payload, &tally["pid"]);
    let allocator = &seen["allocator"][0];
    assert_eq!(
        [
            &allocator["allocated_bytes"],
            &allocator["reserved_bytes"],
            &seen["device_memory"]["live_bytes"]
        ],
        [&tally["allocated"], &tally["reserved"], &tally["reserved"]]
    );
    assert_eq!(
        (&allocator["largest_bytes"], &allocator["exact"]),
        (&json!(64 << 20), &json!(true))
    );
}

#[test]
fn a_python_leak_ends_in_one_oom_at_its_line() {
    let bed = Bed::new().with("SIMGPU_MEMORY", &(4u64 << 30).to_string());
    assert_eq!(bed.run("", &tensors("python3", "--leak 8388608 --seconds 100")).code, Some(1));
    let report = bed.report();
    assert_blames_leak(&report, JOB);
    let [oom] = findings(&report, "oom")[..] else { panic!("{:#}", report["findings"]) };
    assert_eq!(oom["metrics"]["requested_bytes"], 8 << 20);
    assert!(
        oom["message"]
            .as_str()
            .unwrap()
            .contains(&format!("tensors.py:{}", marked_line(JOB, "LEAK"))),
        "{oom}"
    );
    assert_eq!(Ran::of(&mut bed.observer("analyze")).code, Some(3));
}

#[test]
fn a_cpp_leak_gets_its_line_and_its_callers_without_frame_pointers() {
    let bed = Bed::new().with("SIMGPU_MEMORY", &(6u64 << 30).to_string());
    assert_eq!(bed.run("", &workload("native-leak")).code, Some(1));
    let report = bed.report();
    assert_blames_leak(&report, "workloads/native_leak.cpp");
    assert_eq!(findings(&report, "oom").len(), 1);
    let sites = bed.records("sites").pop().unwrap();
    let functions: Vec<&Value> =
        list(&sites["sites"][0]["stack"]).iter().map(|it| &it["function"]).collect();
    assert_eq!(functions[..2], ["solver::remember()", "main"]);
}
