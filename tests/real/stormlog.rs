//! Stormlog itself reads what the observer wrote.

use std::collections::BTreeMap;
use std::fs;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::asset;
use crate::harness::*;

const KILLS: usize = 6;
/// From before the probes are live until after the second flush.
const LATEST_KILL_MS: u64 = 2500;

/// What Stormlog's loader gives for each session, held against the lines on disk.
fn load(bed: &TestBed) -> BTreeMap<String, Value> {
    load_sink(bed, &bed.out())
}

fn load_sink(bed: &TestBed, sink: &str) -> BTreeMap<String, Value> {
    let words = [asset("stormlog/bin/python"), source("real/read_sink.py"), sink.into()];
    let sessions: BTreeMap<String, Value> =
        serde_json::from_value(RunOutput::of(&mut bed.command(&words)).ok().json()).unwrap();

    let mut written = Vec::new();
    for path in files_under(sink).iter().filter(|path| path.extension() == Some("jsonl".as_ref())) {
        let text = fs::read_to_string(path).unwrap();
        written.extend(text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
    }
    for (id, session) in &sessions {
        assert_eq!(session["events"], of_session(&written, id).len(), "{id}");
        assert_eq!(session["warnings"], json!([]), "{id}");
    }
    let loaded: u64 = sessions.values().map(|session| number(&session["events"])).sum();
    assert_eq!(loaded, written.len() as u64);
    sessions
}

fn of_session<'a>(rows: &'a [Value], id: &str) -> Vec<&'a Value> {
    rows.iter().filter(|row| row["session_id"] == id).collect()
}

/// The same, and checks that `stormlog query` agrees. It reads other files, and hides its failures.
pub fn load_and_query(bed: &TestBed) -> BTreeMap<String, Value> {
    confirm(bed, load(bed))
}

fn query(bed: &TestBed, what: &str) -> Vec<Value> {
    let mut command = bed.command(&[&asset("stormlog/bin/stormlog"), "query"]);
    list(&RunOutput::of(command.args(what.split(' ')).args([&bed.out(), "--json"])).ok().json())
        .to_vec()
}

fn confirm(bed: &TestBed, sessions: BTreeMap<String, Value>) -> BTreeMap<String, Value> {
    let [listed, events, peaks] =
        ["sessions", "events", "summary --metric peak_device_used_bytes --group-by session"]
            .map(|what| query(bed, what));
    assert_eq!(listed.len(), sessions.len());
    for (id, session) in &sessions {
        let row = of_session(&listed, id)[0];
        assert_eq!([&row["status"], &row["event_count"]], [&session["status"], &session["events"]]);
        assert_eq!(session["events"], of_session(&events, id).len());
        let peak = of_session(&peaks, id).first().map_or(&Value::Null, |row| &row["value"]);
        assert_eq!(*peak, session["peak_bytes"]);
    }
    sessions
}

/// Checks the completed session that observed the workload with this tally.
#[track_caller]
fn assert_whole(sessions: &BTreeMap<String, Value>, tally: &Value) {
    let root = |session: &Value| session["report"]["payload"]["processes"][0]["pid"].clone();
    let session =
        sessions.values().find(|session| root(session) == tally["pid"]).expect("no such session");
    assert_eq!(session["status"], "completed");
    assert_eq!(session["peak_bytes"], tally["device_memory"]["peak_bytes"]);
    assert!(number(&session["events"]) >= 3, "a start, a sample and a stop");
    assert_totals(&session["report"]["payload"], tally);
}

#[test]
fn a_session_loads_with_its_events_its_peak_and_its_report() {
    let bed = TestBed::new();
    let job = ["alloc a 1G", "sleep 1200", "alloc b 2G", "sleep 1200", "free b", "tally"];
    let tally = bed.run("", &script(&job)).ok().json();
    assert_whole(&load_and_query(&bed), &tally);
}

#[test]
fn a_peak_shorter_than_the_interval_is_the_peak() {
    let bed = TestBed::new();
    let job = ["alloc a 1G", "sleep 300", "alloc b 5G", "free b", "sleep 300", "tally"];
    let tally = bed.run("--interval 5s", &script(&job)).ok().json();
    assert_whole(&load_and_query(&bed), &tally);
}

#[test]
fn an_oom_is_listed_once_and_adds_no_session() {
    let bed = TestBed::new();
    let job = ["alloc model 12G", "sleep 1200", "alloc batch 6G", "exit 1"];
    assert_eq!(bed.run("", &script(&job)).code, Some(1));
    let sessions = load_and_query(&bed);
    let (id, session) = sessions.first_key_value().unwrap();
    assert_eq!(session["report"]["findings"][0]["kind"], "oom");

    for dir in [&bed.out(), "stormlog-out", "."] {
        let query = |what| {
            let words = [&asset("stormlog/bin/stormlog"), "query", what, dir, "--json"];
            list(&RunOutput::of(&mut bed.command(&words)).ok().json()).to_vec()
        };
        let [oom] = query("ooms").try_into().unwrap();
        assert_eq!([&oom["session_id"], &oom["reason"]], [id, "driver_allocation_failed"]);
        let [listed] = query("sessions").try_into().unwrap();
        assert_eq!(
            [&listed["status"], &listed["oom_bundle_count"]],
            [&json!("completed"), &json!(1)]
        );
        assert_eq!(session["events"], query("events").len(), "{dir}");
        let [issue] = query("issues").try_into().unwrap();
        assert_eq!(issue["kind"], "oom", "{issue}");
    }
}

