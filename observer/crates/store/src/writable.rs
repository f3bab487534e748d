//! Whether a capture could write to a directory, found out without writing.

use std::path::Path;

use observer_model::{Health, HealthState};
use rustix::fs::{Access, AtFlags, CWD, accessat};

use crate::error::WriteError;

pub fn check_writable(dir: &Path) -> Health {
    let existing = dir.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("."));
    // The dot makes a file that is in the way fail as "not a directory".
    let access =
        accessat(CWD, existing.join("."), Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS);
    let detail = access
        .err()
        .map(|errno| WriteError::Write { path: dir.into(), cause: errno.into() }.to_string());
    let state = if detail.is_none() { HealthState::Healthy } else { HealthState::Failed };
    Health { source: "output".into(), state, detail }
}
