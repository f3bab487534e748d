//! Reads a process once, to tell whether it may be observed.

use observer_host::target::{Invocation, Mappings, ProcView, ProcessOrigin, parent_of};
use observer_model::Pid;
use observer_probe::is_gpu_library;

use super::rules::{AgentRules, RuleRefusal, opts_out};

/// More than any real process tree is deep.
const MAX_ANCESTORS: usize = 64;

pub(super) struct CandidateProcess {
    pub pid: Pid,
    pub origin: ProcessOrigin,
    pub invocation: Invocation,
    pub refusal: Option<RuleRefusal>,
}

/// Why a process is not even judged by the rules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum SkipReason {
    Gone,
    OutOfScope,
}

impl CandidateProcess {
    pub fn of(pid: Pid, rules: &AgentRules, is_descendant: bool) -> Result<Self, SkipReason> {
        let view = in_scope(pid, rules)?;
        let invocation = Invocation::of(view);
        // This is read last, so that what was read of a privileged program cannot pass for its
        // caller's.
        let origin =
            ProcessOrigin::of(view).filter(|_| view.has_memory()).ok_or(SkipReason::Gone)?;
        let mut process = Self { pid, origin, invocation, refusal: None };
        process.judge(rules, is_descendant);
        Ok(process)
    }

    pub fn judge(&mut self, rules: &AgentRules, is_descendant: bool) {
        self.refusal = match self.invocation.is_wiped() && self.ancestor_opts_out(rules) {
            true => Some(RuleRefusal::OptedOut),
            false => rules.refusal(&self.origin, &self.invocation, is_descendant),
        };
    }

    /// Asks the nearest ancestor of the same user whose environment can still be read.
    fn ancestor_opts_out(&self, rules: &AgentRules) -> bool {
        let has_same_user = |&view: &ProcView| {
            ProcessOrigin::of(view).is_some_and(|origin| origin.user() == self.origin.user())
        };
        let lineage =
            ancestors(self.pid).map_while(|pid| in_scope(pid, rules).ok().filter(has_same_user));
        lineage
            .map(Invocation::of)
            .find(|invocation| !invocation.is_wiped())
            .is_some_and(|invocation| opts_out(&invocation))
    }
}

/// Its parent, its parent's parent and so on.
pub(super) fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(parent_of(pid), |&pid| parent_of(pid)).take(MAX_ANCESTORS)
}

fn in_scope(pid: Pid, rules: &AgentRules) -> Result<ProcView, SkipReason> {
    let view =
        ProcView::live(pid).filter(|_| pid.0 != std::process::id()).ok_or(SkipReason::Gone)?;
    let cgroups = view.read("cgroup", 65536).map_err(|_| SkipReason::Gone)?;
    let is_in_scope = rules.is_in_scope(&String::from_utf8_lossy(&cgroups));
    if is_in_scope { Ok(view) } else { Err(SkipReason::OutOfScope) }
}

/// Whether it is in scope, and has loaded a GPU library.
pub(super) fn uses_gpu(pid: Pid, rules: &AgentRules) -> bool {
    let mappings = in_scope(pid, rules).ok().and_then(|view| Mappings::read(view).ok());
    // A program that only reads the file, as ldconfig does, maps it in one piece.
    mappings
        .is_some_and(|all| all.later_segments().any(|segment| is_gpu_library(segment.file_name())))
}
