//! The journal, which is a session's records on disk: its format, and how to find and read one.
//!
//! - [`list_sessions`] gives a [`SessionEntry`] for each session in a directory.
//! - [`SessionEntry::read`] replays a session's records. [`ReadProgress`] lets another thread watch
//!   or cancel that, and [`ReadError`] says why there was nothing to read.
//! - An [`ImportedSession`] stands in for the journal when another tool wrote the session.
//! - [`layout`], [`mod@format`] and [`folder`] are what the writer shares with the reader: the names
//!   of the files, the contents of a segment, and the state of a session's folder.
//! - [`Dir`] is the only way to a file, and the only part that differs between platforms.
//!
//! This crate never writes. It trusts nothing on disk, since root reads folders that other users
//! own: every read is bounded, and damage becomes a gap and a warning.
//!
//! `docs/reference/artifacts.md` describes the files.

mod decoder;
mod dir;
mod entry;
mod error;
pub mod folder;
pub mod format;
pub mod layout;
mod lines;
mod listing;
mod progress;
mod replay;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

pub use self::dir::Dir;
pub use self::entry::{ImportedSession, SessionEntry};
pub use self::error::ReadError;
pub use self::folder::SessionStatus;
pub use self::listing::list_sessions;
pub use self::progress::ReadProgress;
