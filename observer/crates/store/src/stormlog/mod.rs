//! The files that make an output directory open in Stormlog as it is.
//!
//! `levels` follows the records, `projection` and `phases` decide which events they come to, `event` gives
//! those their JSON form, and `sink` and `manifest` put them on disk. `private` is the
//! manifest of one session alone. `dump` and `diagnosis` are the two bundles.

pub(super) mod diagnosis;
pub(super) mod dump;
mod event;
mod levels;
mod manifest;
mod phases;
mod private;
mod projection;
mod sink;

pub(super) use self::manifest::{ATTACHMENTS, MANIFEST, Manifest, segment_number};
pub(super) use self::sink::Sink;

/// Our name as the collector of events, and as the source of sessions.
pub(super) const COLLECTOR: &str = "stormlog-observe";
