//! A memory cgroup of a test's own, under cgroup v1 or v2.

use std::{fs, path::PathBuf};

pub struct MemoryCgroup(PathBuf);

impl MemoryCgroup {
    pub fn new(name: &str, limit_bytes: u64) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let v1 = own.lines().find_map(|line| Some(line.split_once(":memory:")?.1));
        // Under v2, a cgroup that holds processes cannot give its children a controller.
        let (parent, limit, swap) = match v1 {
            Some(path) => (
                format!("/sys/fs/cgroup/memory{path}"),
                "memory.limit_in_bytes",
                "memory.swappiness",
            ),
            None => ("/sys/fs/cgroup".into(), "memory.max", "memory.swap.max"),
        };
        let this = Self(PathBuf::from(parent).join(name));
        fs::create_dir(&this.0).unwrap();
        fs::write(this.0.join(limit), limit_bytes.to_string()).unwrap();
        // There is no such file without swap.
        let _ = fs::write(this.0.join(swap), "0");
        this
    }

    /// The words that run a command inside it.
    pub fn around(&self, words: Vec<String>) -> Vec<String> {
        let enter = format!(r#"echo $$ > {}/cgroup.procs && exec "$@""#, self.0.display());
        ["sh".into(), "-c".into(), enter, "sh".into()].into_iter().chain(words).collect()
    }
}

impl Drop for MemoryCgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
