//! Taking a GPU process into a job, a new one or one that runs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use observer_host::target::{Descendants, View, parent_of};
use observer_model::rate_limit::Ration;
use observer_model::{Body, Pid, Record, SECOND_NS};
use observer_probe::{Probes, Sighting};

use super::Agent;
use super::candidate::{Absence, Candidate, ancestors};
use super::group::Group;
use super::job::Job;
use super::portion::Portion;
use super::refusals::Refusals;
use super::rules::Refusal;
use crate::session::{Delivery, Intake, Mailbox, footprint};

/// Half of what the kernel's table holds, so that one job's forks leave room for the others.
pub(super) const MAX_JOB_PROCESSES: usize = observer_ebpf::MAX_PROCESSES as usize / 2;
/// A launcher may move a process into the cgroup just after starting it.
const SECOND_CHANCE_NS: u64 = SECOND_NS;
const MAX_SECOND_CHANCES: usize = 64;
const MAX_UNOBSERVED: usize = 4096;
/// A pid is not given out again within this.
const PARENTS_KEEP_NS: u64 = 10 * SECOND_NS;

/// Besides the rules' refusals.
pub(super) const TOO_MANY_JOBS: &str = "too_many_jobs";
pub(super) const FAILED: &str = "failed";

pub(super) struct Admissions {
    /// GPU processes that are left alone, with the reason.
    pub unobserved: BTreeMap<Pid, &'static str>,
    pub refusals: Refusals,
    /// Processes that were out of scope when they loaded a GPU library.
    pub second_chances: VecDeque<(Pid, Sighting)>,
    /// Past this, only jobs that live until a scan get a session.
    quick_starts: Ration,
    descendants: (Descendants, u64),
}

impl Default for Admissions {
    fn default() -> Self {
        let (unobserved, refusals, second_chances, descendants) = Default::default();
        let quick_starts = Ration::per_second(2000, 2);
        Self { unobserved, refusals, second_chances, descendants, quick_starts }
    }
}

impl Admissions {
    pub fn leave_alone(&mut self, pid: Pid, reason: &'static str) {
        if self.unobserved.len() < MAX_UNOBSERVED {
            self.unobserved.insert(pid, reason);
        }
    }

    pub fn counts(&self) -> Vec<(&'static str, usize)> {
        let count = |name| (name, self.unobserved.values().filter(|it| **it == name).count());
        Refusal::NAMES.into_iter().chain([TOO_MANY_JOBS, FAILED]).map(count).collect()
    }

    /// For a time axis that begins anew, and may begin earlier.
    pub fn forget_times(&mut self) {
        let Self { unobserved, refusals, .. } = std::mem::take(self);
        *self = Self { unobserved, refusals, ..Self::default() };
    }

    pub fn forget_the_dead(&mut self) {
        self.unobserved.retain(|&pid, _| View::main_thread(pid).path("").exists());
        self.refusals.forget_the_dead();
    }
}

impl Agent {
    /// Attaches to each of these that may be observed, and then to their descendants. The kernel's
    /// word comes with a sighting.
    pub(super) fn admit(&mut self, found: impl IntoIterator<Item = (Pid, Option<Sighting>)>) {
        let admitted =
            found.into_iter().filter_map(|(pid, sighting)| self.admit_one(pid, sighting));
        let admitted: BTreeSet<_> = admitted.collect();
        if !admitted.is_empty() {
            self.adopt_descendants(admitted);
            self.route();
        }
    }

