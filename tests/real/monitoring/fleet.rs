//! Two nodes under one Prometheus, with jobs that come and go.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Instant, SystemTime};

use super::answers;
use super::dashboard::{Dashboard, QueryRange, text};
use super::prometheus::{Prometheus, promtool};
use crate::harness::*;

/// Of each release of `search`: its name, its milliseconds of work a step, and its launches a step.
pub const RELEASES: [(&str, u32, u32); 2] = [("v1", 200, 10), ("v2", 100, 4)];
const RELEASE_MS: u32 = 5000;

/// What the test itself saw of its workloads.
pub struct GroundTruth {
    /// Since the first jobs took their memory.
    pub held_seconds: f64,
    /// Of each release.
    pub step_seconds: [f64; 2],
    /// The sessions in node a's directory.
    pub sessions: Vec<String>,
}

/// A node, and its agent.
struct Host {
    agent: Running,
    node: TestNode,
}

impl Host {
    const OPTIONS: &str = "--listen 0 --label cluster=east";

    fn new(gpus: &str) -> Self {
        let node = TestNode::new(TestBed::new().with("SIMGPU_DEVICES", gpus));
        Self { agent: node.agent(Self::OPTIONS), node }
    }

    fn restart(self) -> Self {
        self.agent.terminate();
        Self { agent: self.node.agent(Self::OPTIONS), node: self.node }
    }

    /// Starts a process that waits for `go_on`. `keys` are its variables, less `STORMLOG_`.
    fn process(&self, keys: &str, rank: Option<(u32, u32)>, commands: &[&str]) -> Running {
        let words = match rank {
            Some((rank, size)) => nccl_rank(rank, size, &[&["ready"], commands].concat()),
            None => script(&[&["load", "ready"], commands].concat()),
        };
        let pairs = keys.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        let markers = self.node.path(&format!("markers {keys}"));
        fs::File::options().append(true).create(true).open(&markers).unwrap();
        let mut command = self.node.job_command(words);
        command.envs(pairs.map(|(key, value)| (format!("STORMLOG_{key}"), value)));
        Running::spawn(command.env("STORMLOG_MARKERS", markers))
    }

    /// The same, once it is observed.
    fn job(&mut self, keys: &str, commands: &[&str]) -> Running {
        let mut job = self.process(keys, None, commands);
        job.wait_for("ready");
        self.agent.wait_for(&format!("observing pid {} ", job.pid()));
        job
    }
}

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as f64 / 1000.0
}

