//! `companion`: the process that is started beside each command of ours. It is not for users.

use std::ffi::OsString;

use super::Error;

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct Arguments {
    /// The command's words. They are here only to be seen by `ps` and `pkill -f`
    _words: Vec<OsString>,
}

pub(super) fn run() -> Result<u8, Error> {
    observer_capture::companion::serve()?;
    Ok(0)
}
