//! What the agent keeps from one tenant of another's, and from the node's users of a container's.

use std::fs;
use std::os::unix::process::CommandExt;

use rustix::process::Signal;
use serde_json::json;

use super::{ALICE, node, session_of};
use crate::harness::*;

#[test]
fn a_containers_session_goes_to_a_user_of_the_node_only_if_that_user_made_it() {
    let node = node();
    let tenants = Tenants::new(&node);
    let mut rootless = tenants.job("script", ALICE);
    // SAFETY: the closure only makes system calls.
    unsafe {
        rootless.pre_exec(|| match libc::unshare(libc::CLONE_NEWUSER) {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        })
    };
    let mut agent = node.agent("--node-root root");
    let jobs = [("docker", "ab", tenants.job("script", ALICE)), ("libpod", "cd", rootless)].map(
        |(runtime, id, mut job)| {
            let job = tenants.start(&format!("{runtime}-{}.scope", id.repeat(32)), &mut job);
            agent.wait_for(&format!("observing pid {} ", job.pid()));
            job
        },
    );
    agent.terminate();
    let reports = node.reports(2);
    let whose = jobs.each_ref().map(|job| {
        let (session, owner) = session_of(&node, &reports, job.pid());
        json!([session["identity"]["user"], owner])
    });
    assert_eq!(whose, [json!(["4242", 0]), json!(["alice", ALICE])]);
}

#[test]
fn a_program_that_was_not_its_users_leaves_no_trace_however_short_it_was() {
    let node = node();
    let tenants = Tenants::new(&node);
    // Like `sudo`, a program that its user cannot read is not that user's to trace.
    tenants.program("confidential", 0o711);
    let mut agent = node.agent("");
    let exec = |name| format!("exec {}", tenants.path(name));
    let mut job = tenants.job("script", ALICE);
    job.args(["fork", &(exec("confidential") + " pid"), "end", "join", "ready"]);
    job.args(["fork", &(exec("script") + " pid ready"), "end", "join"]);
    let mut job = tenants.start("job", &mut job);
    agent.wait_for(&format!("observing pid {} ", job.pid()));
    // So that the program has surely gone when the agent hears of it.
    agent.signal(Signal::STOP);
    job.step();
    agent.signal(Signal::CONT);
    job.step();
    eventually("the later child is recorded", || {
        node.records("process")
            .iter()
            .any(|record| record["command"].to_string().contains("script pid"))
    });
    let children = job.finish().ok().lines();
    let payload = &node.reports(1)[0]["payload"];
    agent.terminate();

    assert_eq!(process(payload, &children[1]["pid"])["exit"]["code"], 0);
    for kind in ["process", "usage", "file_faults", "exit"] {
        assert!(
            node.records(kind).iter().all(|record| record["pid"] != children[0]["pid"]),
            "{kind}"
        );
    }
    assert!(payload["coverage"].to_string().contains("programs_too_short"), "{payload:#}");
}

#[test]
fn with_the_daemon_sets_settings_only_the_holder_of_the_token_gets_metrics() {
    let read = |name| fs::read_to_string(source(&format!("../observer/deploy/kubernetes/{name}")));
    let [manifest, monitor] = ["agent.yaml", "pod-monitor.yaml"].map(|name| read(name).unwrap());
    let secret = "{ name: stormlog-observe-metrics, key: token }";
    let variable = format!(
        "STORMLOG_METRICS_TOKEN\n              valueFrom:\n                secretKeyRef: {secret}"
    );
    assert!(manifest.contains(&variable) && monitor.contains(&format!("credentials: {secret}")));

    let node = TestNode::new(TestBed::new().with("STORMLOG_METRICS_TOKEN", "sesame\n"));
    let agent = node.agent("--no-ebpf --listen 0");
    let endpoint = agent.endpoint();
    let status = |authorization: &str| {
        let request = ureq::get(format!("{}/metrics", endpoint.0));
        let request = request.header("Authorization", authorization).config();
        request.proxy(None).http_status_as_error(false).build().call().unwrap().status().as_u16()
    };
    let tries = ["Bearer sesame", "bearer sesame", "Bearer sesam", "Bearer ", "Basic sesame"];
    assert_eq!(tries.map(status), [200, 200, 401, 401, 401]);
    assert_eq!(["/metrics", "/healthz"].map(|path| endpoint.get(path).0), [401, 200]);
    agent.terminate();

    let mut blank = node.agent_command("--no-ebpf --listen 0 --duration 1s");
    let refused = RunOutput::of(blank.env("STORMLOG_METRICS_TOKEN", " "));
    assert!(refused.code == Some(1) && refused.stderr.contains("is blank"), "{refused:?}");
}

#[test]
fn grafana_gets_a_data_source_of_our_own_name() {
    let file = fs::read_to_string(source("../dashboards/provisioning/datasources/stormlog.yml"));
    let names = Vec::from_iter(file.unwrap().lines().filter_map(|line| {
        let (key, value) = line.trim_start_matches([' ', '-']).split_once(": ")?;
        ["name", "uid", "isDefault"].contains(&key).then(|| value.to_lowercase())
    }));
    assert!(names.len() == 2 && names.iter().all(|name| name.starts_with("stormlog")), "{names:?}");
}
