//! Keeping a process refused after it has overwritten the command or variable that refused it, as
//! `setproctitle` does.

use std::collections::BTreeMap;
use std::path::PathBuf;

use observer_host::target::start_ticks;
use observer_model::Pid;

use super::candidate::CandidateProcess;
use super::rules::RuleRefusal;

const MAX_REFUSALS: usize = 4096;

/// A refusal holds for one program in one process. The start time tells that process from a later
/// one with the same pid.
#[derive(Default)]
pub(super) struct RefusalCache(BTreeMap<Pid, (Option<u64>, PathBuf, RuleRefusal)>);

impl RefusalCache {
    /// Remembers its refusal, or gives it the earlier one.
    pub fn remember_or_restore(&mut self, process: &mut CandidateProcess) {
        let CandidateProcess { pid, invocation, refusal, .. } = process;
        match refusal {
            Some(reason @ (RuleRefusal::OptedOut | RuleRefusal::Excluded(_))) => {
                if self.0.len() < MAX_REFUSALS {
                    let entry = (start_ticks(*pid), invocation.program.clone(), reason.clone());
                    self.0.insert(*pid, entry);
                }
            }
            _ => {
                if let Some((start, program, earlier)) = self.0.get(pid)
                    && (*start, program) == (start_ticks(*pid), &invocation.program)
                {
                    *refusal = Some(earlier.clone());
                }
            }
        }
    }

    pub fn forget_exclusions(&mut self) {
        self.0.retain(|_, (.., refusal)| *refusal == RuleRefusal::OptedOut);
    }

    pub fn forget_exited(&mut self) {
        self.0.retain(|&pid, (start, ..)| {
            start_ticks(pid).is_some_and(|ticks| Some(ticks) == *start)
        });
    }
}

#[cfg(test)]
mod tests {
    use observer_host::target::Invocation;

    use super::*;

    fn judge(
        refusals: &mut RefusalCache,
        program: &str,
        refusal: Option<RuleRefusal>,
    ) -> Option<RuleRefusal> {
        let invocation = Invocation { program: program.into(), ..Invocation::default() };
        let pid = Pid(std::process::id());
        let mut process = CandidateProcess { pid, origin: Default::default(), invocation, refusal };
        refusals.remember_or_restore(&mut process);
        process.refusal
    }

    #[test]
    fn a_refusal_outlasts_a_new_title_but_not_a_new_program_or_new_rules() {
        let (refusals, excluded) =
            (&mut RefusalCache::default(), RuleRefusal::Excluded("it".into()));
        judge(refusals, "python", Some(excluded.clone()));
        refusals.forget_exited();
        assert_eq!(judge(refusals, "python", None), Some(excluded));
        assert_eq!(judge(refusals, "other", None), None);
        refusals.forget_exclusions();
        assert_eq!(judge(refusals, "python", None), None);

        judge(refusals, "python", Some(RuleRefusal::OptedOut));
        refusals.forget_exclusions();
        assert_eq!(judge(refusals, "python", None), Some(RuleRefusal::OptedOut));
    }
}
