//! A cgroup as an operator names it, matched against `/proc/PID/cgroup`.

use std::fs;
use std::path::{Component, Path, PathBuf};

use observer_host::mounts;
use regex::Regex;

const USUAL_MOUNT: &str = "/sys/fs/cgroup";
const OUTSIDE: &str = "the agent is in a cgroup namespace, from which that path cannot be told; \
    start it in the host's, or give the path as its /proc/PID/cgroup shows it";

/// Cgroups, each with everything below it.
#[derive(Clone, Debug)]
pub(super) struct CgroupSubtree {
    /// As in [`HierarchyMount`]. `None` for any hierarchy.
    options: Option<String>,
    path: Regex,
}

pub(super) struct HierarchyMounts {
    list: Vec<HierarchyMount>,
    /// Whether we see processes outside our cgroup namespace, whose paths start with `/..`.
    sees_outside: bool,
}

struct HierarchyMount {
    /// Under cgroup v1 these hold the names of its controllers. Empty for v2, as its names are.
    options: String,
    /// The cgroup that is mounted.
    top: PathBuf,
    point: PathBuf,
}

impl CgroupSubtree {
    /// A path that is not absolute matches at any depth.
    fn new(
        mount: Option<&HierarchyMount>,
        path: &Path,
        has_wildcards: bool,
    ) -> Result<Self, String> {
        let mut pattern = String::from(if path.has_root() { "^" } else { "" });
        for part in path.iter().filter(|&part| part != "/" && part != ".") {
            let part = regex::escape(&part.to_string_lossy());
            pattern += "/";
            pattern += &if has_wildcards { part.replace(r"\*", "[^/]*") } else { part };
        }
        let path = Regex::new(&(pattern + "(/|$)")).map_err(|_| "it is too long")?;
        Ok(Self { options: mount.map(|mount| mount.options.clone()), path })
    }

    pub fn holds(&self, cgroups: &str) -> bool {
        let mut lines = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        lines.any(|(controllers, path)| {
            let has = |options: &String| {
                controllers.split(',').all(|name| options.split(',').any(|option| option == name))
            };
            // `/../other` is not below `/`.
            let is_below = |end: usize| path[end..].split('/').next() != Some("..");
            self.options.as_ref().is_none_or(has)
                && self.path.find(path).is_some_and(|found| is_below(found.end()))
        })
    }
}

impl HierarchyMounts {
    pub fn own() -> Result<Self, String> {
        let table =
            mounts::own().map_err(|cause| format!("cannot read /proc/self/mountinfo: {cause}"))?;
        let init = fs::read_to_string("/proc/1/cgroup").unwrap_or_default();
        Ok(Self::new(table, &init))
    }

    pub fn new(table: Vec<mounts::Mount>, cgroups_of_init: &str) -> Self {
        let hierarchy = |mount: mounts::Mount| {
            let options = mount.cgroup_controllers()?;
            Some(HierarchyMount { options, top: mount.root, point: mount.point })
        };
        let list = table.into_iter().filter_map(hierarchy).collect();
        Self { list, sees_outside: cgroups_of_init.contains(":/..") }
    }

    /// A directory under a mount, or a path as `/proc/PID/cgroup` shows it.
    pub fn existing(&self, text: &str) -> Result<CgroupSubtree, String> {
        let given = not_blank(text)?;
        let missing = "there is no such cgroup; give a directory under a cgroup mount, \
            or a path as /proc/PID/cgroup shows it";
        if let Some((mount, path)) = self.under_mount(given)? {
            given.is_dir().then_some(()).ok_or(missing)?;
            return CgroupSubtree::new(Some(mount), &path, false);
        }
        let path = Path::new("/").join(given);
        let is_in = |mount: &HierarchyMount| {
            let below = path.strip_prefix(&mount.top).ok().filter(|below| !goes_up(below));
            below.is_some_and(|below| mount.point.join(below).is_dir())
        };
        let subtree = CgroupSubtree::new(None, &path, false)?;
        // No mount need show what is outside our namespace.
        let exists = self.list.iter().any(is_in) || (goes_up(&path) && has_a_process(&subtree));
        exists.then_some(subtree).ok_or(missing.into())
    }

    /// The same, but it need not exist, `*` stands for any text within a name, and a relative path
    /// matches at any depth.
    pub fn pattern(&self, text: &str) -> Result<CgroupSubtree, String> {
        let given = not_blank(text)?;
        if !given.has_root() {
            return CgroupSubtree::new(None, given, true);
        }
        match self.under_mount(given)? {
            Some((mount, path)) => CgroupSubtree::new(Some(mount), &path, true),
            // Either would never match, and so silently exclude nothing.
            None if given.starts_with(USUAL_MOUNT) => Err("no cgroups are mounted there".into()),
            None if self.sees_outside && !goes_up(given) => {
                Err(format!("{OUTSIDE}, or only the cgroup's own name"))
            }
            None => CgroupSubtree::new(None, given, true),
        }
    }

    /// The mount that a directory is under, and its path in that hierarchy.
    fn under_mount(&self, directory: &Path) -> Result<Option<(&HierarchyMount, PathBuf)>, String> {
        // `cpu` is often a link to `cpu,cpuacct`.
        let resolved = |start: &Path| {
            Some(start.canonicalize().ok()?.join(directory.strip_prefix(start).ok()?))
        };
        let Some(real) = directory.ancestors().find_map(resolved) else { return Ok(None) };
        let mounts = self
            .list
            .iter()
            .filter_map(|mount| Some((mount, real.strip_prefix(&mount.point).ok()?)));
        match mounts.max_by_key(|(mount, _)| mount.point.as_os_str().len()) {
            Some((mount, _)) if goes_up(&mount.top) => Err(OUTSIDE.into()),
            found => Ok(found.map(|(mount, below)| (mount, mount.top.join(below)))),
        }
    }
}

/// An unset shell variable must not come to mean the whole machine.
fn not_blank(text: &str) -> Result<&Path, String> {
    Some(text.trim()).filter(|text| !text.is_empty()).map(Path::new).ok_or("it is blank".into())
}

fn goes_up(path: &Path) -> bool {
    path.components().any(|component| component == Component::ParentDir)
}

fn has_a_process(subtree: &CgroupSubtree) -> bool {
    let folders = fs::read_dir("/proc").into_iter().flatten().flatten();
    let mut lists = folders.filter_map(|folder| fs::read(folder.path().join("cgroup")).ok());
    lists.any(|list| subtree.holds(&String::from_utf8_lossy(&list)))
}
