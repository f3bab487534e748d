//! The records of the stack sampler.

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

/// Where the thread that leads a Python process was, by the wall clock, from `start_ns` on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WallProfile {
    pub pid: Pid,
    pub start_ns: u64,
    pub frames: Vec<Frame>,
    pub stacks: Vec<WallStack>,
    /// In order: the milliseconds since the sample before, and an index into `stacks`.
    pub samples: Vec<(u32, u32)>,
    /// The same for the workers that the thread was waiting for, one in each such sample.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workers: Vec<(u32, u32)>,
}

/// What a thread was doing, and indices into the record's `frames`, innermost first.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WallStack(pub ThreadState, pub Vec<u32>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ThreadState {
    /// On a CPU, or waiting for one.
    Running,
    Asleep,
    /// Held inside the GPU's driver, spinning or asleep.
    GpuWait,
    /// Python's garbage collector is at work.
    Collecting,
}
