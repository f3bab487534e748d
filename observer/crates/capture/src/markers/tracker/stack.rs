//! The open phases of one rank, or of the whole job.

use observer_model::Phase;
use observer_model::rate_limit::RecentNames;

use crate::markers::losses::{LossCause, MarkerError};

/// Deeper than anyone nests on purpose, so this is where a missing `end` shows.
const MAX_DEPTH: usize = 16;

pub(super) struct OpenPhase {
    pub phase: Phase,
    /// Begun by a bare name, and so ended by the next.
    pub is_plain: bool,
    pub is_rare: bool,
    /// A phase that is not recorded stays on the stack, for its `end` to find.
    pub is_recorded: bool,
}

#[derive(Default)]
pub(super) struct PhaseStack {
    /// The outermost first.
    pub open: Vec<OpenPhase>,
    /// The time of the latest boundary. No later one is put before it, whatever time its line
    /// gives.
    pub latest_ns: u64,
    pub recent_names: RecentNames,
    /// Phases that were refused for their depth. Their ends must not end others.
    excess: u64,
}

impl PhaseStack {
    pub fn plain(&self) -> Option<usize> {
        self.open.iter().position(|open| open.is_plain)
    }

    /// The depth of the phase that `end` means. `None` if that one was refused.
    pub fn find(&mut self, name: &str) -> Result<Option<usize>, MarkerError> {
        if self.excess > 0 {
            self.excess -= 1;
            return Ok(None);
        }
        let depth = self.open.iter().rposition(|open| open.phase.name == name);
        depth.map(Some).ok_or_else(|| LossCause::Unmatched.error("ends a phase that is not open"))
    }

    /// Takes the phase at this depth and those inside it, the innermost first.
    pub fn close(&mut self, depth: usize) -> Vec<OpenPhase> {
        self.excess = 0;
        self.open.drain(depth..).rev().collect()
    }

    pub fn make_room(&mut self, is_plain: bool) -> Result<(), MarkerError> {
        if self.open.len() < MAX_DEPTH {
            return Ok(());
        }
        self.excess += u64::from(!is_plain);
        Err(LossCause::OverLimit.error(format!("nests more than {MAX_DEPTH} phases")))
    }

    pub fn parent(&self) -> Option<u64> {
        self.open.iter().rfind(|open| open.is_recorded).map(|open| open.phase.id)
    }
}
