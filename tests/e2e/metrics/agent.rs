//! `--listen` under the agent, where jobs come and go.

use std::collections::BTreeSet;

use super::words;
use crate::harness::*;

/// An agent that serves, and jobs that it knows by their team.
struct MetricsAgent {
    agent: Running,
    endpoint: MetricsEndpoint,
    node: TestNode,
}

impl MetricsAgent {
    fn new() -> Self {
        let node = TestNode::new(TestBed::new());
        let agent = node.agent("--listen 0");
        Self { endpoint: agent.endpoint(), agent, node }
    }

    /// Starts it, and lets it go once it is observed.
    fn job(&mut self, team: &str, commands: &str) -> Running {
        let words = words(&format!("load; ready; {commands}"));
        let mut job =
            self.node.job(&mut self.agent, behind(&format!("env STORMLOG_TEAM={team}"), words));
        job.go_on();
        job
    }
}

#[test]
fn of_two_jobs_on_one_gpu_only_the_idle_one_is_idle_and_their_series_go_with_them() {
    let mut metrics = MetricsAgent::new();
    let endpoint = metrics.endpoint.clone();
    let busy =
        metrics.job("busy", "alloc a 4G; thread; repeat; launch; sleep 5; end; end; wait; exit 0");
    let idle = metrics.job("idle", "alloc a 1G; wait");
    let of = |scrape: &ScrapedMetrics, name, team| {
        scrape.value(&format!("stormlog_job_gpu_{name}"), &[("team", team), ("gpu", "0")])
    };
    endpoint.wait_for(
        "job_gpu_memory_bytes",
        &[("team", "busy"), ("gpu", "0")],
        Some((4u64 << 30) as f64),
    );
    let scrape = endpoint.until("time is booked", |scrape| {
        of(scrape, "idle_seconds_total", "idle") > Some(0.0)
            && of(scrape, "busy_seconds_total", "idle").is_some()
            && of(scrape, "busy_seconds_total", "busy") > Some(0.0)
    });
    assert_eq!(of(&scrape, "memory_bytes", "idle"), Some((1 << 30) as f64));
    assert_eq!(of(&scrape, "utilization_ratio", "idle"), Some(0.0));
    assert_eq!(of(&scrape, "busy_seconds_total", "idle"), Some(0.0));
    let infos = scrape.all("stormlog_job_info", &[]);
    let sessions = infos.iter().map(|info| info.label("session").to_owned());
    assert_eq!(BTreeSet::from_iter(sessions), BTreeSet::from_iter(metrics.node.sessions()));

    idle.finish().ok();
    let scrape = endpoint.wait_for("job_info", &[("team", "idle")], None);
    assert_eq!(scrape.value("stormlog_job_running", &[("team", "busy")]), Some(1.0));
    busy.finish().ok();
    endpoint.until("no job has a series", |scrape| scrape.count("stormlog_job_") == 0);
    let scrape = endpoint.wait_for("agent_jobs", &[], Some(0.0));
    assert_eq!(scrape.value("stormlog_agent_jobs_started_total", &[]), Some(2.0));
    assert!(scrape.sum("stormlog_host_gpu_seconds_total", &[]) > 0.0);
    metrics.agent.terminate();
}

#[test]
fn a_job_that_dies_of_an_oom_between_two_scrapes_can_still_be_alerted_on() {
    let mut metrics = MetricsAgent::new();
    let device = [("memory", "device")];
    metrics.endpoint.wait_for("host_ooms_total", &device, Some(0.0));
    metrics.job("well", "alloc a 1M").finish().ok();
    metrics.job("greedy", "alloc a 1T; exit 1").finish();
    metrics.node.reports(2);

    metrics.endpoint.wait_for("job_info", &[("team", "well")], None);
    let scrape = metrics.endpoint.wait_for("job_running", &[("team", "greedy")], Some(0.0));
    assert_eq!(scrape.value("stormlog_host_ooms_total", &device), Some(1.0));
    assert_eq!(
        scrape.value("stormlog_job_findings", &[("kind", "oom"), ("severity", "critical")]),
        Some(1.0)
    );
    assert!(scrape.value("stormlog_job_last_oom_timestamp_seconds", &device).is_some());
    metrics.agent.terminate();
}
