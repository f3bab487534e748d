//! `payload.profile`: where the sampled threads spent their CPU time.

use observer_model::Pid;
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProfileSummary {
    /// Whether the job was sampled, which slows it.
    pub perturbed: bool,
    pub problem: Option<String>,
    pub samples: u64,
    pub lost_samples: u64,
    /// The busiest first.
    pub processes: Vec<ProcessProfile>,
    /// Whether rare entries or processes were dropped to make room.
    pub truncated: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProcessProfile {
    pub pid: Pid,
    pub rank: Option<u32>,
    pub samples: u64,
    pub cpu_ns: u64,
    pub threads: Vec<ProfileEntry>,
    pub python_functions: Vec<ProfileEntry>,
    pub python_lines: Vec<ProfileEntry>,
    /// Time by the nearest Python line that the job's author can change.
    pub own_lines: Vec<ProfileEntry>,
    pub native_functions: Vec<ProfileEntry>,
    pub stacks: Vec<ProfileStack>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProfileEntry {
    pub name: String,
    /// Of the process's CPU time: with this innermost, and with this anywhere in the stack.
    pub share: f64,
    pub total_share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProfileStack {
    pub share: f64,
    pub python: Vec<String>,
    pub native: Vec<String>,
}
