//! What is done to the machine before a command of ours starts.

use std::path::PathBuf;
use std::time::Duration;

use observer_capture::{Preparation, PreparationError, Signals};
use observer_host::target::User;

use super::{Error, say, values};

/// Each is a line of the report. A folder counts as one.
const MAX_PATHS: usize = 64;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    /// First wait until the CPUs and GPUs are quiet, for at most this long [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = values::duration, num_args = 0..=1, default_missing_value = "5m")]
    wait_quiet: Option<Duration>,
    /// First drop this file, or the files in this folder, from the page cache. May repeat
    #[arg(long, value_name = "PATH")]
    cold_start: Vec<PathBuf>,
}

impl Arguments {
    pub fn quiet(wait_quiet: Option<Duration>) -> Self {
        Self { wait_quiet, cold_start: Vec::new() }
    }
}

pub(super) fn run(
    Arguments { wait_quiet, cold_start }: Arguments,
    user: Option<&User>,
    signals: &Signals,
) -> Result<Preparation, Error> {
    if cold_start.len() > MAX_PATHS {
        return Err(Error::Input(format!(
            "--cold-start takes at most {MAX_PATHS} paths; name their folder"
        )));
    }
    Preparation::make(wait_quiet, &cold_start, user, signals, say).map_err(|error| match error {
        PreparationError::Interrupted => Error::Interrupted,
        error => Error::Input(error.to_string()),
    })
}
