//! Turning a path within a file system into the path that a user would type.

use std::collections::HashMap;
use std::path::Path;

/// Container hosts have a few hundred mounts, on far fewer devices.
const MAX_DEVICES: usize = 1024;

/// Where each file system is mounted for the observer, by the kernel's number for its device.
#[derive(Default)]
pub(crate) struct MountsByDevice(HashMap<u64, Vec<(String, String)>>);

impl MountsByDevice {
    /// Turns a path within a device's file system into a full path. It stays as it is if none of
    /// our mounts shows it.
    pub fn full_path(&mut self, device: u64, within: String) -> String {
        if self.0.len() >= MAX_DEVICES {
            self.0.clear();
        }
        let mounts = self.0.entry(device).or_insert_with(|| {
            let number = format!("{}:{}", device >> 20, device & 0xf_ffff);
            let mut mounts = observer_host::mounts::own().unwrap_or_default();
            mounts.retain(|mount| mount.device == number);
            let trimmed = |path: &Path| path.to_string_lossy().trim_end_matches('/').to_owned();
            mounts.iter().map(|mount| (trimmed(&mount.root), trimmed(&mount.point))).collect()
        });
        let through = |(root, point): &(String, String)| {
            let rest = within
                .strip_prefix(root)
                .filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
            Some(format!("{point}{rest}"))
        };
        mounts.iter().find_map(through).unwrap_or(within)
    }
}
