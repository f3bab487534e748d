//! Records from polling procfs, cgroups and sysfs.

use serde::{Deserialize, Serialize};

use super::Pid;

/// One process by procfs. Counters leave out its children.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProcessSample {
    pub pid: Pid,
    pub anonymous_bytes: Option<u64>,
    pub file_bytes: Option<u64>,
    pub shared_bytes: Option<u64>,
    pub swap_bytes: Option<u64>,
    pub cpu_user_ns: Option<u64>,
    pub cpu_system_ns: Option<u64>,
    pub minor_faults: Option<u64>,
    pub major_faults: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub thread_count: Option<u32>,
    /// The threads that used the most CPU since the last sample.
    pub busiest_threads: Vec<ThreadCpu>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ThreadCpu {
    pub tid: u32,
    pub name: String,
    pub cpu_ns: u64,
}

/// Where a process may run, and where its memory is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Numa {
    pub pid: Pid,
}

/// A cgroup that holds an observed process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct CgroupSample {
    pub path: String,
}

/// The whole machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct HostSample {}
