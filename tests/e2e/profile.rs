//! `--cpu-profile`, on programs that spend known shares of their time in known places.

use serde_json::Value;

use crate::harness::*;

fn entry<'a>(process: &'a Value, kind: &str, start: &str) -> &'a Value {
    let is_it = |entry: &&Value| entry["name"].as_str().unwrap().starts_with(start);
    list(&process[kind]).iter().find(is_it).unwrap_or_else(|| panic!("no {start} in {process:#}"))
}

#[track_caller]
fn assert_share(share: &Value, truth: f64) {
    assert!((share.as_f64().unwrap() - truth).abs() < 0.12, "{share} is not near {truth}");
}

#[test]
fn each_thread_and_function_gets_its_share_and_system_calls_count() {
    let bed = TestBed::new();
    let output = bed.run("--cpu-profile", &workload("shares")).ok();
    assert!(output.stderr.contains("Perturbed"), "{}", output.stderr);
    let profile = bed.payload()["profile"].take();
    assert_eq!(profile["perturbed"], true);
    let process = &profile["processes"][0];
    assert_near(number(&process["cpu_ns"]), 3_000_000_000, 0.4);
    assert_share(&entry(process, "native_functions", "add_numbers")["total_share"], 0.7);
    assert_share(&entry(process, "native_functions", "read_zeros")["total_share"], 0.3);
    assert_share(&entry(process, "threads", "reader")["share"], 0.3);

    let records = bed.records("profile");
    let stacks = || {
        records
            .iter()
            .flat_map(|record| list(&record["stacks"]).iter().map(move |stack| (record, stack)))
    };
    assert_eq!(
        stacks().map(|(_, stack)| number(&stack["count"])).sum::<u64>(),
        number(&profile["samples"])
    );
    let reaches_main = |(record, stack): (&Value, &Value)| {
        list(&stack["native"])
            .iter()
            .any(|index| record["frames"][number(index) as usize]["function"] == "main")
    };
    assert!(records.len() > 1 && stacks().any(reaches_main));
}

#[test]
fn a_child_that_starts_after_the_attach_is_sampled_and_a_sleeper_is_not() {
    let bed = TestBed::new();
    let words = script(&["ready", "fork", "pid", "spin 1500", "end", "join"]);
    let child = bed.run_attached("--cpu-profile", &words).ok().json();
    let profile = bed.payload()["profile"].take();
    let busiest = &profile["processes"][0];
    assert_eq!(busiest["pid"], child["pid"]);
    assert!(number(&busiest["samples"]) + 5 >= number(&profile["samples"]), "{profile:#}");
    assert_share(&entry(busiest, "native_functions", "spin ")["total_share"], 1.0);
}

#[test]
fn where_perf_events_are_refused_it_says_so_and_the_command_runs() {
    let bed = TestBed::new();
    let mut command = bed.runner("--cpu-profile", &script(&["spin 100"]));
    let output =
        RunOutput::of(forbid_loading(&mut command, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32))
            .ok();
    assert!(
        output.stderr.contains("no CPU profile, since perf events are not permitted"),
        "{output:?}"
    );
    let profile = bed.payload()["profile"].take();
    assert_eq!(profile["perturbed"], false);
    assert!(profile["problem"].as_str().unwrap().contains("CAP_PERFMON"));
}

#[test]
fn without_the_option_there_is_no_profile() {
    let bed = TestBed::new();
    assert!(!bed.run("", &script(&["spin 200"])).ok().stderr.contains("Perturbed"));
    assert!(bed.payload()["profile"].is_null());
}
