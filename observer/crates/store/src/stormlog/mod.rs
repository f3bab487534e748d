//! Puts Stormlog's files on disk. `observer_formats::stormlog` says what is in them.
//!
//! `sink` writes one session's events, and lists them in a manifest. That is the `manifest` that all
//! sessions of an output directory share, or in an archive the session's `private` one.

pub(crate) mod diagnose_bundle;
pub(crate) mod manifest;
pub(crate) mod oom_bundle;
pub(crate) mod private;
pub(crate) mod sink;
