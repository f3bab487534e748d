//! An agent that is confined to a cgroup of the test's own, and jobs inside it.

use std::fs;
use std::ops::Deref;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use super::{RunOutput, Running, TestBed, TestCgroup, eventually};

pub struct TestNode {
    pub cgroup: TestCgroup,
    bed: TestBed,
}

impl Deref for TestNode {
    type Target = TestBed;

    fn deref(&self) -> &TestBed {
        &self.bed
    }
}

impl TestNode {
    pub fn new(bed: TestBed) -> Self {
        let name = format!("stormlog-test-{}", uuid::Uuid::new_v4().simple());
        Self { cgroup: TestCgroup::new("memory", &name), bed }
    }

    pub fn agent_command(&self, options: &str) -> Command {
        self.observer(&format!("agent --cgroup {} {options}", self.cgroup.path()))
    }

    /// Starts the agent, and waits until it is looking for jobs.
    pub fn agent(&self, options: &str) -> Running {
        Running::until("observing", &mut self.agent_command(options))
    }

    pub fn job_command(&self, words: Vec<String>) -> Command {
        self.command(&self.cgroup.around(words))
    }

    /// Starts a workload that says `ready`, and waits until the agent observes it as a new job.
    pub fn job(&self, agent: &mut Running, words: Vec<String>) -> Running {
        let job = Running::until("ready", &mut self.job_command(words));
        agent.wait_for(&format!("observing pid {} ", job.pid()));
        job
    }

    /// The ids of the sessions on disk.
    pub fn sessions(&self) -> Vec<String> {
        let entries = fs::read_dir(Path::new(&self.out()).join("observe")).into_iter().flatten();
        let folders = entries.flatten().filter(|entry| entry.path().is_dir());
        folders.map(|folder| folder.file_name().into_string().unwrap()).collect()
    }

    /// The reports of the sessions that have ended, oldest first, once there are this many.
    pub fn reports(&self, count: usize) -> Vec<Value> {
        let read = |id: String| fs::read(format!("{}/observe/{id}/report.json", self.out())).ok();
        let mut reports: Vec<Value> = Vec::new();
        eventually(&format!("{count} sessions have ended"), || {
            let texts = self.sessions().into_iter().filter_map(read);
            reports = texts.map(|text| serde_json::from_slice(&text).unwrap()).collect();
            reports.len() >= count
        });
        reports.sort_by_key(|report| report["payload"]["session"]["start_ns"].as_u64());
        reports
    }
}

impl Running {
    /// Sends SIGTERM, and expects success.
    pub fn terminate(self) -> RunOutput {
        self.signal(Signal::TERM);
        self.finish().ok()
    }
}