/// Three ranks in lock step, on GPUs 0 to 2, of which rank 2 works four times as long.
fn training(host: &Host) -> Vec<Running> {
    let keys = "JOB_ID=train RUN_ID=run-7 TEAM=vision WORKLOAD=resnet ENVIRONMENT=prod";
    let rank = |rank: u32| {
        let mark = |fields: &str| format!(r#"mark {{"rank": {rank}, {fields}}}"#);
        let work = if rank == 2 { "sleep 200" } else { "sleep 50" };
        let commands = [
            &["alloc weights 2G", "kernel-time 4", "repeat", "repeat 10", work][..],
            &["copy to-device 1M", "launch 5", "allreduce 1M", "sync"],
            &[&mark(r#""step": %i, "tokens": 100, "loss": 0.5"#), "end"],
            &[&mark(r#""begin": "checkpoint""#), "sleep 20", &mark(r#""end": "checkpoint""#)],
        ];
        host.process(keys, Some((rank, 3)), &commands.concat())
    };
    (0..3).map(rank).collect()
}

/// Runs one release to its end, and gives the time that a step took.
fn release(
    host: &mut Host,
    prometheus: &Prometheus,
    (name, ms, launches): (&str, u32, u32),
) -> f64 {
    let steps = RELEASE_MS / ms;
    let keys =
        format!("JOB_ID=search-{name} TEAM=search WORKLOAD=search ENVIRONMENT=prod RELEASE={name}");
    let size = if name == "v1" { "alloc index 1G" } else { "alloc index 1536M" };
    let (sleep, launch) = (format!("sleep {}", ms - 20), format!("launch {launches}"));
    let step =
        [&sleep, "spin 20", &launch, "copy to-device 1M", r#"mark {"step": 1, "tokens": 10}"#];
    let between = ["ready", "mark serve", &format!("repeat {steps}")];
    let commands = [&[size, "mark warm"], &step[..], &between, &step, &["end", "ready"]];
    let mut job = host.job(&keys, &commands.concat());
    // Prometheus sees the counters before and after, so their increase is the whole of the work.
    let scraped =
        |steps| format!(r#"stormlog_job_steps_total{{release="{name}"}} offset 2s == {steps}"#);
    job.step();
    prometheus.wait_for(&scraped(1));
    let start = Instant::now();
    job.step();
    let step_seconds = start.elapsed().as_secs_f64() / f64::from(steps);
    prometheus.wait_for(&scraped(steps + 1));
    job.finish().ok();
    step_seconds
}

fn assert_promtool_accepts(host: &Host) {
    let path = host.node.path("scrape");
    fs::write(&path, host.agent.endpoint().scrape().text).unwrap();
    RunOutput::of(promtool("check metrics").stdin(fs::File::open(path).unwrap())).ok();
}

/// Each query must have an answer in one of its dashboard's views: no one job has everything.
fn assert_every_query_answers(range: QueryRange) {
    let mut silent = BTreeSet::new();
    // That one has a test of its own.
    for dashboard in Dashboard::all().into_iter().filter(|dashboard| dashboard.name != "inference")
    {
        let open = |chosen: &[(&str, &str)]| range.open(&dashboard.name, chosen);
        let views = match &*dashboard.name {
            "job" => vec![open(&[("job", "train")]), open(&[("job", "leaky")])],
            "node" => vec![open(&[("node", "a")])],
            _ => vec![open(&[])],
        };
        for panel in dashboard.panels() {
            for target in list(&panel["targets"]) {
                if views.iter().all(|view| view.run(target).is_empty()) {
                    let (title, id) = (text(&panel["title"]), text(&target["refId"]));
                    silent.insert(format!("{}: {title}/{id}", dashboard.name));
                }
            }
        }
    }
    assert!(silent.is_empty(), "no data in {silent:#?}");
}

#[test]
fn every_panel_has_data_and_the_known_answers_while_jobs_come_and_go() {
    let start = now();
    let (mut a, mut b) = (Host::new("4"), Host::new("2"));
    let [at_a, at_b] = [&a, &b].map(|host| host.agent.endpoint());
    let prometheus = Prometheus::start(&[("a", at_a.address()), ("b", at_b.address())]);

    // Node a trains, while two idle jobs share GPU 3. One of them has no label at all.
    let mut staying = training(&a);
    staying.push(a.job("JOB_ID=notebook TEAM=speech", &["device 3", "alloc model 4G", "wait"]));
    staying.push(a.job("", &["device 3", "alloc model 512M", "wait"]));
    for job in &mut staying[..3] {
        job.wait_for("ready");
    }
    // A job on both nodes, which leaks 20 MiB/s on b.
    let leaky = "JOB_ID=leaky TEAM=search";
    staying.push(a.job(leaky, &["wait"]));
    staying.push(b.job(leaky, &["device 1", "repeat", "alloc leak 2M", "launch", "sleep 100"]));
    prometheus.wait_for("sum(stormlog_job_processes) == 7");
    for job in &mut staying {
        job.go_on();
    }
    let held_since = now();

    let faults = "xid 1 79\necc 1 double\nset throttle_reasons 64 2\nset pcie_replays 3 0\n";
    prometheus.wait_for(r#"count(stormlog_gpu_link_errors_total{instance="a"} offset 1s)"#);
    a.node.steer_nvml(faults);
    let oom = b
        .job("JOB_ID=greedy TEAM=search WORKLOAD=index RELEASE=v1", &["alloc all 64G", "exit 1"])
        .finish();
    assert_eq!(oom.code, Some(1));
    let before = release(&mut b, &prometheus, RELEASES[0]);
    prometheus.wait_for("stormlog_host_ooms_total == 1");
    assert_promtool_accepts(&b);

    // The upgrade restarts b's agent, so its counters start again and the leak gets a new session.
    let mut b = b.restart();
    prometheus.scrape_instead(&[("a", at_a.address()), ("b", b.agent.endpoint().address())]);
    let stuck = [&["launch", "allreduce 1M", "sync"][..], &["wait"]];
    for (rank, commands) in (0..).zip(stuck) {
        staying.push(b.process("JOB_ID=stuck TEAM=search", Some((rank, 2)), commands));
    }
    for rank in staying.iter_mut().rev().take(2) {
        rank.wait_for("ready");
    }
    prometheus.wait_for(r#"sum(stormlog_job_processes{job_id="stuck"}) == 2"#);
    for rank in staying.iter_mut().rev().take(2) {
        rank.go_on();
    }
    let after = release(&mut b, &prometheus, RELEASES[1]);

    for query in answers::SETTLED {
        prometheus.wait_for(query);
    }
    let end = now();
    assert_promtool_accepts(&a);
    let sessions = a.node.sessions();
    let truth =
        GroundTruth { held_seconds: end - held_since, step_seconds: [before, after], sessions };
    drop(staying);
    for host in [a, b] {
        host.agent.terminate();
    }

    let range = QueryRange { prometheus: &prometheus, start, end };
    assert_every_query_answers(range);
    answers::check(range, &truth);
}
