//! The record of where `--cpu-profile` found a process's threads.

use serde::{Deserialize, Serialize};

use super::Pid;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub pid: Pid,
}

impl Profile {
    pub(super) fn standing_key(&self) -> Option<String> {
        None
    }
}
