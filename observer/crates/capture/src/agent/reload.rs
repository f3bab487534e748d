//! SIGHUP: going on under another configuration.

use std::io;
use std::sync::Arc;

use observer_model::EndReason;

use super::candidate::Candidate;
use super::{Agent, Config, SNAPSHOTS, start_intake};
use crate::session::Settings;

impl Agent {
    /// A file that is wrong changes nothing.
    pub(super) fn reload(&mut self, config: Result<Config, String>) -> io::Result<()> {
        self.vitals.agent.get_or_insert_default().last_reload_succeeded = config.is_ok();
        let Config { enabled, max_jobs, rules, listen, settings, checkpoint_tool } = match config {
            Ok(config) => config,
            Err(error) => {
                self.desk.log.say(format!("error: {error}; the earlier configuration stays"));
                return Ok(());
            }
        };
        let old = &self.desk.settings;
        if (listen, &settings.out) != (self.listen, &old.out) {
            self.desk.log.say("warning: listen and out change only at a restart".into());
        }
        let needs_intake = (enabled, settings.probes, settings.interval)
            != (self.is_enabled, old.probes, old.interval);
        self.checkpoint_tool = checkpoint_tool;
        self.desk.archive.set_limits(settings.limits);
        self.desk.settings =
            Settings { out: old.out.clone(), board: old.board.clone(), ..settings };
        let includes_the_same = rules.include == self.rules.include;
        if rules.exclude != self.rules.exclude {
            self.admissions.refusals.forget_exclusions();
        }
        (self.is_enabled, self.max_jobs, self.rules) = (enabled, max_jobs, Arc::new(rules));
        self.admissions.unobserved.clear();
        if needs_intake || enabled && self.intake.probe_error.is_some() && self.jobs.all.is_empty()
        {
            self.restart()?;
        } else {
            self.apply_rules(includes_the_same);
            self.scan();
        }
        let state = match enabled {
            true => format!("{} observed", count_of_jobs(self.jobs.all.len())),
            false => "nothing is observed, and no probe is left".into(),
        };
        self.desk.log.say(format!("reloaded: {state}"));
        Ok(())
    }

    /// Ends every session, and begins anew with other probes, sources and clock.
    pub(super) fn restart(&mut self) -> io::Result<()> {
        self.end_all(EndReason::Signal);
        self.jobs.forget_the_past();
        self.admissions.forget_times();
        self.snapshots = SNAPSHOTS;
        // The old probes leave the kernel here.
        self.intake = start_intake(&self.desk.settings, self.is_enabled);
        self.begin()
    }

    /// A job stays for as long as one of its processes would be taken up by itself. Under the same
    /// include list it need not match again, since the launcher that matched may have gone.
    fn apply_rules(&mut self, includes_the_same: bool) {
        let is_wanted = |&pid: &_| {
            Candidate::of(pid, &self.rules, includes_the_same).is_ok_and(|it| it.refusal.is_none())
        };
        let unwanted = self
            .jobs
            .all
            .iter()
            .filter(|(_, job)| !job.pids.is_empty() && !job.pids.iter().any(is_wanted));
        for id in Vec::from_iter(unwanted.map(|(&id, _)| id)) {
            self.abandon(id, EndReason::Signal);
        }
        let leaving = Vec::from_iter(self.intake.pids().filter(|&pid| !self.may_stay(pid)));
        self.intake.release(&leaving);
        self.route();
        leaving.into_iter().for_each(|pid| self.dismiss(pid));
    }
}

pub(super) fn count_of_jobs(count: usize) -> String {
    format!("{count} {}", if count == 1 { "job" } else { "jobs" })
}
