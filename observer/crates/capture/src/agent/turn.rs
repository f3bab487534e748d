//! The agent's loop.

use std::io;
use std::time::Duration;

use observer_model::{EndReason, SECOND_NS};

use super::admission::FAILED;
use super::candidate::uses_gpu;
use super::{Agent, Config};
use crate::session::{Signals, footprint};

/// After a job's last process, for the samples that show how it ended.
const LINGER_NS: u64 = SECOND_NS / 4;
/// In seconds, between two rounds of the chores that are in no hurry.
const CHORES_PERIOD: u64 = 5;
/// Once the wall clock has been set by this much, the next idle moment starts the time axis anew.
const STALE_CLOCK_NS: u64 = SECOND_NS;

impl Agent {
    /// Until a signal says to stop, or the duration is over. `read_config` is called at each SIGHUP.
    pub fn run(
        &mut self,
        signals: &Signals,
        read_config: impl Fn() -> Result<Config, String>,
    ) -> io::Result<EndReason> {
        self.waiter.watch(Some(signals.descriptor()), true)?;
        let (began, duration) = (std::time::Instant::now(), self.desk.settings.duration);
        loop {
            let has_more = self.turn()?;
            let left = duration.map_or(Duration::MAX, |it| it.saturating_sub(began.elapsed()));
            if left.is_zero() {
                return Ok(EndReason::Duration);
            }
            let ends = self.jobs.all.values().filter_map(|it| it.ends_ns);
            let due = [self.ticks.0.due_ns, self.ticks.1.due_ns, self.intake.due_ns()];
            let wake_ns = ends.chain(due).min().filter(|_| !has_more).unwrap_or(0);
            let pause = Duration::from_nanos(wake_ns.saturating_sub(self.intake.clock.now_ns()));
            if self.waiter.wait(Some(pause.min(left).as_nanos() as u64))? {
                while let Some(signal) = signals.next() {
                    if signal.is_hangup() {
                        self.reload(read_config())?;
                    } else if signal.asks_to_stop() {
                        return Ok(EndReason::Signal);
                    }
                }
            }
        }
    }

    /// True if more events may be waiting.
    fn turn(&mut self) -> io::Result<bool> {
        let has_more = self.intake.drain();
        self.route();
        let sightings = self.intake.take_sightings();
        self.admit(sightings.into_iter().map(|(pid, it)| (pid, Some(it))));
        let mut left = std::mem::take(&mut self.reconsider);
        left.retain(|&pid| uses_gpu(pid, &self.rules));
        left.extend(self.scout.take(Duration::ZERO));
        self.admit(left.into_iter().map(|pid| (pid, None)));
        self.take_snapshots();

        let now_ns = self.intake.clock.now_ns();
        if self.ticks.0.fire(now_ns) {
            self.intake.each_interval();
            self.route();
            let again = std::mem::take(&mut self.admissions.second_chances);
            self.admit(again.into_iter().map(|(pid, it)| (pid, Some(it))));
        }
        if self.ticks.1.fire(now_ns) {
            self.each_second()?;
        }
        self.end_exited();
        self.launch_sessions();
        Ok(has_more || self.intake.has_sightings())
    }

    fn take_snapshots(&mut self) {
        let (now_ns, mut pids) = (self.intake.clock.now_ns(), Vec::new());
        for job in self.jobs.all.values_mut().filter(|it| it.mailbox.wants_snapshot()) {
            if job.snapshots.take(now_ns) && self.snapshots.take(now_ns) {
                job.portion.wants_host_sample(now_ns);
                pids.extend(&job.pids);
            }
        }
        if !pids.is_empty() {
            self.intake.snapshot(&pids);
            self.route();
        }
    }

    fn end_exited(&mut self) {
        let (now_ns, mut ended) = (self.intake.clock.now_ns(), Vec::new());
        for (&id, job) in self.jobs.all.iter_mut().filter(|(_, job)| job.pids.is_empty()) {
            let ends_ns = *job.ends_ns.get_or_insert_with(|| {
                job.portion.wants_host_sample(now_ns);
                self.intake.sample_now(&[]);
                now_ns + LINGER_NS
            });
            ended.extend((now_ns >= ends_ns).then_some(id));
        }
        if !ended.is_empty() {
            self.intake.each_interval();
            self.route();
        }
        ended.into_iter().for_each(|id| self.end(id, EndReason::Exited));
    }

    /// Also gives every session what has come for it.
    pub(super) fn launch_sessions(&mut self) {
        let (clock, ebpf) = (self.intake.clock, self.intake.probes().is_some());
        for job in self.jobs.all.values_mut() {
            job.send();
            if let Err(cause) = job.launch(&self.desk, clock, ebpf) {
                self.desk.log.say(format!("error: a session cannot start: {cause}"));
            }
        }
    }

    fn each_second(&mut self) -> io::Result<()> {
        self.seconds += 1;
        self.intake.each_second();
        self.route();
        self.abandon_failed();
        self.announce_removals();
        self.publish();
        self.jobs.each_second(&self.intake, &self.vitals.overhead);
        if self.jobs.reap(Duration::ZERO) {
            footprint::trim();
        }
        if self.scout.is_idle() && self.seconds.is_multiple_of(self.scout_pace().0) {
            self.send_scout(false);
        }
        if self.seconds.is_multiple_of(CHORES_PERIOD) {
            self.admissions.forget_the_dead();
            let strays =
                Vec::from_iter(self.intake.pids().filter(|&it| self.jobs.living(it).is_none()));
            self.intake.release(&strays);
            self.route();
            let members = self.jobs.all.values().flat_map(|it| it.pids.iter().copied());
            for pid in Vec::from_iter(members.filter(|&it| !self.intake.contains(it))) {
                self.dismiss(pid);
            }
            let is_stale = self.intake.clock.wall_offset_ns().unsigned_abs() >= STALE_CLOCK_NS;
            if is_stale && self.jobs.all.is_empty() {
                self.restart()?;
            }
        }
        Ok(())
    }

    pub(super) fn announce_removals(&self) {
        for line in self.desk.archive.take_removals() {
            self.desk.log.say(line);
        }
    }

    /// A job whose session could not be opened, or has died, loses its probes until a later scan.
    fn abandon_failed(&mut self) {
        self.launch_sessions();
        let failed = self
            .jobs
            .all
            .iter()
            .filter(|it| it.1.thread.as_ref().is_none_or(|it| it.is_finished()));
        for (id, pids) in Vec::from_iter(failed.map(|(&id, job)| (id, job.pids.clone()))) {
            self.abandon(id, EndReason::Signal);
            pids.into_iter().for_each(|pid| self.admissions.leave_alone(pid, FAILED));
        }
    }

    pub(super) fn publish(&mut self) {
        let vitals = &mut self.vitals;
        vitals.overhead = footprint::measure(self.intake.overhead(None));
        let Some(meter) = &mut self.meter else { return };
        vitals.loss = self.intake.loss(None, 0);
        vitals.processes = self.intake.pids().count();
        let agent = vitals.agent.get_or_insert_default();
        (agent.is_enabled, agent.jobs) = (self.is_enabled, self.jobs.all.len());
        (agent.jobs_started, agent.sessions_failed) = (self.jobs.started, self.jobs.failed);
        (agent.unobserved, agent.disk) = (self.admissions.counts(), self.desk.archive.usage());
        meter.publish(vitals);
    }
}
