//! One look at a process, to tell whether it may be observed.

use observer_host::target::{Invocation, Mappings, Origin, View, parent_of};
use observer_model::Pid;
use observer_probe::is_gpu_library;

use super::rules::{Refusal, Rules, opts_out};

/// More than any real process tree is deep.
const MAX_ANCESTORS: usize = 64;

pub(super) struct Candidate {
    pub pid: Pid,
    pub origin: Origin,
    pub invocation: Invocation,
    pub refusal: Option<Refusal>,
}

/// Why there is nothing more to say of a process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Absence {
    Gone,
    OutOfScope,
}

impl Candidate {
    pub fn of(pid: Pid, rules: &Rules, is_descendant: bool) -> Result<Self, Absence> {
        let view = in_scope(pid, rules)?;
        let invocation = Invocation::of(view);
        // After the rest, so that what was read of a privileged program cannot pass for its caller's.
        let origin = Origin::of(view).filter(|_| view.has_memory()).ok_or(Absence::Gone)?;
        let mut process = Self { pid, origin, invocation, refusal: None };
        process.judge(rules, is_descendant);
        Ok(process)
    }

    pub fn judge(&mut self, rules: &Rules, is_descendant: bool) {
        self.refusal = match self.invocation.is_wiped() && self.elder_opts_out(rules) {
            true => Some(Refusal::OptedOut),
            false => rules.refusal(&self.origin, &self.invocation, is_descendant),
        };
    }

    /// By the nearest of its user's ancestors whose environment can still be read.
    fn elder_opts_out(&self, rules: &Rules) -> bool {
        let is_kin = |&it: &View| Origin::of(it).is_some_and(|it| it.user() == self.origin.user());
        let elders = ancestors(self.pid).map_while(|it| in_scope(it, rules).ok().filter(is_kin));
        elders.map(Invocation::of).find(|it| !it.is_wiped()).is_some_and(|it| opts_out(&it))
    }
}

/// Its parent, its parent's parent and so on.
pub(super) fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(parent_of(pid), |&it| parent_of(it)).take(MAX_ANCESTORS)
}

fn in_scope(pid: Pid, rules: &Rules) -> Result<View, Absence> {
    let view = View::live(pid).filter(|_| pid.0 != std::process::id()).ok_or(Absence::Gone)?;
    let cgroups = view.read("cgroup", 65536).map_err(|_| Absence::Gone)?;
    let is_in_scope = rules.is_in_scope(&String::from_utf8_lossy(&cgroups));
    if is_in_scope { Ok(view) } else { Err(Absence::OutOfScope) }
}

/// Whether it is in scope, and has loaded a GPU library.
pub(super) fn uses_gpu(pid: Pid, rules: &Rules) -> bool {
    let mappings = in_scope(pid, rules).ok().and_then(|view| Mappings::read(view).ok());
    // A program that only reads the file, as ldconfig does, maps it in one piece.
    mappings.is_some_and(|all| all.later_segments().any(|it| is_gpu_library(it.file_name())))
}
