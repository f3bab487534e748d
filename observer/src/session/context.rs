//! Gathers what is needed to trust the session.

use super::Session;

/// What was done before the job started.
#[derive(Default)]
pub(crate) struct Preparation {}

pub(super) struct Gatherer {}

impl Gatherer {
    pub fn new(_preparation: Preparation) -> Self {
        Self {}
    }
}

impl Session {
    /// Once a second, and with `is_last` before the session ends.
    pub(super) fn gather_context(&mut self, _is_last: bool) {}
}
