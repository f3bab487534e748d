//! The agent's directory: who can read what, the budget, and a restart.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::commands::public_folder;
use crate::harness::*;

const USERS: [u32; 3] = [61_001, 61_002, 61_003];
/// Room for a session with an OOM and a few without.
const SMALL_BUDGET: u64 = 512 << 10;

/// Observes a job that does this much, until its session is on disk.
fn observe(node: &TestNode, agent: &mut Running, work: &[&str]) {
    node.job(agent, script(&[&["load", "ready"], work].concat())).finish();
    agent.wait_for("finished");
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn pid_of(output: &RunOutput) -> u64 {
    number(&output.json()["payload"]["processes"][0]["pid"])
}

#[test]
fn each_user_reads_their_own_sessions_and_no_others() {
    let (node, public) = (TestNode::new(TestBed::new()), public_folder());
    fs::set_permissions(public.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let (tenants, out) = (Tenants::new(&node), public.path().join("out"));
    let observer = public.path().join("observer");
    let line = format!(r#"umask 077; exec "$0" agent --cgroup {} --out "$1""#, node.cgroup.path());
    let mut agent =
        Running::until("observing", node.command(&["sh", "-c", &line]).args([&observer, &out]));
    let pids = [USERS[0], USERS[1]].map(|uid| {
        let job = tenants.start(&uid.to_string(), &mut tenants.job("script", uid));
        let pid = job.pid();
        agent.wait_for(&format!("observing pid {pid} "));
        job.finish().ok();
        agent.wait_for("finished");
        u64::from(pid)
    });
    agent.terminate();

    let analyze = |uid, dir: &Path| {
        let mut command = Command::new(&observer);
        RunOutput::of(
            command.args(["analyze", "--json"]).arg(dir).current_dir("/").uid(uid).gid(uid),
        )
    };
    for (own, other) in [(0, 1), (1, 0)] {
        let output = analyze(USERS[own], &out);
        assert_eq!((pid_of(&output), output.stderr.as_str()), (pids[own], ""));
        let id = output.json()["session_id"].as_str().unwrap().to_owned();
        let folder = out.join("observe").join(id);
        assert_eq!(pid_of(&analyze(USERS[own], &folder)), pids[own]);
        let refused = analyze(USERS[other], &folder);
        assert!(refused.code == Some(5) && refused.stderr.contains("denied"), "{refused:?}");
    }
    for file in files_under(&out) {
        assert_eq!(file.metadata().unwrap().mode() & 0o077, 0, "{file:?}");
    }
    let stranger = analyze(USERS[2], &out);
    assert!(stranger.code == Some(5) && stranger.stderr.contains("is yours"), "{stranger:?}");
    assert_eq!(pid_of(&analyze(0, &out)), pids[1]);
}

#[test]
fn after_a_kill_the_session_is_interrupted_and_its_oom_outlives_newer_sessions() {
    let node = TestNode::new(TestBed::new());
    let options = format!("--max-size {SMALL_BUDGET}");
    let mut agent = node.agent(&options);
    let mut job = node.job(&mut agent, script(&["load", "ready", "alloc a 20G", "ready"]));
    job.step();
    let folder = node.session();
    eventually("the OOM has its bundle", || {
        files_under(folder.join("oom_dumps")).iter().any(|path| path.ends_with("manifest.json"))
    });
    agent.signal(Signal::KILL);
    agent.finish();
    drop(job);

    let mut agent = node.agent(&options);
    let status = || read_json(folder.join("manifest.json"))["sessions"][0]["status"].take();
    eventually("the manifest is repaired", || status() == "interrupted");
    let report = node.report();
    assert_eq!(
        [&report["payload"]["status"], &report["findings"][0]["kind"]],
        ["interrupted", "oom"]
    );

    observe(&node, &mut agent, &["alloc a 1G"]);
    let first = node.sessions().into_iter().find(|id| !folder.ends_with(id)).unwrap();
    eventually("the first healthy session is given up", || {
        observe(&node, &mut agent, &["alloc a 1G"]);
        !node.sessions().contains(&first)
    });
    let blocks =
        |path: &Path| path.metadata().map_or(0, |metadata| metadata.len().next_multiple_of(4096));
    eventually("the budget holds", || {
        files_under(node.out()).iter().map(|path| blocks(path)).sum::<u64>() <= SMALL_BUDGET
    });
    agent.terminate();
    assert!(node.sessions().len() > 2 && status() == "interrupted");
}

#[test]
fn a_second_agent_is_refused_and_run_is_not() {
    let node = TestNode::new(TestBed::new());
    let mut agent = node.agent("");
    let second = RunOutput::of(&mut node.agent_command(""));
    assert!(second.code == Some(1) && second.stderr.contains("another agent"), "{second:?}");
    observe(&node, &mut agent, &["alloc a 1G"]);
    node.run("", &script(&["alloc a 2G"])).ok();
    agent.terminate();
    assert_eq!(node.reports(2).len(), 2);
}
