//! Jobs of other users, in cgroups below a node's.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Running, TestNode, sim};

/// Make this before its jobs, so that they have gone when it removes their cgroups.
pub struct Tenants {
    /// Holds the workload and the driver, where any user can reach them.
    shared: tempfile::TempDir,
    cgroup: PathBuf,
}

impl Tenants {
    pub fn new(node: &TestNode) -> Self {
        let shared = tempfile::tempdir().unwrap();
        fs::set_permissions(shared.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let this = Self { shared, cgroup: node.cgroup.path().into() };
        this.install("lib/libcuda.so.1", "libcuda.so.1", 0o755);
        this.program("script", 0o755);
        this
    }

    fn install(&self, from: &str, name: &str, mode: u32) {
        let path = self.shared.path().join(name);
        fs::copy(sim(from), &path).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    }

    /// Copies the scripted workload to that name.
    pub fn program(&self, name: &str, mode: u32) {
        self.install("bin/script", name, mode);
    }

    /// Where that program is.
    pub fn path(&self, program: &str) -> String {
        self.shared.path().join(program).display().to_string()
    }

    /// A job that inherits no variable, and loads the driver once [`Self::start`] has moved it.
    pub fn job(&self, program: &str, uid: u32) -> Command {
        let load = format!("load {}/libcuda.so.1", self.shared.path().display());
        let mut command = Command::new(self.shared.path().join(program));
        command.args(["ready", &load, "ready"]).env_clear().current_dir("/").uid(uid).gid(uid);
        command
    }

    /// Runs a job in a cgroup below the node's, until it has loaded the driver.
    pub fn start(&self, below: &str, job: &mut Command) -> Running {
        let cgroup = self.cgroup.join(below);
        fs::create_dir_all(&cgroup).unwrap();
        let mut running = Running::until("ready", job);
        fs::write(cgroup.join("cgroup.procs"), running.pid().to_string()).unwrap();
        running.step();
        running
    }
}

impl Drop for Tenants {
    fn drop(&mut self) {
        remove_below(&self.cgroup);
    }
}

fn remove_below(cgroup: &Path) {
    for entry in fs::read_dir(cgroup).into_iter().flatten().flatten() {
        remove_below(&entry.path());
        let _ = fs::remove_dir(entry.path());
    }
}
