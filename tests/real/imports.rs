//! The observer reads what Stormlog itself wrote.

use std::fs;

use serde_json::Value;

use crate::harness::*;
use crate::{asset, real_bed};

const MIB: u64 = 1 << 20;

fn track(bed: &TestBed, arguments: &str) -> std::process::Command {
    let mut command = bed.command(&[asset("stormlog-torch/bin/python"), source("real/track.py")]);
    command.args(arguments.split(' '));
    command
}

fn analyze(bed: &TestBed, path: &str) -> Value {
    let output = RunOutput::of(bed.observer("analyze --json").arg(path));
    assert_eq!(output.stderr, "", "{path}");
    output.json()
}

fn only<'a>(report: &'a Value, kind: &str) -> &'a Value {
    let found: Vec<_> =
        list(&report["findings"]).iter().filter(|finding| finding["kind"] == kind).collect();
    assert_eq!(found.len(), 1, "{kind} in {report:#}");
    &found[0]["metrics"]
}

#[test]
fn a_gpu_trackers_sink_exports_and_bundle_all_show_its_leak_and_oom() {
    let bed = real_bed();
    let ranks = ["gpu 0 2", "gpu 1 2"].map(|arguments| Running::spawn(&mut track(&bed, arguments)));
    for rank in ranks {
        rank.finish().ok();
    }

    for path in [".", "sinks", "sinks/1", "gpu1.json", "gpu1.csv", "oom_dumps"] {
        let report = analyze(&bed, path);
        assert_near(number(&only(&report, "leak")["bytes_per_second"]), 100 * MIB, 0.1);
        assert_eq!([&only(&report, "oom")["rank"], &only(&report, "leak")["rank"]], [1, 1]);
        assert_eq!(report["payload"]["phases"][0]["name"], "train", "{path}");
        let has_bundle = [".", "oom_dumps"].contains(&path);
        assert_eq!(
            only(&report, "oom")["requested_bytes"].as_u64(),
            has_bundle.then_some(96 * MIB)
        );
        let is_whole_job = [".", "sinks"].contains(&path);
        assert_eq!(
            list(&report["payload"]["ranks"]["members"]).len(),
            1 + usize::from(is_whole_job)
        );
    }
    assert_eq!(analyze(&bed, "sinks/0")["verdict"]["status"], "pass");

    let query =
        |what: &str| RunOutput::of(&mut bed.observer(&format!("query {what} --json"))).ok().json();
    assert_eq!(list(&query("sessions .")).len(), 2);
    assert!(query("events . --kind alert")[0]["data"]["message"].is_string());
    assert_eq!(query("summary . --rank 1")[0]["peak_gpu_bytes"], 1000 * MIB);
    for command in [
        "report . --out page/a.html",
        "export . --format figure --out page/a",
        "anonymize sinks --out .copy",
    ] {
        RunOutput::of(&mut bed.observer(command)).ok();
    }
    let [before, after] = ["sinks", ".copy"].map(|path| analyze(&bed, path));
    assert_eq!(only(&after, "leak"), only(&before, "leak"));

    // Stormlog loses the whole sink to this.
    let segment = bed.path("sinks/1/segment-000002.jsonl");
    fs::write(&segment, fs::read_to_string(&segment).unwrap().replacen('\n', "\n{\"torn\n", 1))
        .unwrap();
    let output = RunOutput::of(&mut bed.observer("analyze sinks --json"));
    assert!(
        output.stderr.starts_with("warning: sinks/1/segment-000002.jsonl:2: skipped"),
        "{output:?}"
    );
    assert_eq!(output.json(), before);
}

#[test]
fn a_host_leak_is_found_in_the_exports_of_each_event_version() {
    let beds = [2, 3, 4].map(|version| (version, real_bed()));
    let trackers = beds.each_ref().map(|(version, bed)| {
        let older = (*version < 4).then(|| ("PYTHONPATH", asset(&format!("stormlog-v{version}"))));
        Running::spawn(track(bed, "cpu").envs(older))
    });
    for tracker in trackers {
        tracker.finish().ok();
    }
    for (version, bed) in &beds {
        let events: Value =
            serde_json::from_slice(&fs::read(bed.path("cpu.json")).unwrap()).unwrap();
        assert_eq!(events[0]["schema_version"], *version);
        let report = analyze(bed, "cpu.json");
        assert_near(number(&only(&report, "leak")["bytes_per_second"]), 20 * MIB, 0.15);
        assert_eq!(analyze(bed, "cpu.csv"), report);
    }
}

#[test]
fn a_diagnose_bundle_is_read() {
    let bed = real_bed();
    let mut diagnose = bed.command(&[asset("stormlog-torch/bin/gpumemprof")]);
    RunOutput::of(diagnose.args("diagnose --output bundle --duration 2 --interval 0.2".split(' ')))
        .ok();
    let timeline: Value =
        serde_json::from_slice(&fs::read(bed.path("bundle/telemetry_timeline.json")).unwrap())
            .unwrap();
    let peak =
        list(&timeline["allocated"]).iter().map(|bytes| bytes.as_f64().unwrap() as u64).max();
    let payload = &analyze(&bed, "bundle")["payload"];
    assert_eq!(payload["processes"][0]["host_memory"]["peak_bytes"], peak.unwrap());
    assert_eq!(payload["status"], "completed");
}
