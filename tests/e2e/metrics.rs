//! `--listen`: what is served.

mod agent;
mod serving;

use crate::harness::*;

const MIB: f64 = (1 << 20) as f64;

/// `commands` have semicolons between them.
fn words(commands: &str) -> Vec<String> {
    script(&commands.split("; ").collect::<Vec<_>>())
}

/// A workload that waits, its observer, and where that serves.
fn attached(bed: &TestBed, options: &str, commands: &str) -> (Running, Running, MetricsEndpoint) {
    let target = bed.start(&words(commands));
    let observer = bed.attach(&target, &format!("--listen 0 {options}"));
    let endpoint = observer.endpoint();
    (target, observer, endpoint)
}

impl MetricsEndpoint {
    /// Until the only series that has this name after the prefix, and these labels, has this value.
    fn wait_for(&self, name: &str, labels: &[(&str, &str)], value: Option<f64>) -> ScrapedMetrics {
        let name = format!("stormlog_{name}");
        let what = format!("{name} {labels:?} is {value:?}");
        self.until(&what, |scrape| scrape.value(&name, labels) == value)
    }
}

#[test]
fn known_answers_are_served_under_the_sessions_own_names() {
    let bed = TestBed::new();
    let work = "load; ready; device 1; alloc a 64M; alloc b 32M; free b; launch 25; graph 2; \
                copy to-device 1M 3; sync; ready";
    let options = "--budget off --job-id 47 --run-id r1 --label team=vision --label ticket=T-7";
    let (mut target, observer, endpoint) = attached(&bed, options, work);
    target.step();
    let gpu = ("gpu", "1");
    for (name, labels, truth) in [
        ("job_launches_total", &[("kind", "kernel")][..], 25.0),
        ("job_launches_total", &[("kind", "graph")], 2.0),
        ("job_copy_bytes_total", &[("direction", "to_device")], 3.0 * MIB),
        ("job_syncs_total", &[], 1.0),
        ("job_allocations_total", &[], 2.0),
        ("job_frees_total", &[], 1.0),
        ("job_gpu_memory_layer_bytes", &[gpu, ("layer", "traced")], 64.0 * MIB),
        ("job_gpu_memory_layer_bytes", &[gpu, ("layer", "driver")], 64.0 * MIB),
        ("job_gpu_memory_bytes", &[gpu], 64.0 * MIB),
        ("gpu_memory_used_bytes", &[gpu], 64.0 * MIB),
        ("job_ooms_total", &[("memory", "device")], 0.0),
        ("job_processes", &[], 1.0),
    ] {
        endpoint.wait_for(name, labels, Some(truth));
    }
    let scrape = endpoint.scrape();
    target.finish().ok();
    observer.finish().ok();
    let payload = bed.payload();
    let [info] = scrape.all("stormlog_job_info", &[])[..] else { panic!("{}", scrape.text) };
    assert!(bed.session().ends_with(info.label("session")));
    assert_eq!(["job_id", "run_id", "team"].map(|label| info.label(label)), ["47", "r1", "vision"]);
    assert_eq!(payload["session"]["identity"]["user"], info.label("user"));
    assert_eq!(payload["devices"][1]["name"], info.label("gpu_model"));
    assert!(!scrape.text.contains("T-7") && !scrape.text.contains("vector_add"));
}

