//! The person behind `sudo`, and the user database.

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

/// The kernel's limit.
const MAX_GROUPS: usize = 65536;
/// For the strings of one user's entry. glibc suggests 1,024.
const ENTRY_BYTES: usize = 16384;

#[derive(Clone, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The user database's values for the variables that sudo sets to root's.
    pub(super) variables: Vec<(OsString, OsString)>,
}

struct Entry {
    name: CString,
    uid: u32,
    home: CString,
}

impl User {
    /// May wait for a directory service.
    pub(super) fn of(uid: u32, gid: u32) -> Self {
        let mut user = Self { uid, gid, groups: vec![gid], variables: Vec::new() };
        let Some(Entry { name, home, .. }) = entry_of(uid) else { return user };
        for (variable, value) in [("HOME", &home), ("USER", &name), ("LOGNAME", &name)] {
            user.variables.push((variable.into(), OsStr::from_bytes(value.as_bytes()).into()));
        }
        let (mut groups, mut count) = (vec![0; MAX_GROUPS], MAX_GROUPS as i32);
        // SAFETY: the name is terminated, and the list is as long as `count` says.
        if unsafe { libc::getgrouplist(name.as_ptr(), gid, groups.as_mut_ptr(), &mut count) } >= 0 {
            user.groups = groups[..count as usize].to_vec();
        }
        user
    }

    /// Becomes this user for good. Makes only system calls.
    pub(super) fn assume(&self) -> io::Result<()> {
        // SAFETY: the list is as long as stated.
        let failed = unsafe {
            libc::setgroups(self.groups.len(), self.groups.as_ptr()) != 0
                || libc::setgid(self.gid) != 0
                || libc::setuid(self.uid) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

/// May wait for a directory service.
pub(super) fn name_of(uid: u32) -> Option<String> {
    entry_of(uid).map(|it| it.name.to_string_lossy().into())
}

/// May wait for a directory service.
pub(super) fn id_of(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    // SAFETY: `look_up` gives valid pointers and the buffer's length, and the name is terminated.
    let ask = |entry, text, length, found| unsafe {
        libc::getpwnam_r(name.as_ptr(), entry, text, length, found)
    };
    look_up(ask).map(|it| it.uid)
}

fn entry_of(uid: u32) -> Option<Entry> {
    // SAFETY: `look_up` gives valid pointers and the buffer's length.
    look_up(|entry, text, length, found| unsafe {
        libc::getpwuid_r(uid, entry, text, length, found)
    })
}

/// Any thread may call this, since the answer is in buffers of its own.
fn look_up(
    ask: impl FnOnce(*mut libc::passwd, *mut c_char, usize, *mut *mut libc::passwd) -> c_int,
) -> Option<Entry> {
    let (mut entry, mut text) = (MaybeUninit::uninit(), vec![0; ENTRY_BYTES]);
    let mut found = std::ptr::null_mut();
    ask(entry.as_mut_ptr(), text.as_mut_ptr(), text.len(), &raw mut found);
    // SAFETY: `found` is null or the filled entry, whose terminated strings are in `text`.
    unsafe {
        let own = |it: *mut c_char| if it.is_null() { c"" } else { CStr::from_ptr(it) }.to_owned();
        found.as_ref().map(|it| Entry {
            name: own(it.pw_name),
            uid: it.pw_uid,
            home: own(it.pw_dir),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_look_up_users_at_once_each_get_their_own() {
        std::thread::scope(|scope| {
            for uid in [0, 1, 65534] {
                let name = OsString::from(name_of(uid).unwrap());
                scope.spawn(move || {
                    for _ in 0..300 {
                        assert!(
                            User::of(uid, uid).variables.contains(&("USER".into(), name.clone()))
                        );
                    }
                });
            }
        });
    }
}
