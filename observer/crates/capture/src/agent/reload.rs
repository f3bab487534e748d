//! SIGHUP: going on under another configuration.

use std::io;
use std::sync::Arc;

use observer_model::EndReason;

use super::candidate::CandidateProcess;
use super::{Agent, AgentConfig, COUNTER_READS, start_collector};
use crate::poller::Poller;
use crate::session::SessionSettings;
use crate::source::RecordSource;

impl Agent {
    /// A file that is wrong changes nothing.
    pub(super) fn reload(
        &mut self,
        config: Result<AgentConfig, String>,
        poller: &Poller,
    ) -> io::Result<()> {
        self.status.agent.get_or_insert_default().last_reload_succeeded = config.is_ok();
        let AgentConfig { enabled, max_jobs, rules, listen, settings, checkpoint_tool } =
            match config {
                Ok(config) => config,
                Err(error) => {
                    self.launcher
                        .log
                        .say(format!("error: {error}; the earlier configuration stays"));
                    return Ok(());
                }
            };
        let old = &self.launcher.settings;
        if (listen, &settings.out) != (self.listen, &old.out) {
            self.launcher.log.say("warning: listen and out change only at a restart".into());
        }
        let needs_collector = (enabled, settings.probes, settings.interval)
            != (self.is_enabled, old.probes, old.interval);
        self.checkpoint_tool = checkpoint_tool;
        self.launcher.archive.set_limits(settings.limits);
        self.launcher.settings =
            SessionSettings { out: old.out.clone(), registry: old.registry.clone(), ..settings };
        let includes_the_same = rules.include == self.rules.include;
        if rules.exclude != self.rules.exclude {
            self.admissions.refusals.forget_exclusions();
        }
        (self.is_enabled, self.max_jobs, self.rules) = (enabled, max_jobs, Arc::new(rules));
        self.admissions.unobserved.clear();
        if needs_collector
            || enabled && self.collector.probe_error.is_some() && self.jobs.all.is_empty()
        {
            self.restart(poller)?;
        } else {
            self.apply_rules(includes_the_same);
            self.scan();
        }
        let state = match enabled {
            true => format!("{} observed", count_of_jobs(self.jobs.all.len())),
            false => "nothing is observed, and no probe is left".into(),
        };
        self.launcher.log.say(format!("reloaded: {state}"));
        Ok(())
    }

    /// Ends every session, and begins anew with other probes, sources and clock.
    pub(super) fn restart(&mut self, poller: &Poller) -> io::Result<()> {
        self.end_all(EndReason::Signal);
        self.jobs.clear_history();
        self.admissions.forget_times();
        self.counter_reads = COUNTER_READS;
        // The old probes leave the kernel here.
        self.collector = start_collector(&self.launcher.settings, self.is_enabled);
        self.begin();
        poller.watch(self.collector.descriptor())
    }

    /// A job stays for as long as one of its processes would be admitted by itself. Under the same
    /// include list it need not match again, since the launcher that matched may have gone.
    fn apply_rules(&mut self, includes_the_same: bool) {
        let is_wanted = |&pid: &_| {
            CandidateProcess::of(pid, &self.rules, includes_the_same)
                .is_ok_and(|process| process.refusal.is_none())
        };
        let unwanted = self
            .jobs
            .all
            .iter()
            .filter(|(_, job)| !job.pids.is_empty() && !job.pids.iter().any(is_wanted));
        for id in Vec::from_iter(unwanted.map(|(&id, _)| id)) {
            self.abandon(id, EndReason::Signal);
        }
        let leaving = Vec::from_iter(self.collector.pids().filter(|&pid| !self.may_stay(pid)));
        self.collector.release(&leaving);
        self.route();
        for pid in leaving {
            self.dismiss(pid);
        }
    }
}

pub(super) fn count_of_jobs(count: usize) -> String {
    format!("{count} {}", if count == 1 { "job" } else { "jobs" })
}
