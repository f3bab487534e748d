//! How a program was started, or is about to be.

use std::{fs, path::PathBuf};

use super::View;

/// The kernel allows a quarter of the stack limit for arguments and environment together.
const MAX_BYTES: u64 = 2 << 20;

/// Holds secrets, so it must never be written anywhere.
#[derive(Clone, Default)]
pub(crate) struct Invocation {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub environment: Vec<String>,
    pub directory: PathBuf,
}

impl Invocation {
    /// What cannot be read, for lack of privilege or because the process is gone, is empty.
    pub fn of(view: View) -> Self {
        let list = |name| {
            let bytes = view.read(name, MAX_BYTES).unwrap_or_default();
            String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect()
        };
        let link = |name| fs::read_link(view.path(name)).unwrap_or_default();
        Self {
            environment: list("environ"),
            arguments: list("cmdline"),
            program: link("exe"),
            directory: link("cwd"),
        }
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    }
}
