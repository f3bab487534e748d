//! Jobs of several ranks.

use std::fs;

use serde_json::Value;

use super::{RunOutput, Running, TestBed, list, number, script, sim};

/// The words that run one scripted rank of `size`, on its own GPU and in the job's communicator.
pub fn nccl_rank(rank: u32, size: u32, commands: &[&str]) -> Vec<String> {
    let who = format!("env RANK={rank} LOCAL_RANK={rank} WORLD_SIZE={size}");
    // A real rank takes seconds to start, in which its probes arrive.
    let join = [
        "sleep 1000",
        &format!("device {rank}"),
        "sync-mode block",
        &format!("comm {rank} {size}"),
    ];
    who.split(' ').map(String::from).chain(script(&[&join, commands].concat())).collect()
}

/// The words that run all these at once, and wait for them.
pub fn together(commands: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    let line = |words: Vec<String>| format!("'{}' & ", words.join("' '"));
    let lines: String = commands.into_iter().map(line).collect();
    vec!["sh".into(), "-c".into(), format!("{lines}wait")]
}

/// The ranks that findings of this kind name.
pub fn named(report: &Value, kind: &str) -> Vec<u64> {
    let findings = list(&report["findings"]).iter().filter(|finding| finding["kind"] == kind);
    findings.map(|finding| number(&finding["metrics"]["rank"])).collect()
}

impl TestBed {
    /// Observes each list of pids into a directory of its own, as two hosts would, with the second
    /// one's clock `ahead_s` ahead.
    pub fn attach_two_hosts(&self, pids: [String; 2], ahead_s: i64, options: &str) -> [Running; 2] {
        fs::write(self.path("clock"), ahead_s.to_string()).unwrap();
        [0, 1].map(|host| {
            let mut observer =
                self.observer(&format!("--pid {} --out host{host} {options}", pids[host]));
            if host == 1 {
                observer.env("LD_PRELOAD", sim("lib/libwallclock.so"));
            }
            Running::until("observing", observer.env("WALL_CLOCK_FILE", self.path("clock")))
        })
    }

    /// The report on both of those, whose estimate of the clocks is checked.
    pub fn join_two_hosts(&self, ahead_s: i64) -> Value {
        let report = RunOutput::of(&mut self.observer("analyze host1 host0 --json")).json();
        let clock = &report["payload"]["ranks"]["clocks"][1];
        let offset_ns = clock["offset_ns"].as_i64().unwrap_or_else(|| panic!("{report:#}"));
        // Each session pairs the wall clock with the monotonic one by two readings.
        let allowed_ns = number(&clock["uncertainty_ns"]) + 100_000;
        assert!(offset_ns.abs_diff(ahead_s * 1_000_000_000) <= allowed_ns, "{clock}");
        report
    }
}
