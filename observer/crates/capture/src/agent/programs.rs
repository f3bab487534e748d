//! Which of a job's processes run a program that is known to be its user's own.
//!
//! A program is judged just after it starts. One that has gone by then may have been `sudo`, so
//! nothing of it goes into a session that a user can read.

use std::collections::BTreeMap;

use observer_model::Pid;

/// For each living process, whether its records are withheld.
#[derive(Default)]
pub(super) struct WithheldPrograms(BTreeMap<Pid, bool>);

impl WithheldPrograms {
    /// A child runs its parent's program.
    pub fn fork(&mut self, parent: Option<Pid>, child: Pid) {
        self.0.insert(child, parent.is_some_and(|parent| self.is_withheld(parent)));
    }

    /// A process that is new here and was not forked has just been judged, for its admission.
    /// Returns true if its records were passed on until now, and are withheld from now on.
    pub fn start(&mut self, pid: Pid, is_unknown: bool) -> bool {
        let is_withheld = is_unknown && self.0.contains_key(&pid);
        let was_withheld = self.0.insert(pid, is_withheld) == Some(true);
        is_withheld && !was_withheld
    }

    pub fn is_withheld(&self, pid: Pid) -> bool {
        self.0.get(&pid) == Some(&true)
    }

    pub fn forget(&mut self, pid: Pid) {
        self.0.remove(&pid);
    }
}
