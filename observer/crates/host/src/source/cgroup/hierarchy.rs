//! From `/proc/PID/cgroup` to directories that we can read.

use std::path::{Component, Path, PathBuf};

use super::files::Controller;

/// One controller's directory for one cgroup.
#[derive(Clone)]
pub(super) struct CgroupDirectory {
    pub controller: Controller,
    pub path: String,
    pub directory: PathBuf,
    pub is_ancestor: bool,
}

pub(super) struct Hierarchies(Vec<ControllerMount>);

struct ControllerMount {
    controller: Controller,
    /// The cgroup that is mounted. In a container, that is often the container's own.
    top: PathBuf,
    directory: PathBuf,
}

impl Hierarchies {
    /// `None` when no controller that we read is mounted.
    pub fn find(root: &Path) -> Option<Self> {
        let mut mounts = Vec::new();
        for mount in crate::mounts::read(&root.join("proc/self/mountinfo")).ok()? {
            let Some(names) = mount.cgroup_controllers() else { continue };
            let controllers = Controller::named(&names);
            let directory = root.join(mount.point.strip_prefix("/").unwrap_or(&mount.point));
            mounts.extend(controllers.into_iter().map(|controller| ControllerMount {
                controller,
                top: mount.root.clone(),
                directory: directory.clone(),
            }));
        }
        (!mounts.is_empty()).then_some(Self(mounts))
    }

    /// The cgroup directories of a process whose `/proc/PID/cgroup` is `list`.
    pub fn locate(&self, list: &str) -> Vec<CgroupDirectory> {
        let mut places = Vec::new();
        for line in list.lines() {
            let [_, names, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            for controller in Controller::named(names) {
                self.add_with_ancestors(controller, Path::new(path), &mut places);
            }
        }
        places
    }

    /// Slurm and Kubernetes set limits above the cgroup that a process is in, so each ancestor
    /// with a tighter limit than those below it is added too.
    fn add_with_ancestors(
        &self,
        controller: Controller,
        own: &Path,
        places: &mut Vec<CgroupDirectory>,
    ) {
        let mut tightest = [u64::MAX; 3];
        for path in own.ancestors() {
            let Some(directory) = self.directory(controller, path) else { return };
            if controller.is_whole_machine(&directory) {
                return;
            }
            let limits = controller.limits(&directory);
            let below = tightest;
            let limits = [limits.memory_bytes, limits.memory_high_bytes, limits.cpu_millicores];
            for (tightest, limit) in tightest.iter_mut().zip(limits) {
                *tightest = limit.unwrap_or(u64::MAX).min(*tightest);
            }
            if path == own || tightest != below {
                let (is_ancestor, path) = (path != own, path.to_string_lossy().into());
                places.push(CgroupDirectory { controller, path, directory, is_ancestor });
            }
        }
    }

    fn directory(&self, controller: Controller, path: &Path) -> Option<PathBuf> {
        self.0.iter().filter(|mount| mount.controller == controller).find_map(|mount| {
            let below = path.strip_prefix(&mount.top).ok()?;
            // A cgroup outside our cgroup namespace shows as `/../other`, and is not mounted here.
            let is_inside = below.components().all(|part| matches!(part, Component::Normal(_)));
            is_inside.then(|| mount.directory.join(below))
        })
    }
}
