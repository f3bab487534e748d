//! Telling whether this node checkpoints its GPU jobs.
//!
//! The first hit of a probe gives a process a `[uprobes]` mapping for life, and CRIU refuses to
//! dump one.

use std::env;
use std::path::{Path, PathBuf};

use observer_host::target::ProcView;
use observer_model::Pid;

const TOOL: &str = "cuda-checkpoint";
/// Where CRIU's plugin would find it. A service's own `PATH` may be shorter.
const FOLDERS: [&str; 7] = [
    "/usr/local/sbin",
    "/usr/local/bin",
    "/usr/sbin",
    "/usr/bin",
    "/sbin",
    "/bin",
    "/usr/local/cuda/bin",
];

/// Finds `cuda-checkpoint` on our own `PATH`, or in a usual place on the node, whose files a
/// container sees through pid 1.
pub fn checkpoint_tool() -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(FOLDERS.map(PathBuf::from));
    let is_on_node = |file: &Path| ProcView::main_thread(Pid(1)).open_file(file).is_ok();
    folders.map(|folder| folder.join(TOOL)).find(|file| file.is_file() || is_on_node(file))
}
