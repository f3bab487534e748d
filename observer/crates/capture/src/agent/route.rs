//! Giving each record to the jobs that it concerns, and to no other.

use std::collections::BTreeSet;

use observer_host::target::Invocation;
use observer_model::{Body, Exit, Pid, Process, Record};

use super::Agent;
use super::admission::MAX_JOB_PROCESSES;
use super::candidate::{Absence, Candidate};
use super::job::Job;
use crate::marks;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Stays,
    Leaves,
    /// It went before it could be judged.
    Unknown,
}

impl Agent {
    /// Takes what the intake has ready.
    pub(super) fn route(&mut self) {
        while !self.intake.records.is_empty() || !self.intake.started.is_empty() {
            let records = std::mem::take(&mut self.intake.records);
            let leaving = self.follow_families(&records);
            records.into_iter().for_each(|record| self.give(record));
            if !leaving.is_empty() {
                self.intake.release(&Vec::from_iter(leaving.iter().copied()));
                // One that is another user's now may be a job of its own.
                self.reconsider.extend(leaving);
            }
        }
    }

    /// Puts new processes in their parents' jobs. Gives those that may not stay, of which their
    /// jobs hear nothing more.
    fn follow_families(&mut self, records: &[Record]) -> BTreeSet<Pid> {
        let (mut born, mut leaving) = (Vec::new(), BTreeSet::new());
        for record in records {
            let Body::Process(process) = &record.body else { continue };
            let Process { pid, parent, .. } = **process;
            if self.jobs.living(pid).is_none() {
                match parent.and_then(|it| self.jobs.owner(it)) {
                    Some(id) if self.jobs.all[&id].pids.len() < MAX_JOB_PROCESSES => {
                        self.jobs.enter(pid, id);
                        self.intake.set_job(pid, id);
                    }
                    full => {
                        full.inspect(|id| self.jobs.all[id].account.count("process_table_full", 1));
                        leaving.insert(pid);
                    }
                }
                born.push((pid, parent));
            }
        }
        // A parent is judged before its children, since those that start no program run its own.
        let started = std::mem::take(&mut self.intake.started);
        let is_born = |pid: &Pid| born.iter().any(|it| it.0 == *pid);
        for (pid, invocation) in started.iter().filter(|it| !is_born(&it.0)) {
            leaving.extend((!self.start_program(*pid, invocation, false)).then_some(*pid));
        }
        for &(pid, parent) in &born {
            if let Some(job) = self.job_of(pid) {
                job.portion.programs.fork(parent, pid);
            }
            for (_, invocation) in started.iter().filter(|it| it.0 == pid) {
                leaving.extend((!self.start_program(pid, invocation, true)).then_some(pid));
            }
        }
        for &(pid, parent) in &born {
            leaving.extend(parent.filter(|it| leaving.contains(it)).map(|_| pid));
        }
        for &pid in &leaving {
            match is_born(&pid) {
                true => self.disown(pid),
                false => self.dismiss(pid),
            }
        }
        leaving
    }

    fn job_of(&mut self, pid: Pid) -> Option<&mut Job> {
        self.jobs.living(pid).and_then(|id| self.jobs.all.get_mut(&id))
    }

    /// False if the process may not stay. `is_born` says that its session has not heard of it yet.
    fn start_program(&mut self, pid: Pid, invocation: &Invocation, is_born: bool) -> bool {
        let (verdict, now_ns) = (self.judge(pid), self.intake.clock.now_ns());
        let Some(job) = self.job_of(pid).filter(|_| verdict != Verdict::Leaves) else {
            return false;
        };
        let is_unknown = verdict == Verdict::Unknown && !job.group.is_roots();
        if job.portion.programs.start(pid, is_unknown) {
            job.account.count("programs_too_short", 1);
            job.outbox.records.extend((!is_born).then(|| exit_without_status(pid, now_ns)));
        }
        job.outbox.marked.extend((!is_unknown && marks::is_named(invocation)).then_some(pid));
        true
    }

    /// By the rules, and by whose it is now.
    fn judge(&self, pid: Pid) -> Verdict {
        let Some(id) = self.jobs.living(pid) else { return Verdict::Leaves };
        match Candidate::of(pid, &self.rules, true) {
            Ok(it) if it.refusal.is_none() && self.jobs.all[&id].group.keeps(&it.origin) => {
                Verdict::Stays
            }
            Err(Absence::Gone) => Verdict::Unknown,
            _ => Verdict::Leaves,
        }
    }

    pub(super) fn may_stay(&self, pid: Pid) -> bool {
        self.judge(pid) != Verdict::Leaves
    }

    /// To its session, a process that leaves the job has ended, with no known status.
    pub(super) fn dismiss(&mut self, pid: Pid) {
        let now_ns = self.intake.clock.now_ns();
        if let Some(job) = self.job_of(pid).filter(|it| !it.portion.programs.is_withheld(pid)) {
            job.outbox.records.push(exit_without_status(pid, now_ns));
        }
        self.disown(pid);
    }

    fn disown(&mut self, pid: Pid) {
        if let Some(job) = self.job_of(pid) {
            job.portion.programs.forget(pid);
        }
        self.jobs.disown(pid);
    }

    fn give(&mut self, record: Record) {
        self.meter.iter_mut().for_each(|it| it.push(&record));
        self.jobs.machine.push(&record);
        let Some(pid) = record.body.pid() else {
            for job in self.jobs.all.values_mut() {
                let own = job.portion.of_machine(&record, &self.jobs.machine, &job.pids);
                job.outbox.records.extend(own);
            }
            return;
        };
        let (owner, is_exit) = (self.jobs.owner(pid), matches!(record.body, Body::Exit(_)));
        if self.job_of(pid).is_some_and(|it| it.portion.programs.is_withheld(pid)) {
            if is_exit {
                self.disown(pid);
            }
            return;
        }
        if is_exit {
            if let Some(job) = self.job_of(pid) {
                job.portion.programs.forget(pid);
            }
            self.jobs.exit(pid, record.timestamp_ns);
        }
        let Some(job) = owner.and_then(|id| self.jobs.all.get_mut(&id)) else { return };
        job.portion.note(&record, &self.jobs.machine, &mut job.outbox.records);
        // The host may die next.
        job.is_urgent |=
            matches!(record.body, Body::CallFailed(_) | Body::AllocatorOom(_) | Body::OomKill(_));
        job.outbox.records.push(record);
    }
}

fn exit_without_status(pid: Pid, timestamp_ns: u64) -> Record {
    Record { timestamp_ns, body: Body::Exit(Exit { pid, code: None, signal: None }) }
}
