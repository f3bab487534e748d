//! The open phases of one rank, or of the whole job.

use std::collections::BTreeMap;

use super::trouble::{Cause, Problem};
use crate::record::{Phase, SECOND_NS};

/// Deeper than anyone nests on purpose, so this is where a missing `end` shows.
const MAX_DEPTH: usize = 16;
/// A name that comes again sooner than this belongs to a loop, and gives way to those that do not.
const RARE_AFTER_NS: u64 = 10 * SECOND_NS;
/// More than the parts of one step.
const MAX_RECENT_NAMES: usize = 64;

pub(super) struct Open {
    pub phase: Phase,
    /// Begun by a bare name, and so ended by the next.
    pub is_plain: bool,
    pub is_rare: bool,
    /// One that is not is still here for its `end` to find.
    pub is_recorded: bool,
}

#[derive(Default)]
pub(super) struct Stack {
    /// The outermost first.
    pub open: Vec<Open>,
    /// Of the latest boundary. None comes before it, whatever time its line gives.
    pub latest_ns: u64,
    /// Phases that were refused for their depth. Their ends must not end others.
    excess: u64,
    began_ns: BTreeMap<String, u64>,
}

impl Stack {
    pub fn plain(&self) -> Option<usize> {
        self.open.iter().position(|it| it.is_plain)
    }

    /// The depth of the phase that `end` means. `None` if that one was refused.
    pub fn find(&mut self, name: &str) -> Result<Option<usize>, Problem> {
        if self.excess > 0 {
            self.excess -= 1;
            return Ok(None);
        }
        let depth = self.open.iter().rposition(|it| it.phase.name == name);
        depth.map(Some).ok_or_else(|| Cause::Unmatched.since("ends a phase that is not open"))
    }

    /// Takes the phase at this depth and those inside it, the innermost first.
    pub fn close(&mut self, depth: usize) -> Vec<Open> {
        self.excess = 0;
        self.open.drain(depth..).rev().collect()
    }

    pub fn make_room(&mut self, is_plain: bool) -> Result<(), Problem> {
        if self.open.len() < MAX_DEPTH {
            return Ok(());
        }
        self.excess += u64::from(!is_plain);
        Err(Cause::OverLimit.since(format!("nests more than {MAX_DEPTH} phases")))
    }

    pub fn parent(&self) -> Option<u64> {
        self.open.iter().rfind(|it| it.is_recorded).map(|it| it.phase.id)
    }

    /// Notes that a phase begins. `step 1` and `step 2` count as one name.
    pub fn is_rare(&mut self, name: &str, at_ns: u64) -> bool {
        let is_recent = |began_ns: u64| at_ns.saturating_sub(began_ns) < RARE_AFTER_NS;
        if self.began_ns.len() >= MAX_RECENT_NAMES {
            self.began_ns.clear();
        }
        let stem = name.replace(|it: char| it.is_ascii_digit(), "");
        !self.began_ns.insert(stem, at_ns).is_some_and(is_recent)
    }
}
