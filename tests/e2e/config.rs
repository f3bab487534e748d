//! The agent's file, and the rules that choose what it observes.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use crate::harness::*;

/// The reason for each process that a dry run lists, by pid.
fn reasons(command: &mut Command) -> BTreeMap<u32, String> {
    let listed = RunOutput::of(command.args(["--dry-run", "--json"])).ok().json();
    let reason = |process: &serde_json::Value| {
        assert_eq!(process["observed"], process["reason"].is_null(), "{process}");
        (number(&process["pid"]) as u32, process["reason"].as_str().unwrap_or("observed").into())
    };
    list(&listed["processes"]).iter().map(reason).collect()
}

#[test]
fn each_kind_of_rule_includes_and_excludes() {
    let node = TestNode::new(TestBed::new());
    let tenants = Tenants::new(&node);
    tenants.program("serve", 0o755);
    tenants.program("dcgm-exporter", 0o755);
    let jobs = [
        tenants.start("batch/a", &mut tenants.job("script", 4242)),
        tenants.start("batch2", &mut tenants.job("script", 0)),
        tenants.start("other", &mut tenants.job("serve", 4243)),
        tenants.start("other", &mut tenants.job("dcgm-exporter", 4244)),
        tenants.start("batch", tenants.job("serve", 0).env("STORMLOG_OBSERVE", "Off")),
    ];
    let batch = format!("{}/batch/", node.cgroup.path());
    for (file, expected) in [
        ("", "observed observed observed monitor"),
        ("exclude.monitors = false", "observed observed observed observed"),
        (&format!("exclude.cgroups = '{batch}'"), "excluded observed observed monitor"),
        ("exclude.users = ['root', 4243]", "observed excluded excluded monitor"),
        ("exclude.commands = '/serve '", "observed observed excluded monitor"),
        ("include.cgroups = 'batch*'", "observed observed not_included monitor"),
        ("include.users = 4243", "not_included not_included observed monitor"),
        (
            "include.commands = '/script '\nexclude.users = 0",
            "observed excluded not_included monitor",
        ),
    ] {
        fs::write(node.path("agent.toml"), file).unwrap();
        let found = reasons(&mut node.agent_command("--config agent.toml"));
        let found = jobs.each_ref().map(|job| found[&job.pid()].as_str()).join(" ");
        assert_eq!(found, format!("{expected} opted_out"), "{file}");
    }
}

#[test]
fn a_cgroup_confines_the_agent_in_either_form() {
    let node = TestNode::new(TestBed::new());
    let tenants = Tenants::new(&node);
    let jobs = ["a/below", "ab"].map(|cgroup| tenants.start(cgroup, &mut tenants.job("script", 0)));
    let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", jobs[0].pid())).unwrap();
    let shown = cgroups.lines().find_map(|line| line.rsplit(':').next()?.strip_suffix("/below"));
    for path in [&format!("{}/a/", node.cgroup.path()), shown.unwrap()] {
        let found = reasons(&mut node.observer(&format!("agent --cgroup {path}")));
        assert_eq!(Vec::from_iter(found.into_keys()), [jobs[0].pid()], "{path}");
        let output =
            RunOutput::of(&mut node.observer(&format!("agent --dry-run --cgroup {path}none")));
        assert!(output.code == Some(5) && output.stderr.contains("no such cgroup"), "{output:?}");
    }
}

#[test]
fn a_running_agent_keeps_no_session_of_a_job_that_is_left_alone() {
    let node = TestNode::new(TestBed::new());
    let tenants = Tenants::new(&node);
    fs::write(node.path("agent.toml"), "\u{feff}[exclude]\r\nusers = [4242]\r\n").unwrap();
    let mut agent = node.agent("--config agent.toml");
    let jobs = [
        tenants.start("a", &mut tenants.job("script", 4242)),
        tenants.start("a", tenants.job("script", 0).env("STORMLOG_OBSERVE", "0")),
        tenants.start("a", tenants.job("script", 0).env("STORMLOG_OBSERVE", "1")),
    ];
    agent.wait_for(&format!("observing pid {} ", jobs[2].pid()));
    agent.terminate();
    let processes = &node.reports(1)[0]["payload"]["processes"];
    assert_eq!((node.sessions().len(), list(processes).len()), (1, 1));
    assert_eq!(processes[0]["pid"], jobs[2].pid());
}

#[test]
fn a_mistake_in_the_file_is_one_line_and_starts_nothing() {
    let node = TestNode::new(TestBed::new());
    fs::write(node.path("agent.toml"), "max_jobs = 4\n").unwrap();
    RunOutput::of(&mut node.agent_command("--config agent.toml --check-config")).ok();
    fs::write(node.path("agent.toml"), "max_jobs = 4\n\"max\\njob\\u001b\" = 4\n").unwrap();
    for options in ["--config agent.toml", "--config agent.toml --check-config"] {
        let output = RunOutput::of(&mut node.agent_command(options));
        let start = r"error: agent.toml:2: max\njob\u{1b}: unknown key; the keys here are enabled,";
        assert!(output.stderr.starts_with(start), "{output:?}");
        assert_eq!((output.code, output.stderr.lines().count()), (Some(5), 1));
    }
    assert!(!fs::exists(node.out()).unwrap());
}
