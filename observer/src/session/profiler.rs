//! `--cpu-profile`: samples the stacks of running threads.

use super::Session;

pub(super) struct Profiler {}

impl Profiler {
    pub fn new(_is_wanted: bool) -> Self {
        Self {}
    }
}

impl Session {
    /// Once an interval, and with `is_last` before the session ends.
    pub(super) fn profile(&mut self, _is_last: bool) {}
}
