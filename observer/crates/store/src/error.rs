//! Why a session could not be written or read.

use std::io::{
    ErrorKind, {self},
};
use std::path::PathBuf;

use super::format::VERSION;

/// Each message is one line: the path, the cause and the next step.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot write {path}: {cause}; {}", write_advice(cause))]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read {path}: {cause}; check the path and who owns it")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{path} is a link made by user {uid}; pass the directory that it leads to as --out")]
    ForeignLink { path: PathBuf, uid: u32 },
    #[error("{path} is not a file that Stormlog wrote; move it, or choose another --out")]
    ForeignFile { path: PathBuf },
    #[error("writing {path} did not end in time, so its end may be missing; check the disk")]
    Stuck { path: PathBuf },
    #[error("another agent is using {path}; stop it, or choose another --out")]
    Taken { path: PathBuf },
    #[error(
        "none of the sessions in {path} is yours; only a job's owner and root can read its session"
    )]
    NoneOfYours { path: PathBuf },
    #[error(
        "no session to read in {path}; pass the directory that was given as --out, or a sink, \
         export or bundle of Stormlog's"
    )]
    NothingToRead { path: PathBuf },
    #[error("no session to read in {path}: {why}")]
    NoEvents { path: PathBuf, why: String },
    #[error(
        "{path} has journal format {version}, and this version reads up to {VERSION}; \
         upgrade stormlog-observe"
    )]
    NewerFormat { path: PathBuf, version: u64 },
}

impl Error {
    /// Whether the fault lies in what we were asked to read.
    pub fn is_invalid_input(&self) -> bool {
        matches!(
            self,
            Self::Read { .. }
                | Self::NothingToRead { .. }
                | Self::NoEvents { .. }
                | Self::NoneOfYours { .. }
                | Self::NewerFormat { .. }
        )
    }
}

fn write_advice(cause: &io::Error) -> &'static str {
    match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free space, or choose another --out",
        _ => "choose a directory that you can write with --out",
    }
}
