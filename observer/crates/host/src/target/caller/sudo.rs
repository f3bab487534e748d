//! The `sudo` process above us. The kernel still has the environment that it was started with.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use observer_model::Pid;
use procfs::process::Process;

use crate::target::{ProcView, parent_of};

/// The most that the kernel allows for arguments and environment together.
const MAX_BYTES: u64 = 6 << 20;
const MAX_ANCESTORS: usize = 64;

pub(super) struct Sudo {
    pub pid: u32,
    /// As in `/proc/PID/environ`.
    pub environment: Vec<u8>,
    /// Its command line, without our own arguments.
    pub words: Vec<OsString>,
    /// The caller's process that started it, such as their shell.
    pub parent: Option<Process>,
}

/// The user and group that called sudo, if it has made us root.
pub(super) fn caller_ids() -> Option<(u32, u32)> {
    let id = |name| env::var(name).ok()?.parse().ok();
    rustix::process::geteuid().is_root().then_some((id("SUDO_UID")?, id("SUDO_GID")?))
}

/// False if it ran a shell, a script or a wrapper, which then ran us.
pub(super) fn ran_us_directly() -> bool {
    let name = |path: &[u8]| Path::new(OsStr::from_bytes(path)).file_name().map(OsStr::to_owned);
    let (Some(command), Some(ours)) = (env::var_os("SUDO_COMMAND"), env::args_os().next()) else {
        return false;
    };
    let (command, ours) = (command.as_bytes(), ours.as_bytes());
    // Our own path may have a space in it.
    let is_as_typed = command.strip_prefix(ours).is_some_and(|rest| rest.starts_with(b" "));
    is_as_typed || command.split(|&byte| byte == b' ').next().and_then(name) == name(ours)
}

impl Sudo {
    /// Only the nearest counts, and only if `uid` called it: no command may get the variables of
    /// anyone but the user that it runs as.
    pub fn find(uid: u32) -> Option<Self> {
        let ancestors = std::iter::successors(Some(Pid(std::process::id())), |&pid| parent_of(pid));
        let ancestors = ancestors.skip(1).take(MAX_ANCESTORS);
        let mut ancestors = ancestors.map_while(|pid| Process::new(pid.0 as i32).ok());
        let sudo = ancestors.find(is_sudo)?;
        // sudo changes its ids, and this is the real one at its exec.
        if sudo.auxv().ok()?.get(&libc::AT_UID) != Some(&uid.into()) {
            return None;
        }
        let read = |name| ProcView::main_thread(Pid(sudo.pid as u32)).read(name, MAX_BYTES).ok();
        let mut words = Vec::from_iter(entries(&read("cmdline")?).map(OsStr::to_owned));
        let ours = Vec::from_iter(env::args_os().skip(1).filter(|argument| !argument.is_empty()));
        if words.ends_with(&ours) {
            words.truncate(words.len() - ours.len());
        }
        // With `use_pty` there are two: the nearer one is its monitor, a fork of the other.
        let parent = ancestors.find(|ancestor| !is_sudo(ancestor));
        let parent =
            parent.filter(|process| process.status().is_ok_and(|status| status.euid == uid));
        Some(Self { pid: sudo.pid as u32, environment: read("environ")?, words, parent })
    }
}

/// Its file may also be `sudo.ws` or `sudo-rs`, or have been deleted by an upgrade.
fn is_sudo(process: &Process) -> bool {
    let is_named = |name: &OsStr| name.as_bytes().starts_with(b"sudo");
    process.exe().is_ok_and(|program| program.file_name().is_some_and(is_named))
        && process.auxv().is_ok_and(|auxv| auxv.get(&libc::AT_EUID) == Some(&0))
}

/// The strings of a list in `/proc`, except the empty ones.
pub(super) fn entries(list: &[u8]) -> impl Iterator<Item = &OsStr> {
    list.split(|&byte| byte == 0).filter(|entry| !entry.is_empty()).map(OsStr::from_bytes)
}
