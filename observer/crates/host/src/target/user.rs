//! A user's ids and groups, and the user database.

use std::ffi::{CString, OsString};
use std::io;

use nix::unistd::{self, Gid, Uid};

#[derive(Clone, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub(super) groups: Vec<Gid>,
    /// The user database's values for the variables that sudo sets to root's.
    pub(super) variables: Vec<(OsString, OsString)>,
}

impl User {
    /// May wait for a directory service.
    pub(super) fn of(uid: u32, gid: u32) -> Self {
        let group = Gid::from_raw(gid);
        let mut user = Self { uid, gid, groups: vec![group], variables: Vec::new() };
        let Some(entry) = entry_of(uid) else { return user };
        user.variables = vec![
            ("HOME".into(), entry.dir.into()),
            ("USER".into(), entry.name.clone().into()),
            ("LOGNAME".into(), entry.name.clone().into()),
        ];
        if let Ok(name) = CString::new(entry.name)
            && let Ok(groups) = unistd::getgrouplist(&name, group)
        {
            user.groups = groups;
        }
        user
    }

    /// Becomes this user for good. Makes only system calls.
    pub(super) fn assume(&self) -> io::Result<()> {
        unistd::setgroups(&self.groups)?;
        unistd::setgid(Gid::from_raw(self.gid))?;
        Ok(unistd::setuid(Uid::from_raw(self.uid))?)
    }
}

/// May wait for a directory service.
pub(super) fn name_of(uid: u32) -> Option<String> {
    Some(entry_of(uid)?.name)
}

/// May wait for a directory service.
pub(super) fn id_of(name: &str) -> Option<u32> {
    Some(unistd::User::from_name(name).ok()??.uid.as_raw())
}

fn entry_of(uid: u32) -> Option<unistd::User> {
    unistd::User::from_uid(Uid::from_raw(uid)).ok()?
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
