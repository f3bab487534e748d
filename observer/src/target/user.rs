//! The person behind `sudo`.

use std::{
    env,
    ffi::{CStr, OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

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
}
