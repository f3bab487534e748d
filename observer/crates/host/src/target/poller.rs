//! Following processes without eBPF, by looking at `/proc`. One that lives less than a second may be
//! missed.

use std::collections::BTreeMap;

use observer_model::Pid;
use procfs::process::Process;

use super::{Descendants, Invocation, ProcView, ProcessChange};

struct PolledProcess {
    /// Stays with the process if its pid is given to another.
    handle: Process,
    arguments: Vec<String>,
}

impl PolledProcess {
    /// After a read by pid, this tells that the answer did not come from a later process with that
    /// pid.
    fn still_has_its_pid(&self) -> bool {
        self.handle.stat().is_ok()
    }
}

#[derive(Default)]
pub struct ProcessPoller {
    followed: BTreeMap<Pid, PolledProcess>,
    descendants: Descendants,
}

impl ProcessPoller {
    /// False if the process has gone.
    pub fn follow(&mut self, pid: Pid, invocation: &Invocation) -> bool {
        let Ok(handle) = Process::new(pid.0 as i32) else { return false };
        self.followed
            .insert(pid, PolledProcess { handle, arguments: invocation.arguments.clone() });
        true
    }

    pub fn release(&mut self, pid: Pid) {
        self.followed.remove(&pid);
    }

    pub fn exits(&mut self) -> Vec<ProcessChange> {
        let mut exits = Vec::new();
        self.followed.retain(|&pid, followed| {
            let stat = followed.handle.stat().ok();
            let is_alive =
                stat.as_ref().is_some_and(|stat| stat.state != 'Z' || stat.num_threads > 1);
            if !is_alive {
                // Another user's shows as 0, which must not pass for success.
                let may_see = followed.handle.io().is_ok();
                let status =
                    stat.and_then(|stat| stat.exit_code).filter(|&code| may_see || code != 0);
                exits.push(ProcessChange::Exited { pid, status });
            }
            is_alive
        });
        exits
    }

    pub fn forks_and_execs(&mut self) -> Vec<ProcessChange> {
        let mut changes = Vec::new();
        for (&pid, followed) in &mut self.followed {
            let invocation = ProcView::live(pid).map(Invocation::of).unwrap_or_default();
            let differs =
                !invocation.arguments.is_empty() && invocation.arguments != followed.arguments;
            if differs && followed.still_has_its_pid() {
                followed.arguments.clone_from(&invocation.arguments);
                changes.push(ProcessChange::Execed { pid, name: String::new(), invocation });
            }
        }
        loop {
            let children = self.descendants.children(|pid| self.followed.contains_key(&pid));
            let before = changes.len();
            for (pid, parent) in children {
                let invocation = ProcView::live(pid).map(Invocation::of).unwrap_or_default();
                let has_room = self.followed.len() < MAX_FOLLOWED;
                if has_room
                    && self.followed[&parent].still_has_its_pid()
                    && self.follow(pid, &invocation)
                {
                    changes.push(ProcessChange::Found { pid, parent: Some(parent), invocation });
                }
            }
            if changes.len() == before {
                return changes;
            }
        }
    }
}

/// As many as eBPF follows.
const MAX_FOLLOWED: usize = observer_ebpf::MAX_PROCESSES as usize;