#[test]
fn two_observers_share_a_directory() {
    let bed = TestBed::new();
    // On a device each, since Stormlog's figure is the whole device's.
    let targets = [0, 1].map(|device| {
        let (choose, allocate) = (format!("device {device}"), format!("alloc a {}G", device + 1));
        bed.start(&script(&["load", "ready", &choose, &allocate, "sleep 1500", "tally"]))
    });
    let observers = targets.each_ref().map(|target| bed.attach(target, ""));
    let targets = targets.map(|mut target| {
        target.go_on();
        target
    });
    let tallies = targets.map(|target| target.finish().ok().json());
    for observer in observers {
        observer.finish().ok();
    }

    let sessions = load_and_query(&bed);
    assert_eq!(sessions.len(), 2);
    for tally in &tallies {
        assert_whole(&sessions, tally);
    }
}

#[test]
fn each_session_of_an_agent_is_a_sink_and_is_found_once() {
    let node = TestNode::new(TestBed::new());
    let mut agent = node.agent("");
    let work = ["load", "ready", "alloc a 1G", "sleep 1200", "tally"];
    let tally = node.job(&mut agent, script(&work)).finish().ok().json();
    agent.wait_for("finished");
    let mut job = node.job(&mut agent, script(&["load", "ready", "alloc a 20G", "ready"]));
    job.step();
    eventually("the OOM is on disk", || !query(&node, "ooms").is_empty());
    agent.signal(Signal::KILL);
    agent.finish();
    drop(job);
    let agent = node.agent("");
    eventually("it is repaired", || {
        query(&node, "sessions").iter().all(|session| session["status"] != "running")
    });
    agent.terminate();

    let folder = |id: &String| format!("{}/observe/{id}", node.out());
    let ids = node.sessions();
    let sessions =
        confirm(&node, ids.iter().flat_map(|id| load_sink(&node, &folder(id))).collect());
    assert_eq!(sessions.len(), 2);
    assert_whole(&sessions, &tally);
    let [oom] = query(&node, "ooms").try_into().unwrap();
    assert_eq!(sessions[oom["session_id"].as_str().unwrap()]["status"], "interrupted");
    let attachments = query(&node, "attachments");
    for id in &ids {
        let leads_home = |attachment: &&Value| attachment["path"] == folder(id);
        assert!(of_session(&attachments, id).iter().any(leads_home), "{attachments:#?}");
    }
}

#[test]
fn the_directory_loads_whenever_the_observer_is_killed() {
    let bed = TestBed::new();
    let short_job = || bed.run("", &script(&["alloc a 1G", "tally"])).ok().json();
    let before = short_job();
    let churn = ["load", "ready", "repeat", "alloc a 64M", "launch", "sleep 5", "free a", "end"];
    let mut target = bed.start(&script(&churn));
    target.go_on();

    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..KILLS {
        let mut command = bed.observer(&format!("--pid {}", target.pid()));
        let mut observer = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        sleep(Duration::from_millis(random.u64(..LATEST_KILL_MS)));
        observer.kill().unwrap();
        assert_eq!(observer.wait().unwrap().code(), None, "it had ended by itself");
        assert_whole(&load(&bed), &before);
    }
    // However slow the machine, this one has seen the job's memory when it dies.
    let observer = bed.attach(&target, "--job-id last");
    eventually("it has written a sample", || {
        let mut texts =
            files_under(bed.out()).into_iter().filter_map(|path| fs::read_to_string(path).ok());
        let held = format!(r#""device_used_bytes":{}"#, 64 << 20);
        texts
            .any(|text| text.lines().any(|line| line.contains(r#""last""#) && line.contains(&held)))
    });
    observer.signal(Signal::KILL);
    observer.finish();
    let killed = bed.payload()["session"]["id"].as_str().unwrap().to_owned();
    assert_eq!(load(&bed)[&killed]["peak_bytes"], 64 << 20);
    drop(target);

    // The next writer repairs the manifest.
    let after = short_job();
    let sessions = load_and_query(&bed);
    for tally in [&before, &after] {
        assert_whole(&sessions, tally);
    }
    let interrupted =
        sessions.values().filter(|session| session["status"] == "interrupted").count();
    assert_eq!(interrupted, sessions.len() - 2);
    assert_eq!(sessions[&killed]["status"], "interrupted");
}
