//! Reads every thread's stack when progress stops, and ends a command that stays stalled.

use std::{process::Child, time::Duration};

use super::Session;

#[derive(Default)]
pub(super) struct Watchdog {}

impl Watchdog {
    pub fn new(_stall_timeout: Option<Duration>) -> Self {
        Self {}
    }
}

impl Session {
    /// Once a second.
    pub(super) fn watch_progress(&mut self, _command: Option<&Child>) {}

    /// Before the session ends.
    pub(super) fn finish_watching(&mut self) {}
}
