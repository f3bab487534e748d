//! Real PyTorch for CUDA, over the simulated GPU. Run with `cargo xtask test --heavy`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::asset;
use crate::harness::*;

const MIB: u64 = 1 << 20;
const SCRIPT: &str = "real/cuda_memory.py";
/// What NVML charges a process for beyond its allocations.
const CONTEXT_BYTES: u64 = 30 * MIB;

fn small_gpu() -> TestBed {
    TestBed::new().with("SIMGPU_MEMORY", &(1024 * MIB).to_string())
}

fn python(arguments: &[&str]) -> Vec<String> {
    let preload = format!("LD_PRELOAD={}", sim("lib/libtorchpreload.so"));
    let words = ["env".into(), preload, asset("torch-cuda/bin/python")];
    words.into_iter().chain(arguments.iter().map(|&argument| argument.into())).collect()
}

fn scenario(name: &str) -> Vec<String> {
    python(&[&source(SCRIPT), name])
}

fn on_device<'a>(seen: &'a Value, key: &str, ordinal: usize) -> &'a Value {
    let found = list(&seen[key]).iter().find(|device| device["ordinal"] == ordinal);
    found.unwrap_or_else(|| panic!("no {key} for device {ordinal} in {seen:#}"))
}

#[track_caller]
fn assert_allocator(payload: &Value, truth: &Value, ordinal: usize) {
    let ours = on_device(process(payload, &truth["pid"]), "allocator", ordinal);
    println!("device {ordinal}: ours {ours}, PyTorch's {}", truth["devices"][ordinal]);
    for (figure, bytes) in truth["devices"][ordinal].as_object().unwrap() {
        assert_eq!(ours[figure], *bytes, "{figure} of device {ordinal}");
    }
}

/// Each with its details.
fn findings<'a>(report: &'a Value, kind: &str) -> Vec<(&'a Value, &'a Value)> {
    let all = list(&report["findings"]).iter().zip(list(&report["payload"]["finding_details"]));
    all.filter(|(finding, _)| finding["kind"] == kind).collect()
}

fn ooms_listed_by_stormlog(bed: &TestBed) -> Vec<Value> {
    let words = [&asset("stormlog/bin/stormlog"), "query", "ooms", &bed.out(), "--json"];
    list(&RunOutput::of(&mut bed.command(&words)).ok().json()).to_vec()
}

#[test]
#[ignore = "heavy: run `cargo xtask test --heavy`"]
fn allocated_and_reserved_bytes_are_pytorchs_own_and_the_layers_add_up() {
    let bed = small_gpu();
    bed.steer_nvml(&format!("set context_bytes {CONTEXT_BYTES}"));
    let neighbour = bed.start(&script(&["alloc theirs 100M", "ready"]));
    let job = Running::until("ready", &mut bed.runner("--budget off", &scenario("totals")));
    let readings = || bed.records("device_process").len();
    let before = readings();
    eventually("NVML has been asked at the peak", || readings() >= before + 6);
    let truth = job.finish().ok().json();
    drop(neighbour);

    let payload = bed.payload();
    let seen = process(&payload, &truth["pid"]);
    for (ordinal, others_bytes) in [100 * MIB + CONTEXT_BYTES, 0].into_iter().enumerate() {
        assert_allocator(&payload, &truth, ordinal);
        let truth = &truth["devices"][ordinal];
        let reserved = number(&truth["peak_reserved_bytes"]);
        let ledger = on_device(seen, "devices", ordinal);
        assert_eq!(ledger["peak_bytes"], reserved);
        assert_eq!(ledger["live_bytes"], truth["reserved_bytes"]);

        let layers = on_device(seen, "layers", ordinal);
        println!("{layers}");
        for (layer, bytes) in [
            ("device_used_bytes", reserved + CONTEXT_BYTES + others_bytes),
            ("process_bytes", reserved + CONTEXT_BYTES),
            ("traced_bytes", reserved),
            ("before_attach_bytes", 0),
            ("unexplained_bytes", CONTEXT_BYTES),
            ("reserved_bytes", reserved),
            ("allocated_bytes", number(&truth["peak_allocated_bytes"])),
        ] {
            assert_eq!(layers[layer], bytes, "{layer} in {layers}");
        }
    }
}