    fn admit_one(&mut self, pid: Pid, sighting: Option<Sighting>) -> Option<Pid> {
        let now_ns = self.intake.clock.now_ns();
        if !self.is_enabled || self.intake.contains(pid) {
            return None;
        }
        let mut process = match Candidate::of(pid, &self.rules, true) {
            Ok(process) => process,
            Err(absence) => {
                let chances = &mut self.admissions.second_chances;
                let deserves = |it: &Sighting| {
                    absence == Absence::OutOfScope && now_ns < it.at_ns + SECOND_CHANCE_NS
                };
                chances.extend(sighting.filter(deserves).map(|it| (pid, it)));
                chances.drain(..chances.len().saturating_sub(MAX_SECOND_CHANCES));
                return None;
            }
        };
        let parent = parent_of(pid);
        let group = Group::of(&process, parent, &self.desk.settings.naming, &self.origin);
        let elder = ancestors(pid).find_map(|it| self.jobs.living(it));
        let elder = elder.filter(|&id| self.jobs.all[&id].group.keeps(&process.origin));
        if elder.is_none() {
            process.judge(&self.rules, false);
        }
        self.admissions.refusals.uphold(&mut process);
        let takes = |job: &Job| !job.pids.is_empty() && job.group.takes(&group);
        let id = elder.or_else(|| self.jobs.all.iter().find(|it| takes(it.1)).map(|it| *it.0));
        let has_room = match id {
            _ if process.refusal.is_some() => false,
            Some(id) => self.jobs.all[&id].pids.len() < MAX_JOB_PROCESSES,
            None => {
                self.has_room(&group)
                    && (sighting.is_none() || self.admissions.quick_starts.take(now_ns))
            }
        };
        let reason = process.refusal.as_ref().map_or(TOO_MANY_JOBS, Refusal::name);
        if !has_room {
            self.admissions.leave_alone(pid, reason);
            return None;
        }
        let Some(id) = id.or_else(|| self.open_job(group.clone(), now_ns)) else {
            self.admissions.leave_alone(pid, FAILED);
            return None;
        };
        let parent = parent.filter(|&it| self.jobs.living(it) == Some(id));
        if !self.jobs.observe(&mut self.intake, id, (&process, parent), sighting.as_ref()) {
            self.jobs.all.retain(|_, job| job.thread.is_some() || job.first.is_some());
            self.admissions.leave_alone(pid, FAILED);
            return None;
        }
        self.admissions.unobserved.remove(&pid);
        let job = self.jobs.all.get_mut(&id)?;
        job.group.join(group);
        if job.thread.is_none() && job.first.is_none() {
            job.first = Some((process, now_ns));
            self.jobs.started += 1;
        }
        Some(pid)
    }

    fn has_room(&self, group: &Group) -> bool {
        // Sessions that wait for a disk to take their end must not pile up.
        self.jobs.closing.len() < self.max_jobs.max(16)
            && group.fits(self.jobs.all.values().map(|it| &it.group), self.max_jobs)
    }

    fn open_job(&mut self, group: Group, now_ns: u64) -> Option<u64> {
        let mailbox = Arc::new(Mailbox::new(self.bell.clone()).ok()?);
        let mut outbox = Delivery::default();
        let record = |it| Record { timestamp_ns: now_ns, body: Body::Health(it) };
        outbox.records.extend(self.intake.health().into_iter().map(record));
        let probes = self.intake.probes();
        let job = Job {
            group,
            account: probes.map(Probes::open_account).unwrap_or_default(),
            portion: Portion::new(
                &self.jobs.machine,
                probes.is_some(),
                now_ns,
                &mut outbox.records,
            ),
            pids: BTreeSet::new(),
            outbox,
            has_new_pids: false,
            is_urgent: false,
            mailbox,
            // Without one, a phase's share of the counters is interpolated.
            snapshots: Ration::per_second(64, 4),
            before: (footprint::cpu_ns(), self.intake.dropped_samples()),
            ends_ns: None,
            first: None,
            thread: None,
        };
        self.jobs.all.insert(self.jobs.started, job);
        Some(self.jobs.started)
    }

    fn adopt_descendants(&mut self, admitted: BTreeSet<Pid>) {
        let now_ns = self.intake.clock.now_ns();
        let (descendants, listed_ns) = &mut self.admissions.descendants;
        if now_ns > std::mem::replace(listed_ns, now_ns) + PARENTS_KEEP_NS {
            *descendants = Descendants::default();
        }
        let (jobs, rules, refusals) = (&mut self.jobs, &self.rules, &mut self.admissions.refusals);
        let adopt = |intake: &mut Intake, pid, parent| {
            let mut process = Candidate::of(pid, rules, true).ok();
            process.iter_mut().for_each(|it| refusals.uphold(it));
            process.filter(|it| it.refusal.is_none()).zip(jobs.living(parent)).is_some_and(
                |(process, id)| {
                    let job = &jobs.all[&id];
                    let stays =
                        job.group.keeps(&process.origin) && job.pids.len() < MAX_JOB_PROCESSES;
                    stays && jobs.observe(intake, id, (&process, Some(parent)), None)
                },
            )
        };
        self.intake.find_descendants(admitted.clone(), descendants, adopt);
        self.intake.sample_now(&Vec::from_iter(admitted));
    }
}

impl super::jobs::Jobs {
    fn observe(
        &mut self,
        intake: &mut Intake,
        id: u64,
        (process, parent): (&Candidate, Option<Pid>),
        sighting: Option<&Sighting>,
    ) -> bool {
        let Some(job) = self.all.get_mut(&id) else { return false };
        let Candidate { pid, invocation, .. } = process;
        if !intake.observe((*pid, parent), invocation, &job.account, sighting) {
            return false;
        }
        if sighting.is_none() {
            job.portion.was_stranger(intake.clock.now_ns());
        }
        // To be judged again: it may have become another program before the kernel followed it.
        intake.started.push((*pid, invocation.clone()));
        self.enter(*pid, id);
        intake.set_job(*pid, id);
        true
    }
}
