//! `diagnose` on each CPython, and its bundle in Stormlog.

use std::fs;

use serde_json::Value;

use crate::harness::*;
use crate::{asset, real_bed};

fn diagnose(bed: &TestBed, python: &str) -> RunOutput {
    let target = bed.start(&[python, &source("workloads/threads.py")]);
    RunOutput::of(&mut bed.observer(&format!("diagnose --pid {} --duration 500ms", target.pid())))
        .ok()
}

#[test]
fn each_python_thread_gets_its_own_frames() {
    let text = fs::read_to_string(source("workloads/threads.py")).unwrap();
    let line = text.lines().position(|line| line.ends_with("# STARVE")).unwrap() + 1;
    for minor in 10..=14 {
        let bed = real_bed();
        diagnose(&bed, &asset(&format!("python-3.{minor}/bin/python")));
        let threads = bed.payload()["processes"][0]["threads"].take();
        let tops: Vec<_> = list(&threads).iter().map(|thread| &thread["python_stack"][0]).collect();
        let functions: Vec<_> = tops.iter().map(|frame| &frame["function"]).collect();
        assert_eq!(functions, ["<module>", "spin", "starve"], "3.{minor}: {threads:#}");
        assert_eq!(tops[2]["line"], line, "3.{minor}");
        let native = list(&threads[2]["native_stack"]);
        let is_interpreter =
            |frame: &Value| frame["function"].as_str().unwrap().contains("PyEval_EvalFrame");
        assert!(native.iter().any(is_interpreter), "3.{minor}: {native:#?}");
    }
}

#[test]
fn stormlog_knows_the_bundle_and_loads_its_report() {
    let bed = real_bed();
    let python = asset("stormlog/bin/python");
    let said = diagnose(&bed, &python).stderr;
    let bundle = said.lines().find_map(|line| line.strip_prefix("wrote the bundle ")).unwrap();
    let id = bed.report()["session_id"].take();

    let sessions = |dir: &str| {
        let words = [&asset("stormlog/bin/stormlog"), "query", "sessions", dir, "--json"];
        list(&RunOutput::of(&mut bed.command(&words)).ok().json()).to_vec()
    };
    let [alone] = sessions(bundle).try_into().unwrap();
    assert_eq!([&alone["source_kind"], &alone["status"]], ["diagnose_bundle", "completed"]);
    assert_eq!(alone["session_id"], id);
    let listed = sessions("stormlog-out");
    let is_ours = |session: &Value| session["session_id"] == id;
    assert!(!listed.is_empty() && listed.iter().all(is_ours), "{listed:#?}");
    let load = "import pathlib as p, sys, stormlog.report as r; r.load_report(p.Path(sys.argv[1]))";
    RunOutput::of(&mut bed.command(&[&python, "-c", load, &format!("{bundle}/report.json")])).ok();
}
