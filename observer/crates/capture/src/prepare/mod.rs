//! What is done to the machine before a command of ours starts.

mod cold_start;
mod wait_quiet;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use observer_host::target::User;
use observer_model::{ColdStart, QuietWait};

use crate::signals::Signals;

/// What was done before the job started, for the session's context record.
#[derive(Clone, Default)]
pub struct Preparation {
    /// The user whose rights the command will have, if they are not ours.
    pub(crate) user: Option<User>,
    pub(crate) wait_quiet: Option<QuietWait>,
    pub(crate) cold_start: Option<Vec<ColdStart>>,
}

impl Preparation {
    /// Waits up to `limit` for a quiet machine, and then drops `paths` from the page cache.
    pub fn make(
        limit: Option<Duration>,
        paths: &[PathBuf],
        user: Option<&User>,
        signals: &Signals,
        say: fn(&str),
    ) -> Result<Self, PreparationError> {
        // A mistyped path is reported before the wait, not after it.
        cold_start::check(paths, user)?;
        let wait_quiet = limit.map(|limit| wait_quiet::wait(limit, signals, say)).transpose()?;
        // This comes last, so that nothing has time to read the files back in.
        let cold_start = (!paths.is_empty()).then(|| cold_start::start(paths, user, signals, say));
        Ok(Self { user: user.cloned(), wait_quiet, cold_start: cold_start.transpose()? })
    }
}

/// Why the command must not start.
#[derive(Debug, thiserror::Error)]
pub enum PreparationError {
    #[error("a signal said to stop")]
    Interrupted,
    #[error("--cold-start cannot read {}: {cause}; name a file or folder of the job's", .path.display())]
    Path { path: PathBuf, cause: io::Error },
    #[error("--cold-start cannot take on the rights of the user behind sudo: {0}")]
    Rights(io::Error),
}

fn check_for_stop(signals: &Signals) -> Result<(), PreparationError> {
    if signals.any_asks_to_stop() { Err(PreparationError::Interrupted) } else { Ok(()) }
}
