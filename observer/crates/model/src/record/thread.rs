//! The record of what one thread was doing.

use serde::{Deserialize, Serialize};

use super::{Frame, Pid};

/// One thread at one moment, read without stopping it. `diagnose` and a stall write these.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Thread {
    pub pid: Pid,
    /// The number of the stack snapshot. A later snapshot of a process replaces an earlier one.
    #[serde(default)]
    pub look: u32,
    /// `None`, as are the next three, for a Python thread that matches none of the kernel's.
    pub tid: Option<u32>,
    pub name: Option<String>,
    /// Such as `running`, `sleeping` or `disk sleep`.
    pub state: Option<String>,
    /// The kernel function in which it sleeps.
    pub wchan: Option<String>,
    /// Innermost first. `None` where there is no interpreter that we can read.
    pub python_stack: Option<Vec<Frame>>,
    /// Innermost first. `None` for a thread that was running, and could not be sampled.
    pub native_stack: Option<Vec<Frame>>,
}
