//! `--dry-run`: what the agent would do with the GPU processes that run now.

use std::collections::BTreeMap;

use observer_host::target::{ProcView, ProcessOrigin, all_pids, identify, parent_of};
use observer_model::Pid;
use observer_model::text::printable;
use serde::Serialize;

use super::admission::TOO_MANY_JOBS;
use super::candidate::{CandidateProcess, ancestors, uses_gpu};
use super::config::AgentConfig;
use super::group::JobGroup;
use super::scanner::oldest_first;

/// So that a line fits a terminal or two.
const MAX_COMMAND_CHARS: usize = 120;

#[derive(Serialize)]
pub struct DryRun {
    processes: Vec<DryRunProcess>,
}

#[derive(Serialize)]
struct DryRunProcess {
    pid: Pid,
    /// Counts from 1. Processes with the same number would share a session.
    job: Option<usize>,
    user: Option<String>,
    command: String,
    observed: bool,
    reason: Option<&'static str>,
    detail: Option<String>,
}

impl DryRun {
    pub fn make(config: &AgentConfig) -> Self {
        let AgentConfig { rules, settings, .. } = config;
        let own =
            ProcessOrigin::of(ProcView::main_thread(Pid(std::process::id()))).unwrap_or_default();
        let (mut groups, mut jobs) = (Vec::<JobGroup>::new(), BTreeMap::<Pid, usize>::new());
        let mut processes = Vec::new();
        for pid in oldest_first(all_pids().filter(|&pid| uses_gpu(pid, rules))) {
            let Ok(mut process) = CandidateProcess::of(pid, rules, true) else { continue };
            let group = JobGroup::of(&process, parent_of(pid), &settings.naming, &own);
            let ancestor = ancestors(pid).find_map(|ancestor| jobs.get(&ancestor).copied());
            let ancestor = ancestor.filter(|&index| groups[index].keeps(&process.origin));
            process.judge(rules, ancestor.is_some());
            let CandidateProcess { origin, invocation, refusal, .. } = &process;
            let index = ancestor.or_else(|| groups.iter().position(|known| known.takes(&group)));
            let refusal = match refusal {
                _ if !config.enabled => {
                    Some(("disabled", "the configuration says enabled = false".into()))
                }
                None if index.is_none() && !group.fits(groups.iter(), config.max_jobs) => {
                    Some((TOO_MANY_JOBS, format!("max_jobs is {}", config.max_jobs)))
                }
                refusal => refusal.as_ref().map(|refusal| (refusal.name(), refusal.to_string())),
            };
            if refusal.is_none() {
                jobs.insert(pid, index.unwrap_or(groups.len()));
                match index {
                    Some(index) => groups[index].join(group),
                    None => groups.push(group),
                }
            }
            let (reason, detail) = refusal.unzip();
            processes.push(DryRunProcess {
                pid,
                job: jobs.get(&pid).map(|index| index + 1),
                user: settings.naming.names(origin, invocation).identity.user,
                command: identify(pid, None, invocation).command,
                observed: reason.is_none(),
                reason,
                detail,
            });
        }
        processes.sort_by_key(|process| process.job.unwrap_or(usize::MAX));
        Self { processes }
    }

    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default()
    }

    pub fn text(&self) -> String {
        let line = |process: &DryRunProcess| {
            let command: String = process.command.chars().take(MAX_COMMAND_CHARS).collect();
            let verdict = process.job.map_or("skip".into(), |job| format!("job {job}"));
            let why =
                process.detail.as_ref().map(|detail| format!(" ({detail})")).unwrap_or_default();
            let user = process.user.as_deref().unwrap_or("?");
            printable(&format!("{verdict:7} pid {:<7} {user:10} {command}{why}", process.pid))
                .to_string()
        };
        match self.processes.is_empty() {
            true => "No process has a GPU library loaded.".into(),
            false => Vec::from_iter(self.processes.iter().map(line)).join("\n"),
        }
    }
}
