//! The mount table of a process, from its `mountinfo` file.

use std::io;
use std::path::{Path, PathBuf};

use procfs::process::MountInfo;

use crate::target::ProcView;
use crate::text;

/// The most that is read of an observed process's table. It holds thousands of mounts.
const MAX_TARGET_TABLE_BYTES: u64 = 2 << 20;

/// One line of a mount table. Its paths have the kernel's escapes, such as `\040`, undone.
#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    /// The device's number as `MAJOR:MINOR`.
    pub device: String,
    /// The directory of the file system that is mounted. For a cgroup mount, this is a cgroup.
    pub root: PathBuf,
    pub point: PathBuf,
    pub file_system: String,
    /// What was mounted, such as `/dev/sda1`.
    pub source: Option<String>,
    /// The file system's own options, sorted.
    options: Vec<String>,
}

impl Mount {
    /// For a cgroup mount, a list with commas that includes the names of its controllers. The list
    /// is empty for cgroup v2, as it is in `/proc/PID/cgroup`. `None` for any other file system.
    pub fn cgroup_controllers(&self) -> Option<String> {
        match &*self.file_system {
            "cgroup2" => Some(String::new()),
            "cgroup" => Some(self.options.join(",")),
            _ => None,
        }
    }
}

/// The observer's own mounts.
pub fn own() -> io::Result<Vec<Mount>> {
    read(Path::new("/proc/self/mountinfo"))
}

/// The mounts that an observed process sees. The list is empty if its table cannot be read.
pub fn of(view: ProcView) -> Vec<Mount> {
    let table = view.read("mountinfo", MAX_TARGET_TABLE_BYTES).unwrap_or_default();
    parse(&String::from_utf8_lossy(&table))
}

pub(crate) fn read(path: &Path) -> io::Result<Vec<Mount>> {
    Ok(parse(&text::try_read(path)?))
}

/// Returns the mounts in the table's order. A line that cannot be parsed is left out.
pub fn parse(table: &str) -> Vec<Mount> {
    let mut mounts = Vec::new();
    for line in table.lines() {
        let Ok(info) = MountInfo::from_line(line) else { continue };
        let mut options: Vec<_> = info.super_options.into_iter().map(option_text).collect();
        options.sort_unstable();
        mounts.push(Mount {
            device: info.majmin,
            root: unescape(&info.root),
            point: unescape(&info.mount_point.to_string_lossy()),
            file_system: info.fs_type,
            source: info.mount_source,
            options,
        });
    }
    mounts
}

/// A cgroup v1 hierarchy without controllers is known by an option such as `name=systemd`.
fn option_text((name, value): (String, Option<String>)) -> String {
    match value {
        Some(value) => format!("{name}={value}"),
        None => name,
    }
}

/// The kernel escapes these four characters, and procfs leaves the escapes in place.
fn unescape(path: &str) -> PathBuf {
    let path = path.replace(r"\040", " ").replace(r"\011", "\t").replace(r"\012", "\n");
    path.replace(r"\134", r"\").into()
}

#[cfg(test)]
mod tests {
    use observer_model::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn cgroup_mounts_name_their_controllers_and_a_damaged_line_is_left_out() {
        let mounts = parse(
            "30 2 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n\
             damaged\n\
             31 2 0:27 /job /v1 rw - cgroup cgroup rw,name=systemd,cpu\n\
             32 2 8:1 / /data rw - ext4 /dev/sda1 rw\n",
        );
        let controllers: Vec<_> = mounts.iter().map(Mount::cgroup_controllers).collect();
        assert_eq!(controllers, [Some("".into()), Some("cpu,name=systemd,rw".into()), None]);
        assert_eq!(mounts[1].root, Path::new("/job"));
        assert_eq!((&*mounts[2].device, mounts[2].source.as_deref()), ("8:1", Some("/dev/sda1")));
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn any_path_survives_the_kernels_escapes(path in r"/[a0-4 \t\n\\-]{0,12}") {
            let escape = |character| match character {
                ' ' | '\t' | '\n' | '\\' => format!("\\{:03o}", character as u32),
                _ => character.to_string(),
            };
            let escaped: String = path.chars().map(escape).collect();
            let mounts = parse(&format!("1 0 0:1 {escaped} {escaped} rw - tmpfs none rw\n"));
            prop_assert_eq!(mounts[0].root.to_str(), Some(&*path));
            prop_assert_eq!(mounts[0].point.to_str(), Some(&*path));
        }
    }
}