#[test]
fn markers_are_served_and_hostile_text_stays_text() {
    let bed = TestBed::new();
    let commands = [
        "mark train",
        "ready",
        "repeat 5",
        "sleep 20",
        r#"mark {"step": %i, "tokens": 10, "loss": 0.25, "a\"} 1 \\n stormlog_fake{b=\"\\": 3}"#,
        "end",
        r#"mark {"begin": "checkpoint"}"#,
        r#"mark {"end": "checkpoint"}"#,
        "ready",
    ];
    let mut runner = bed.observer("run --listen 0 --label");
    runner.arg("team=\"},x=\"\\\u{1b}[2J\né").arg("--").args(script(&commands));
    let mut job = Running::until("ready", &mut runner);
    // Steps that are read together with their phase's start take no time.
    job.endpoint().wait_for("job_phase_active", &[("phase", "train")], Some(1.0));
    job.step();
    job.endpoint().wait_for("job_steps_total", &[], Some(5.0));
    let scrape = job.endpoint().wait_for("job_phase_active", &[("phase", "checkpoint")], Some(0.0));
    job.finish().ok();

    let value = |name, labels| scrape.value(&format!("stormlog_job_{name}"), labels).unwrap();
    assert_eq!([value("tokens_total", &[]), value("last_step", &[])], [50.0, 5.0]);
    assert_eq!(value("figure", &[("name", "loss")]), 0.25);
    assert_eq!(value("phase_active", &[("phase", "train")]), 1.0);
    assert!(
        value("step_seconds_total", &[]) > 0.0 && value("step_duration_seconds_count", &[]) > 0.0
    );
    assert!(
        value("last_checkpoint_timestamp_seconds", &[]) > value("start_timestamp_seconds", &[])
    );
    assert_eq!([scrape.count("stormlog_job_figure"), scrape.count("stormlog_fake")], [2, 0]);
    assert_eq!(value("info", &[("team", r#""},x="\\u{1b}[2J\né"#), ("x", "")]), 1.0);
    assert!(scrape.text.chars().all(|character| character == '\n' || !character.is_control()));
}

#[test]
fn what_is_not_measured_is_absent() {
    let bed = TestBed::new();
    bed.steer_nvml("fail nvmlDeviceGetPowerUsage 3 0\n");
    let (_target, _observer, endpoint) =
        attached(&bed, "--no-ebpf", "alloc a 64M; launch 3; ready");
    endpoint.wait_for("job_gpu_memory_bytes", &[("gpu", "0")], Some(64.0 * MIB));
    let scrape = endpoint
        .until("both GPUs are read", |scrape| scrape.count("stormlog_gpu_power_limit") == 2);
    assert_eq!(scrape.value("stormlog_gpu_power_watts", &[]), Some(70.0), "only GPU 1 has it");
    for absent in ["job_launches", "job_allocations", "job_steps", "observer_probe", "agent_"] {
        assert_eq!(scrape.count(&format!("stormlog_{absent}")), 0, "{absent}");
    }
    let ebpf = [("source", "ebpf"), ("state", "unsupported")];
    assert_eq!(scrape.value("stormlog_observer_source_state", &ebpf), Some(1.0));
}

#[test]
fn the_first_xid_and_ecc_errors_rise_from_zero_and_throttling_is_timed() {
    let bed = TestBed::new();
    let (_target, _observer, endpoint) = attached(&bed, "--no-ebpf", "ready");
    let (gpu, thermal) = (("gpu", "1"), ("reason", "hardware_thermal"));
    let ecc = [gpu, ("kind", "uncorrected")];
    endpoint.wait_for("gpu_xid_errors_total", &[gpu], Some(0.0));
    endpoint.wait_for("gpu_ecc_errors_total", &ecc, Some(0.0));
    endpoint.wait_for("gpu_throttled_seconds_total", &[gpu, thermal], Some(0.0));
    bed.steer_nvml("xid 1 79\necc 1 double\nset throttle_reasons 64 1\n");
    endpoint.wait_for("gpu_ecc_errors_total", &ecc, Some(1.0));
    let scrape = endpoint.wait_for("gpu_last_xid", &[gpu], Some(79.0));
    assert_eq!(scrape.sum("stormlog_gpu_xid_errors_total", &[]), 1.0);
    endpoint.until("time is counted", |scrape| {
        scrape.sum("stormlog_gpu_throttled_seconds_total", &[gpu, thermal]) > 0.0
    });
}

#[test]
fn a_hung_gpu_loses_its_readings_while_the_rest_is_served_and_gets_them_back() {
    let bed = TestBed::new().with_short_poll_timeout();
    let (mut target, _observer, endpoint) =
        attached(&bed, "", "alloc a 64M; ready; launch 8; ready");
    let used = |gpu, bytes| endpoint.wait_for("gpu_memory_used_bytes", &[("gpu", gpu)], bytes);
    used("0", Some(64.0 * MIB));
    bed.steer_nvml("hang * 0\n");
    target.step();
    assert_eq!(used("0", None).value("stormlog_gpu_up", &[("gpu", "0")]), Some(0.0));
    used("1", Some(0.0));
    endpoint.wait_for("job_launches_total", &[("kind", "kernel")], Some(8.0));
    endpoint.wait_for(
        "observer_source_state",
        &[("source", "nvml"), ("state", "degraded")],
        Some(1.0),
    );
    assert_eq!(endpoint.get("/healthz").0, 200);
    bed.steer_nvml("");
    used("0", Some(64.0 * MIB));
}

#[test]
fn a_slow_rank_stands_out_by_its_work_and_the_hang_after_its_exit_lowers_no_counter() {
    let bed = TestBed::new().with("SIMGPU_DEVICES", "3");
    let rank = |rank| {
        let (sleep, then) =
            if rank == 1 { ("sleep 80", "exit 0") } else { ("sleep 10", "allreduce 1M") };
        nccl_rank(
            rank,
            3,
            &["repeat 20", sleep, "launch", "allreduce 1M", "sync", "end", then, "sync"],
        )
    };
    let job = ProcessGroup::until(
        "observing",
        &mut bed.runner("--listen 0", &together((0..3).map(rank))),
    );
    let endpoint = job.0.endpoint();
    let found = |kind| [("kind", kind), ("rank", "1"), ("severity", "warning")];
    endpoint.wait_for("job_findings", &found("straggler"), Some(1.0));
    let scrape = endpoint.wait_for("job_findings", &found("hang"), Some(1.0));

    let of = |name, rank| scrape.value(&format!("stormlog_job_{name}"), &[("rank", rank)]).unwrap();
    let work = ["0", "1", "2"].map(|rank| of("round_work_seconds_total", rank));
    assert!(work[1] > 1.3 * work[0].max(work[2]), "{work:?}");
    assert!(of("round_wait_seconds_total", "0") > of("round_wait_seconds_total", "1"));
    assert_eq!([of("processes", "1"), of("collectives_total", "1")], [0.0, 20.0]);
}

#[test]
fn a_leak_is_forecast_and_the_oom_of_a_job_that_lives_on_is_told() {
    let bed = TestBed::new().with("SIMGPU_MEMORY", &(4u64 << 30).to_string());
    let work =
        "load; ready; thread; repeat; alloc leak 1M; launch; sleep 50; end; end; ready; exit 0";
    let (mut target, _observer, endpoint) = attached(&bed, "", work);
    target.step();
    let scrape =
        endpoint.until("a leak is found", |scrape| scrape.count("stormlog_job_memory_full") > 0);
    let [rate, full_in] = ["leak_bytes_per_second", "memory_full_in_seconds"]
        .map(|name| scrape.value(&format!("stormlog_job_{name}"), &[("gpu", "0")]).unwrap());
    assert_near((rate * full_in) as u64, 4 << 30, 0.5);

    let (mut target, _observer, endpoint) = attached(&bed, "", "load; ready; alloc a 1T; ready");
    target.step();
    let scrape = endpoint.wait_for("job_findings", &[("kind", "oom")], Some(1.0));
    for name in ["stormlog_job_ooms_total", "stormlog_host_ooms_total"] {
        assert_eq!(scrape.value(name, &[("memory", "device")]), Some(1.0));
    }
    assert_eq!(scrape.count("stormlog_job_last_oom_timestamp_seconds"), 1);
}