#[test]
#[ignore = "heavy: run `cargo xtask test --heavy`"]
fn an_out_of_memory_error_is_one_finding_with_its_line_and_one_bundle() {
    let bed = small_gpu();
    let output = bed.run("", &scenario("oom"));
    assert!(
        output.code == Some(1) && output.stderr.contains("torch.OutOfMemoryError"),
        "{output:?}"
    );
    let (truth, report) = (output.json(), bed.report());
    assert_eq!(truth["ooms"], 1);
    assert_allocator(&report["payload"], &truth, 0);

    let [(oom, details)] = findings(&report, "oom").try_into().unwrap();
    println!("{}", oom["message"]);
    assert_eq!(oom["metrics"]["requested_bytes"], 400 * MIB);
    for figure in ["allocated_bytes", "reserved_bytes"] {
        assert_eq!(oom["metrics"][figure], truth["devices"][0][figure]);
    }
    let text = fs::read_to_string(source(SCRIPT)).unwrap();
    let line = 1 + text.lines().position(|line| line.ends_with("# TOO MUCH")).unwrap();
    assert_eq!(details["sites"][0]["place"], format!("{}:{line} in oom", source(SCRIPT)));
    assert!(findings(&report, "oom_retry").is_empty(), "its failed driver calls are part of it");

    let [listed] = ooms_listed_by_stormlog(&bed).try_into().unwrap();
    assert_eq!(
        [&listed["session_id"], &listed["reason"]],
        [&report["session_id"], &json!("torch.cuda.OutOfMemoryError")]
    );
}

#[test]
#[ignore = "heavy: run `cargo xtask test --heavy`"]
fn a_failure_that_dropping_the_cache_cures_is_no_oom() {
    let bed = small_gpu();
    let truth = bed.run("", &scenario("retry")).ok().json();
    assert_eq!([&truth["retries"], &truth["ooms"]], [1, 0]);

    let report = bed.report();
    assert_allocator(&report["payload"], &truth, 0);
    assert!(findings(&report, "oom").is_empty() && ooms_listed_by_stormlog(&bed).is_empty());
    let [(retry, _)] = findings(&report, "oom_retry").try_into().unwrap();
    assert_eq!(retry["metrics"]["requested_bytes"], 700 * MIB);
}

/// These launch no kernel, so they can be kept working without a GPU.
#[test]
#[ignore = "heavy: run `cargo xtask test --heavy`"]
fn the_memory_checks_of_gpu_check_pass() {
    let bed = TestBed::new().with("OUT", "");
    let copy = |from: &Path, name| fs::copy(from, Path::new(&bed.path("")).join(name)).unwrap();
    for file in files_under(source("gpu-check")) {
        copy(&file, file.file_name().unwrap().to_owned());
    }
    copy(&OBSERVER, "stormlog-observe".into());

    let words = python(&["gpu_check.py", "memory", "leak", "oom"]);
    let table = RunOutput::of(&mut bed.command(&words)).ok().stdout;
    println!("{table}");
    assert!(table.ends_with(" 0 failed, 0 skipped\n"));
}

#[test]
#[ignore = "heavy: run `cargo xtask test --heavy`"]
fn each_collective_of_the_real_nccl_counts_once_with_its_size() {
    let bed = TestBed::new();
    let files = files_under(asset("torch-cuda/lib"));
    let library = files.iter().find(|path| path.ends_with("libnccl.so.2")).unwrap();
    let words = ["python3".into(), source("real/nccl_calls.py"), library.display().to_string()];
    let truth = bed.run_attached("", &words).ok().json();
    let seen = bed.records("collectives").pop().unwrap();
    assert_eq!([&seen["count"], &seen["bytes"]], [&truth["count"], &truth["bytes"]]);
}
