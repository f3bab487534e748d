//! Putting together the environment that a command would have had without sudo.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::sudo::{Sudo, entries};

pub(super) type Environment = BTreeMap<OsString, OsString>;

/// sudo sets these to root's, besides its own `SUDO_*`.
const SET_BY_SUDO: [&str; 8] =
    ["HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TERM", "USER", "USERNAME"];
/// What distributions have in `secure_path`.
const SYSTEM_FOLDERS: [&str; 7] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/snap/bin"];

/// The caller's variables, and over them those of `ours` that were set on purpose: on sudo's
/// command line, or by a program between sudo and us. `is_direct` says that there was none.
pub(super) fn restore(sudo: &Sudo, ours: Environment, is_direct: bool) -> Environment {
    let mut environment = parse(&sudo.environment);
    for (name, value) in ours {
        let is_given = sudo.words.iter().any(|word| split(word) == Some((&name, &value)));
        let is_sudos = SET_BY_SUDO.iter().any(|variable| name == *variable)
            || name.as_bytes().starts_with(b"SUDO_");
        if is_given || !(is_direct || is_sudos) {
            environment.insert(name, value);
        } else if name == "PATH" && !is_direct {
            let path = environment.entry(name).or_insert_with(|| value.clone());
            if *path != value {
                *path = with_added_folders(path, &value);
            }
        }
    }
    environment
}

/// What a script has added to sudo's `PATH`, as by activating an environment, comes first.
fn with_added_folders(callers: &OsStr, ours: &OsStr) -> OsString {
    // A site's `secure_path` can have folders of its own, which keep their place in the caller's.
    let known = Vec::from_iter(env::split_paths(callers).chain(SYSTEM_FOLDERS.map(PathBuf::from)));
    let added = env::split_paths(ours).filter(|folder| !known.contains(folder));
    env::join_paths(added.chain(env::split_paths(callers))).unwrap_or_else(|_| callers.into())
}

/// Of two variables with one name, the first counts, as for `getenv`.
fn parse(list: &[u8]) -> Environment {
    let mut environment = Environment::new();
    for (name, value) in entries(list).filter_map(split) {
        environment.entry(name.into()).or_insert_with(|| value.into());
    }
    environment
}

fn split(entry: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let bytes = entry.as_bytes();
    let at = bytes.iter().position(|&byte| byte == b'=').filter(|&index| index > 0)?;
    Some((OsStr::from_bytes(&bytes[..at]), OsStr::from_bytes(&bytes[at + 1..])))
}

#[cfg(test)]
mod tests {
    use proptest::collection;
    use proptest::prelude::*;

    use super::*;

    const CALLERS: &str = "PATH=/venv/bin:/usr/bin HOME=/home/ann GPU=1 LANG=de";
    const SUDOS: &str = "HOME=/root MAIL=/var/mail/root SUDO_UID=7";

    fn of(text: &str) -> Environment {
        parse(text.replace(' ', "\0").as_bytes())
    }

    fn restored(line: &str, ours: &str, is_direct: bool) -> Environment {
        let words = line.split(' ').map(Into::into).collect();
        let sudo =
            Sudo { pid: 0, environment: CALLERS.replace(' ', "\0").into(), words, parent: None };
        restore(&sudo, of(&format!("{ours} {SUDOS}")), is_direct)
    }

    #[test]
    fn nothing_of_sudos_or_of_pams_is_left() {
        assert_eq!(restored("sudo us", "PATH=/usr/bin GPU=0 PAM=1", true), of(CALLERS));
    }

    #[test]
    fn a_variable_on_sudos_command_line_wins_if_sudo_allowed_it() {
        let seen = restored("sudo GPU=2 PATH=/x LANG=fr us", "GPU=2 PATH=/x LANG=C", true);
        assert_eq!(seen, of(&format!("GPU=2 PATH=/x {CALLERS}")));
    }

    #[test]
    fn what_a_script_or_a_launcher_in_between_has_set_wins() {
        let seen = restored("sudo ./go.sh", "GPU=3 RANK=1 PATH=/other/bin:/sbin:/bin", false);
        let path = "PATH=/other/bin:/venv/bin:/usr/bin";
        assert_eq!(seen, of(&format!("GPU=3 RANK=1 {path} {CALLERS}")));
        let callers = "/venv/bin:/opt/conda/bin".as_ref();
        assert_eq!(with_added_folders(callers, "/opt/conda/bin:/bin".as_ref()), callers);
        assert_eq!(restored("sudo nice us", "PATH=/sbin:/bin", false), of(CALLERS));
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(256))]

        #[test]
        fn any_bytes_in_a_value_come_through(
            value in collection::vec(1..=255u8, 0..40),
            rest in collection::vec(any::<u8>(), 0..80),
        ) {
            let environment = parse(&[b"NAME=", &value[..], b"\0", &rest].concat());
            prop_assert_eq!(environment[OsStr::new("NAME")].as_bytes(), value);
            let is_name = |name: &OsString| !name.is_empty() && !name.as_bytes().contains(&b'=');
            prop_assert!(environment.keys().all(is_name));
        }
    }
}
