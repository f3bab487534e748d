//! The agent's settings, from its file and its options.

use std::net::SocketAddr;
use std::path::PathBuf;

use super::Rules;
use crate::session::Settings;

pub struct Config {
    /// When false, nothing is observed and nothing stays in the kernel.
    pub enabled: bool,
    /// Observed at once.
    pub max_jobs: usize,
    pub rules: Rules,
    pub listen: Option<SocketAddr>,
    pub settings: Settings,
    /// `cuda-checkpoint`, if that is why the settings have no probes.
    pub checkpoint_tool: Option<PathBuf>,
}
