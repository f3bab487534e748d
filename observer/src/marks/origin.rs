//! Opening the marker file that a process names, with no more right to it than the process has.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    thread,
};

use procfs::process::Process;
use rustix::thread::{CapabilitySet, Gid, capabilities, set_capabilities, set_thread_groups};

use super::VARIABLE;
use crate::{
    record::Pid,
    target::{Invocation, View, lacking},
};

pub(super) struct Origin {
    pub pid: Pid,
    /// As the process sees it.
    pub path: PathBuf,
    /// The device and inode of its root.
    root: (u64, u64),
    user: Credentials,
}

#[derive(PartialEq)]
struct Credentials {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    reads_everything: bool,
}

impl Origin {
    /// `None` if it names no file, or has gone.
    pub fn of(pid: Pid) -> Option<Self> {
        let view = View::live(pid)?;
        let process = Process::new(view.tid as i32).ok()?;
        // In this order, no exec can pair one program's privilege with another's environment.
        let user = Credentials::of(&process)?;
        // The environment of a set-user-ID program is its caller's, who has less right than it.
        if *process.auxv().ok()?.get(&libc::AT_SECURE)? != 0 {
            return None;
        }
        let invocation = Invocation::of(view);
        let name = invocation.variable(VARIABLE).filter(|it| !it.is_empty())?;
        let root = fs::metadata(view.path("root")).ok()?;
        let root = (root.dev(), root.ino());
        Some(Self { pid, path: invocation.directory.join(name), root, user })
    }

    pub fn is_same_place(&self, other: &Self) -> bool {
        (&self.path, self.root, &self.user) == (&other.path, other.root, &other.user)
    }

    /// A way to the file's folder that links can lead astray, so fit only to be watched.
    pub fn folder(&self) -> Option<PathBuf> {
        Some(View::live(self.pid)?.path("root").join(self.path.parent()?.strip_prefix("/").ok()?))
    }

    pub fn open(&self) -> io::Result<File> {
        let view = View::live(self.pid).ok_or(io::ErrorKind::NotFound)?;
        // Credentials belong to a thread, so these end with it.
        thread::scope(|scope| {
            let open = || self.user.assume().and_then(|()| view.open_file(&self.path));
            let opener = thread::Builder::new().spawn_scoped(scope, open)?;
            opener.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl Credentials {
    fn of(process: &Process) -> Option<Self> {
        let status = process.status().ok()?;
        let held = CapabilitySet::from_bits_retain(status.capeff);
        Some(Self {
            uid: status.fuid,
            gid: status.fgid,
            groups: status.groups,
            // Any user has every capability in a user namespace, where it counts for little.
            reads_everything: status.fuid == 0 && held.contains(CapabilitySet::DAC_OVERRIDE),
        })
    }

    /// Takes on only the ids by which files are opened. With the others, the user could signal us.
    fn assume(&self) -> io::Result<()> {
        let mut sets = capabilities(None)?;
        if self.uid != rustix::process::geteuid().as_raw() || rustix::process::geteuid().is_root() {
            if let Some(remedy) = lacking(CapabilitySet::SETUID | CapabilitySet::SETGID) {
                return Err(io::Error::other(remedy));
            }
            set_thread_groups(&Vec::from_iter(self.groups.iter().map(|&it| Gid::from_raw(it))))?;
            // SAFETY: both take a number. They report no failure, but a second call gives the id.
            let [_, _, gid, uid] = unsafe {
                let set = || [libc::setfsgid(self.gid), libc::setfsuid(self.uid)];
                bytemuck::cast::<_, [u32; 4]>([set(), set()])
            };
            if (uid, gid) != (self.uid, self.gid) {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
        }
        // The first is for the way through the process's folder in /proc.
        sets.effective &= match self.reads_everything {
            true => CapabilitySet::SYS_PTRACE | CapabilitySet::DAC_OVERRIDE,
            false => CapabilitySet::SYS_PTRACE,
        };
        Ok(set_capabilities(None, sets)?)
    }
}
