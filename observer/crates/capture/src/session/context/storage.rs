//! What kind of storage a process's files are on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use observer_host::mounts;
use observer_host::target::ProcView;
use observer_model::{DiskKind, Storage};

/// Devices and shared memory, which the kernel shows as if they were files.
const NOT_STORAGE: [&str; 5] = ["/dev/", "/proc/", "/sys/", "/memfd:", "/SYSV"];
const NETWORK: [&str; 14] = [
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "ceph",
    "lustre",
    "gpfs",
    "beegfs",
    "wekafs",
    "fuse.glusterfs",
    "fuse.sshfs",
    "fuse.s3fs",
    "fuse.gcsfuse",
    "fuse.juicefs",
];

/// By mount point. Of two in one place, the later hides the earlier.
pub(super) struct StorageMounts(BTreeMap<PathBuf, StorageMount>);

pub(super) struct StorageMount {
    point: String,
    file_system: String,
    /// Its block device's folder in sysfs, if it has one.
    device: PathBuf,
}

impl StorageMounts {
    pub fn of(view: ProcView) -> Self {
        Self::new(mounts::of(view))
    }

    fn new(table: Vec<mounts::Mount>) -> Self {
        let mut by_point = BTreeMap::new();
        for mounts::Mount { device, point, file_system, source, .. } in table {
            // Btrfs gives a number of its own, so only its source names the device.
            let device = match source.as_ref().and_then(|source| source.strip_prefix("/dev/")) {
                Some(name) if device.starts_with("0:") => format!("/sys/class/block/{name}"),
                _ => format!("/sys/dev/block/{device}"),
            };
            let name = point.to_string_lossy().into_owned();
            by_point
                .insert(point, StorageMount { point: name, file_system, device: device.into() });
        }
        Self(by_point)
    }

    /// The mounts that hold these paths, each once, in the order of the paths.
    pub fn holding<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> Vec<&StorageMount> {
        let is_stored = |path: &&Path| {
            !NOT_STORAGE.iter().any(|prefix| path.to_string_lossy().starts_with(prefix))
        };
        let mounts = paths
            .filter(is_stored)
            .filter_map(|path| path.ancestors().find_map(|ancestor| self.0.get(ancestor)));
        let mut seen = BTreeSet::new();
        mounts.filter(|mount| seen.insert(&mount.point)).collect()
    }
}

impl StorageMount {
    pub fn is(&self, storage: &Storage) -> bool {
        storage.mount == self.point && storage.file_system == self.file_system
    }

    pub fn describe(&self) -> Storage {
        let kind = match &*self.file_system {
            name if NETWORK.contains(&name) => Some(DiskKind::Network),
            "tmpfs" | "ramfs" => Some(DiskKind::Memory),
            "virtiofs" | "9p" => Some(DiskKind::Virtual),
            _ => disk_kind(&self.device),
        };
        Storage { mount: self.point.clone(), file_system: self.file_system.clone(), kind }
    }
}

fn disk_kind(device: &Path) -> Option<DiskKind> {
    let folder = device.canonicalize().ok()?;
    observer_host::source::disk_kind(if folder.join("partition").exists() {
        folder.parent()?
    } else {
        &folder
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_path_is_on_the_innermost_mount_that_shows() {
        let mounts = StorageMounts::new(mounts::parse(
            "1 0 0:40 / / rw - overlay overlay rw\n\
             2 1 0:41 / /my\\040data rw - tmpfs tmpfs rw\n\
             3 2 0:42 / /my\\040data rw - nfs4 filer:/data rw\n\
             4 1 0:43 / /dev rw - tmpfs tmpfs rw\n\
             damaged\n",
        ));
        let paths = ["/my data/a", "/dev/nvidia0", "/my database", "/my data/b", "[heap]"];
        let held = mounts
            .holding(paths.into_iter().map(Path::new))
            .into_iter()
            .map(StorageMount::describe);
        assert_eq!(
            held.map(|storage| (storage.mount, storage.kind)).collect::<Vec<_>>(),
            [("/my data".into(), Some(DiskKind::Network)), ("/".into(), None)]
        );
    }

    #[test]
    fn a_partition_has_the_kind_of_its_disk() {
        let sys = tempfile::tempdir().unwrap();
        fs::create_dir_all(sys.path().join("nvme0n1/p1/partition")).unwrap();
        symlink("nvme0n1/p1", sys.path().join("259:1")).unwrap();
        assert_eq!(disk_kind(&sys.path().join("259:1")), Some(DiskKind::Nvme));
    }
}
