//! The record of a job that has stopped making progress.

use serde::{Deserialize, Serialize};

use super::Pid;

/// What two stack snapshots of each process showed, while the job made no progress. The whole
/// stacks are in the `thread` records beside it. It is written again, at growing intervals, while
/// the stall lasts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// The last progress, or else the start of the session.
    pub since_ns: u64,
    /// Set when `--stall-timeout` ends the command for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_ns: Option<u64>,
    pub processes: Vec<StalledProcess>,
}

/// One process of a stalled job, described by the thread that waits, or else by its main thread.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StalledProcess {
    pub pid: Pid,
    pub tid: Option<u32>,
    pub activity: Activity,
    /// The wait that both snapshots found it in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<Wait>,
    /// The nearest line of the job's own, such as `train.py:41 in step`.
    pub place: Option<String>,
    /// It has NCCL or RCCL mapped.
    pub has_nccl: bool,
    /// It has the threads of a process group, which a forked data loader does not inherit.
    pub has_group: bool,
    /// One of its Python threads waits for a request.
    #[serde(default)]
    pub listens: bool,
    /// It is a worker, such as a data loader's, in the middle of a piece of work.
    #[serde(default)]
    pub has_task: bool,
    /// Its Python code is in no wait that a child process could end.
    #[serde(default)]
    pub ignores_children: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    /// It did not wake between the snapshots.
    Sleeping,
    /// It woke, and went back to sleep in the same place.
    Polling,
    /// On a CPU, and in the same place.
    Spinning,
    /// It moved on, or read or wrote.
    Working,
    DiskSleep,
    Stopped,
    Exited,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub kind: WaitKind,
    /// Such as `all_reduce` or `cuStreamSynchronize`.
    pub function: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    Collective,
    Gpu,
    /// For a batch from a `DataLoader`'s worker process.
    Worker,
    /// For a socket or a pipe, as an idle server does.
    Input,
}
