//! NVML hangs, loses a GPU, or fails call by call.

use serde_json::Value;

use crate::devices::nvml_state;
use crate::harness::*;

fn job(bed: &TestBed) -> Running {
    let words = script(&["alloc a 1G", "ready", "launch 8", "ready", "tally"]);
    let job = Running::until("ready", &mut bed.runner("", &words));
    wait_for_health(bed, true);
    job
}

fn wait_for_health(bed: &TestBed, is_healthy: bool) {
    eventually("NVML's health changes", || {
        nvml_state(bed).as_str().is_some_and(|state| (state == "healthy") == is_healthy)
    });
}

/// Waits for a sample that was taken after the last change of health.
fn wait_for_sample(bed: &TestBed, index: u32, is_wanted: impl Fn(&Value) -> bool) {
    let since_ns = number(&bed.records("health").last().unwrap()["timestamp_ns"]);
    bed.wait_for_record("device_sample", |sample| {
        number(&sample["timestamp_ns"]) > since_ns && sample["index"] == index && is_wanted(sample)
    });
}

/// Ends the fault and then the job. Gives the payload, and the trouble that it remembers.
fn recover(bed: &TestBed, job: Running) -> (Value, String) {
    bed.steer_nvml("");
    wait_for_health(bed, true);
    let (tally, payload) = (job.finish().ok().json(), bed.payload());
    assert_totals(&payload, &tally);
    let source =
        list(&payload["coverage"]["sources"]).iter().find(|source| source["name"] == "nvml");
    assert_eq!(source.unwrap()["state"], "healthy");
    let problem = source.unwrap()["last_problem"].as_str().unwrap().into();
    (payload, problem)
}

#[test]
fn a_hung_call_stalls_no_other_gpu_and_no_probe_and_then_recovers() {
    let bed = TestBed::new().with_short_poll_timeout();
    let mut job = job(&bed);
    bed.steer_nvml("hang * 0\n");
    job.step();
    wait_for_health(&bed, false);
    wait_for_sample(&bed, 1, |sample| sample["used_bytes"].is_u64());
    bed.wait_for_record("calls", |record| record["launches"]["count"] == 8);
    let (_, problem) = recover(&bed, job);
    assert!(problem.contains("GPU 0"), "{problem}");
}

#[test]
fn a_call_that_never_returns_does_not_keep_the_session_from_ending() {
    let bed = TestBed::new();
    bed.steer_nvml("hang *\n");
    let tally = bed.run("", &script(&["alloc a 1M", "tally"])).ok().json();
    let payload = bed.payload();
    assert_totals(&payload, &tally);
    assert_eq!(payload["status"], "completed");
    assert_ne!(nvml_state(&bed).as_str().unwrap(), "healthy");
}

#[test]
fn a_lost_gpu_is_one_event_and_the_other_goes_on() {
    let bed = TestBed::new();
    let job = job(&bed);
    bed.steer_nvml("lost 0\n");
    wait_for_health(&bed, false);
    wait_for_sample(&bed, 1, |sample| sample["used_bytes"].is_u64());
    let (payload, _) = recover(&bed, job);
    let [event] = list(&payload["devices"][0]["events"]) else { panic!("{payload:#}") };
    assert!(event["kind"] == "lost" && event["count"] == 1, "{event}");
    assert!(list(&payload["devices"][1]["events"]).is_empty());
}

#[test]
fn a_failing_call_changes_health_and_costs_only_its_own_figure() {
    let bed = TestBed::new();
    let job = job(&bed);
    bed.steer_nvml("fail nvmlDeviceGetMemoryInfo 999\n");
    wait_for_health(&bed, false);
    wait_for_sample(&bed, 0, |sample| {
        sample["used_bytes"].is_null() && sample["utilization_percent"].is_u64()
    });
    let (_, problem) = recover(&bed, job);
    assert!(problem.contains("memory"), "{problem}");
}

#[test]
fn each_call_that_is_not_supported_leaves_its_figure_unknown_and_the_rest_alone() {
    let cases = [
        ("nvmlDeviceGetMemoryInfo", "total_bytes"),
        ("nvmlDeviceGetUtilizationRates", "utilization_percent"),
        ("nvmlDeviceGetPowerUsage", "power_watts"),
        ("nvmlDeviceGetTemperature", "peak_temperature_c"),
        ("nvmlDeviceGetName", "name"),
    ];
    // One GPU for each, and one that lacks nothing.
    let bed = TestBed::new().with("SIMGPU_DEVICES", &(cases.len() + 1).to_string());
    let lines = (0..).zip(cases).map(|(gpu, (call, _))| format!("fail {call} 3 {gpu}\n"));
    bed.steer_nvml(&lines.collect::<String>());
    let job = job(&bed);
    for kind in ["device_sample", "device_detail"] {
        for gpu in 0..=cases.len() {
            bed.wait_for_record(kind, |record| record["index"] == gpu);
        }
    }
    job.finish().ok();
    let payload = bed.payload();
    assert_eq!(list(&payload["devices"]).len(), cases.len() + 1);
    for (gpu, device) in list(&payload["devices"]).iter().enumerate() {
        for (case, (_, key)) in cases.iter().enumerate() {
            assert_eq!(device[key].is_null(), case == gpu, "{key} of {device:#}");
        }
    }
    assert_eq!(nvml_state(&bed), "healthy");
}
