//! The agent's settings, from its file and its options.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::rules::AgentRules;
use crate::session::SessionSettings;

pub struct AgentConfig {
    /// When false, nothing is observed and nothing stays in the kernel.
    pub enabled: bool,
    /// How many jobs are observed at once.
    pub max_jobs: usize,
    pub rules: AgentRules,
    pub listen: Option<SocketAddr>,
    pub settings: SessionSettings,
    /// `cuda-checkpoint`, if that is why the settings have no probes.
    pub checkpoint_tool: Option<PathBuf>,
}
