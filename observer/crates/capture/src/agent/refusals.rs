//! Keeping a process refused after it has overwritten the command or variable that refused it, as
//! `setproctitle` does.

use std::collections::BTreeMap;
use std::path::PathBuf;

use observer_host::target::start_ticks;
use observer_model::Pid;

use super::candidate::Candidate;
use super::rules::Refusal;

const MAX_REFUSALS: usize = 4096;

/// Each holds for one program in one process, which its start time tells from a later one.
#[derive(Default)]
pub(super) struct Refusals(BTreeMap<Pid, (Option<u64>, PathBuf, Refusal)>);

impl Refusals {
    /// Remembers its refusal, or gives it the earlier one.
    pub fn uphold(&mut self, process: &mut Candidate) {
        let Candidate { pid, invocation, refusal, .. } = process;
        match refusal {
            Some(it @ (Refusal::OptedOut | Refusal::Excluded(_))) => {
                if self.0.len() < MAX_REFUSALS {
                    let entry = (start_ticks(*pid), invocation.program.clone(), it.clone());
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
        self.0.retain(|_, (.., refusal)| *refusal == Refusal::OptedOut);
    }

    pub fn forget_the_dead(&mut self) {
        self.0.retain(|&pid, (start, ..)| start_ticks(pid).is_some_and(|it| Some(it) == *start));
    }
}

#[cfg(test)]
mod tests {
    use observer_host::target::Invocation;

    use super::*;

    fn judge(refusals: &mut Refusals, program: &str, refusal: Option<Refusal>) -> Option<Refusal> {
        let invocation = Invocation { program: program.into(), ..Invocation::default() };
        let pid = Pid(std::process::id());
        let mut process = Candidate { pid, origin: Default::default(), invocation, refusal };
        refusals.uphold(&mut process);
        process.refusal
    }

    #[test]
    fn a_refusal_outlasts_a_new_title_but_not_a_new_program_or_new_rules() {
        let (refusals, excluded) = (&mut Refusals::default(), Refusal::Excluded("it".into()));
        judge(refusals, "python", Some(excluded.clone()));
        refusals.forget_the_dead();
        assert_eq!(judge(refusals, "python", None), Some(excluded));
        assert_eq!(judge(refusals, "other", None), None);
        refusals.forget_exclusions();
        assert_eq!(judge(refusals, "python", None), None);

        judge(refusals, "python", Some(Refusal::OptedOut));
        refusals.forget_exclusions();
        assert_eq!(judge(refusals, "python", None), Some(Refusal::OptedOut));
    }
}
