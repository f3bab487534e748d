//! The person behind `sudo`, or behind a process.

use std::{
    env,
    ffi::{CStr, OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use rustix::{process::Gid, thread::set_thread_groups};

use super::View;

/// The kernel's limit.
const MAX_GROUPS: usize = 65536;

#[derive(Clone, Debug)]
pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The variables that sudo set to root's.
    pub environment: Vec<(&'static str, OsString)>,
}

impl User {
    /// Must be called before any other thread exists.
    pub fn behind_sudo() -> Option<Self> {
        let id = |name| env::var(name).ok()?.parse::<u32>().ok();
        let (uid, gid) = (id("SUDO_UID")?, id("SUDO_GID")?);
        if uid == 0 || !rustix::process::geteuid().is_root() {
            return None;
        }
        let mut user = Self { uid, gid, groups: vec![gid], environment: Vec::new() };
        // SAFETY: no other thread can overwrite the entry, whose strings are terminated. The list of
        // groups is as long as `count` says.
        unsafe {
            if let Some(entry) = libc::getpwuid(uid).as_ref() {
                let text = |text| OsStr::from_bytes(CStr::from_ptr(text).to_bytes()).to_owned();
                let name = text(entry.pw_name);
                user.environment =
                    vec![("HOME", text(entry.pw_dir)), ("USER", name.clone()), ("LOGNAME", name)];
                let (mut groups, mut count) = (vec![0; MAX_GROUPS], MAX_GROUPS as i32);
                if libc::getgrouplist(entry.pw_name, gid, groups.as_mut_ptr(), &mut count) >= 0 {
                    user.groups = groups[..count as usize].to_vec();
                }
            }
        }
        Some(user)
    }

    /// The user as whom a process opens files.
    pub fn of(view: View) -> Option<Self> {
        let status = view.read("status", 16 * MAX_GROUPS as u64).ok()?;
        let status = String::from_utf8_lossy(&status);
        let ids = |key| -> Option<Vec<u32>> {
            let line = status.lines().find_map(|line| line.strip_prefix(key))?;
            line.split_whitespace().map(|id| id.parse().ok()).collect()
        };
        let (uid, gid) = (*ids("Uid:")?.last()?, *ids("Gid:")?.last()?);
        Some(Self { uid, gid, groups: ids("Groups:")?, environment: Vec::new() })
    }

    /// From now on the calling thread, and no other, opens files as this user. Without the right to
    /// change user, it stays as it is.
    pub fn lend_file_rights(&self) {
        let groups: Vec<_> = self.groups.iter().map(|&it| Gid::from_raw_unchecked(it)).collect();
        let _ = set_thread_groups(&groups);
        // SAFETY: both calls take only a number.
        unsafe {
            libc::setfsgid(self.gid);
            libc::setfsuid(self.uid);
        }
    }
}
