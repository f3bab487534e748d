//! Taking phases and progress into the session.

use std::io;

use super::{Follower, Session};
use crate::marks::{OwnFile, relay::Relays};

impl Session {
    /// Call before the command is observed or released.
    pub fn read_marks(&mut self, file: Result<&OwnFile, &io::Error>, relays: &Relays) {
        self.marks.follow_command(file, relays);
    }

    /// At a boundary, counters are read at once, so that each phase gets its own share of them.
    pub(super) fn take_marks(&mut self) {
        if self.marks.take(&mut self.batch) {
            // Those of the previous boundary come before this one.
            self.sources.drain(&mut self.batch);
            self.sources.sample_now();
            if let Follower::Probes(probes) = &mut self.follower {
                probes.snapshot();
                probes.take(&mut self.batch);
            }
        }
    }
}
