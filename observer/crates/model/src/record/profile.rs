//! The record of where `--cpu-profile` found a process's threads.

use serde::{Deserialize, Serialize};

use super::{Frame, Pid};

/// The name of the profiler in `health` records.
pub const PROFILER: &str = "cpu_profile";

/// The samples of one process from `start_ns` to the record's time. They are in no other record.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub pid: Pid,
    pub start_ns: u64,
    pub frames: Vec<Frame>,
    pub stacks: Vec<SampledStack>,
    /// Samples that came faster than they could be read.
    pub lost: u64,
}

/// One thread's samples that had the same stacks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SampledStack {
    pub tid: u32,
    pub thread: String,
    /// Indices into `frames`, innermost first.
    pub python: Vec<u32>,
    pub native: Vec<u32>,
    pub count: u64,
    /// The CPU time that they stand for.
    pub cpu_ns: u64,
}
