//! Taking phases and progress into the session.

use std::io;

use super::Session;
use crate::marks::OwnFile;
use crate::marks::relay::Relays;

impl Session {
    /// Call before the command is observed or released.
    pub fn read_marks(&mut self, file: Result<&OwnFile, &io::Error>, relays: &Relays) {
        self.marks.follow_command(file, relays);
    }

    /// At a boundary, counters are read at once, so that each phase gets its own share of them.
    pub(super) fn take_marks(&mut self) {
        if self.marks.take(&mut self.batch) {
            self.supply.snapshot();
        }
    }
}
