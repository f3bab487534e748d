//! The jobs that are observed, which of them each process belongs to, and their ends.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use observer_model::{EndReason, Overhead, Pid, SECOND_NS};

use super::job::Job;
use super::machine::Machine;
use crate::session::Intake;

/// The driver says that a process has left its GPU up to five seconds after its exit.
const REMEMBER_NS: u64 = 10 * SECOND_NS;

#[derive(Default)]
pub(super) struct Jobs {
    /// By the number of jobs before it.
    pub all: BTreeMap<u64, Job>,
    pub machine: Machine,
    /// Of the living, and of those in `departed`.
    owners: HashMap<Pid, u64>,
    departed: VecDeque<(Pid, u64)>,
    /// The sessions of jobs that have ended.
    pub closing: Vec<JoinHandle<bool>>,
    pub started: u64,
    pub failed: u64,
}

impl Jobs {
    pub fn owner(&self, pid: Pid) -> Option<u64> {
        self.owners.get(&pid).copied().filter(|id| self.all.contains_key(id))
    }

    pub fn living(&self, pid: Pid) -> Option<u64> {
        self.owner(pid).filter(|id| self.all[id].pids.contains(&pid))
    }

    pub fn enter(&mut self, pid: Pid, id: u64) {
        let Some(job) = self.all.get_mut(&id) else { return };
        job.pids.insert(pid);
        (job.has_new_pids, job.ends_ns) = (true, None);
        self.owners.insert(pid, id);
    }

    /// Its job still gets what comes late about it.
    pub fn exit(&mut self, pid: Pid, now_ns: u64) {
        if let Some(job) = self.owner(pid).and_then(|id| self.all.get_mut(&id)) {
            job.has_new_pids |= job.pids.remove(&pid);
            self.departed.push_back((pid, now_ns));
        }
    }

    /// Its job gets nothing more about it.
    pub fn disown(&mut self, pid: Pid) {
        if let Some(job) = self.owners.remove(&pid).and_then(|id| self.all.get_mut(&id)) {
            job.has_new_pids |= job.pids.remove(&pid);
        }
    }

    /// Once every job has ended.
    pub fn forget_the_past(&mut self) {
        (self.machine, self.owners, self.departed) = Default::default();
    }

    /// Gives each session its totals, which is its signal that a second has passed.
    pub fn each_second(&mut self, intake: &Intake, agent: &Overhead) {
        let now_ns = intake.clock.now_ns();
        while let Some((pid, _)) = self.departed.pop_front_if(|it| it.1 + REMEMBER_NS < now_ns) {
            if self.living(pid).is_none() {
                self.owners.remove(&pid);
            }
        }
        for (id, job) in &mut self.all {
            let is_inside = |pid| self.owners.get(&pid) == Some(id);
            job.portion.outsiders(&self.machine, is_inside, now_ns, &mut job.outbox.records);
            total(job, intake, agent);
        }
    }

    pub fn end(&mut self, id: u64, reason: EndReason, intake: &Intake, agent: &Overhead) {
        let Some(mut job) = self.all.remove(&id) else { return };
        job.pids.iter().for_each(|pid| _ = self.owners.remove(pid));
        total(&mut job, intake, agent);
        job.outbox.end = Some(reason);
        job.send();
        match job.thread {
            Some(thread) => self.closing.push(thread),
            None => self.failed += 1,
        }
    }

    /// Waits up to `patience` for the sessions that are closing. True if any has closed.
    pub fn reap(&mut self, patience: Duration) -> bool {
        let (began, before) = (Instant::now(), self.closing.len());
        loop {
            let ended = self.closing.extract_if(.., |it| it.is_finished());
            self.failed += ended.map(|it| u64::from(!it.join().unwrap_or(false))).sum::<u64>();
            if self.closing.is_empty() || began.elapsed() >= patience {
                return self.closing.len() < before;
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn total(job: &mut Job, intake: &Intake, agent: &Overhead) {
    let (cpu_ns, dropped_samples) = job.before;
    let overhead = Overhead {
        observer_cpu_ns: agent.observer_cpu_ns.saturating_sub(cpu_ns),
        observer_rss_bytes: agent.observer_rss_bytes,
        observer_peak_rss_bytes: agent.observer_peak_rss_bytes,
        ..intake.overhead(Some(&job.account))
    };
    job.outbox.totals = Some((intake.loss(Some(&job.account), dropped_samples), overhead));
}
