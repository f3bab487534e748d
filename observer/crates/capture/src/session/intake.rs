//! The probes and the polled sources, kept on the same set of processes. A session has one to
//! itself, and the agent has one for all its jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;

use observer_host::Clock;
use observer_host::source::Sources;
use observer_host::target::{Change, Descendants, Held, Invocation, Poller};
use observer_model::{Body, Health, Loss, Overhead, Pid, Record};
use observer_probe::{Account, Probes, Sighting};

use super::family::Family;
use super::footprint::Affinity;
use super::without_ebpf;

/// How processes are followed.
enum Follower {
    Probes(Box<Probes>),
    Poller(Poller),
}

pub struct Intake {
    pub clock: Clock,
    follower: Follower,
    /// Why there are no probes, though they were wanted.
    pub probe_error: Option<observer_probe::Error>,
    sources: Sources,
    family: Family,
    affinity: Affinity,
    /// For the caller to take. A process's own come after the one that introduces it, and before
    /// its exit.
    pub records: Vec<Record>,
    /// For the caller to take: the programs that observed processes have started.
    pub started: Vec<(Pid, Invocation)>,
}

impl Intake {
    /// With no `probes`, nothing is loaded into the kernel.
    pub fn start(clock: Clock, sources: Sources, probes: Option<observer_probe::Options>) -> Self {
        let (follower, probe_error) = match probes.map(|it| Probes::load(it, clock)) {
            Some(Ok(probes)) => (Follower::Probes(probes.into()), None),
            failed => (Follower::Poller(Poller::default()), failed.and_then(Result::err)),
        };
        let (family, records, started) = Default::default();
        let affinity = Affinity::new();
        Self { clock, follower, probe_error, sources, family, affinity, records, started }
    }

    pub fn probes(&self) -> Option<&Probes> {
        match &self.follower {
            Follower::Probes(probes) => Some(probes),
            Follower::Poller(_) => None,
        }
    }

    fn probes_mut(&mut self) -> Option<&mut Probes> {
        match &mut self.follower {
            Follower::Probes(probes) => Some(probes),
            Follower::Poller(_) => None,
        }
    }

    /// Of eBPF and its signals.
    pub fn health(&self) -> Vec<Health> {
        let without = || vec![without_ebpf(self.probe_error.as_ref())];
        self.probes().map_or_else(without, |it| it.health().to_vec())
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.family.contains(pid)
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.family.pids()
    }

    /// Readable when [`Self::drain`] should be called.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.probes().map(Probes::descriptor)
    }

    /// When it must be called in any case.
    pub fn due_ns(&self) -> u64 {
        self.probes().map_or(u64::MAX, Probes::due_ns)
    }

    pub fn epoch_ns(&self) -> u64 {
        self.sources.epoch_ns()
    }

    pub fn observe_held(&mut self, held: &Held, account: &Account) {
        let (pid, invocation) = (held.pid, held.invocation.clone());
        let now_ns = self.clock.now_ns();
        match &mut self.follower {
            Follower::Probes(probes) => probes.observe_held(pid, &invocation, account),
            Follower::Poller(poller) => _ = poller.follow(pid, &invocation),
        }
        self.apply(vec![(now_ns, Change::Found { pid, parent: None, invocation })], true);
    }

    /// Observes a running process. False if it has gone, is observed already, or finds no room.
    pub fn observe(
        &mut self,
        (pid, parent): (Pid, Option<Pid>),
        invocation: &Invocation,
        account: &Account,
        sighting: Option<&Sighting>,
    ) -> bool {
        let now_ns = self.clock.now_ns();
        let is_followed = match &mut self.follower {
            // Its fork event is waiting.
            Follower::Probes(probes) if probes.follows(pid) => false,
            Follower::Probes(probes) => probes.observe(pid, invocation, account, sighting),
            Follower::Poller(poller) => poller.follow(pid, invocation),
        };
        if is_followed {
            let invocation = invocation.clone();
            self.apply(vec![(now_ns, Change::Found { pid, parent, invocation })], false);
        }
        is_followed
    }

    /// Offers each running descendant of these processes, with its parent, to `adopt`, which says
    /// whether it has observed it. Each is observed before its children are listed, so that no fork
    /// falls between the two.
    pub fn find_descendants(
        &mut self,
        mut parents: BTreeSet<Pid>,
        descendants: &mut Descendants,
        mut adopt: impl FnMut(&mut Self, Pid, Pid) -> bool,
    ) {
        let mut tried = BTreeSet::new();
        while tried.len() < observer_ebpf::MAX_PROCESSES as usize {
            let before = parents.len();
            for (pid, parent) in descendants.children(|pid| parents.contains(&pid)) {
                if tried.insert(pid) && !self.contains(pid) && adopt(self, pid, parent) {
                    parents.insert(pid);
                }
            }
            if parents.len() == before {
                return;
            }
        }
    }

    /// Stops observing these processes, which go on.
    pub fn release(&mut self, pids: &[Pid]) {
        let mut changes = Vec::new();
        match &mut self.follower {
            Follower::Probes(probes) => probes.release(pids, &mut changes),
            Follower::Poller(poller) => pids.iter().for_each(|&pid| poller.release(pid)),
        }
        // Such a record would bring it back into its job.
        changes.retain(|it| !matches!(&it.1, Change::Execed { pid, .. } if pids.contains(pid)));
        self.apply(changes, true);
        pids.iter().for_each(|&pid| _ = self.family.remove(pid, &self.sources));
    }

    fn apply(&mut self, changes: Vec<(u64, Change)>, are_newborn: bool) {
        let mut exits = Vec::new();
        for (timestamp_ns, change) in changes {
            if let Change::Found { pid, invocation, .. } | Change::Execed { pid, invocation, .. } =
                &change
                && are_newborn
            {
                self.started.push((*pid, invocation.clone()));
            }
            if let Some(body) = self.family.apply(change, are_newborn, &self.sources) {
                let is_exit = matches!(body, Body::Exit(_));
                let list = if is_exit { &mut exits } else { &mut self.records };
                list.push(Record { timestamp_ns, body });
            }
        }
        if let Follower::Probes(probes) = &mut self.follower {
            probes.take(&mut self.records);
        }
        if !exits.is_empty() {
            self.sources.drain(&mut self.records);
        }
        self.records.append(&mut exits);
    }

    /// True if more events may be waiting.
    pub fn drain(&mut self) -> bool {
        let mut changes = Vec::new();
        let has_more = self.probes_mut().is_some_and(|it| it.drain(&mut changes));
        let from = self.records.len();
        self.apply(changes, true);
        self.family.note_gpu_use(&mut self.records, from);
        has_more
    }

    pub fn take_sightings(&mut self) -> BTreeMap<Pid, Sighting> {
        self.probes_mut().map(Probes::take_sightings).unwrap_or_default()
    }

    pub fn has_sightings(&self) -> bool {
        self.probes().is_some_and(Probes::has_sightings)
    }

    pub fn look_for_exits(&mut self) {
        if let Follower::Poller(poller) = &mut self.follower {
            let now_ns = self.clock.now_ns();
            let exits = poller.exits().into_iter().map(|it| (now_ns, it)).collect();
            self.apply(exits, true);
        }
    }

    pub fn each_interval(&mut self) {
        if let Follower::Probes(probes) = &mut self.follower {
            probes.report_memory();
            probes.take(&mut self.records);
        }
        self.look_for_exits();
        self.sources.drain(&mut self.records);
    }

    pub fn each_second(&mut self) {
        let now_ns = self.clock.now_ns();
        let mut changes = Vec::new();
        match &mut self.follower {
            Follower::Probes(probes) => probes.report(&mut changes),
            Follower::Poller(poller) => {
                changes.extend(poller.forks_and_execs().into_iter().map(|it| (now_ns, it)))
            }
        }
        let from = self.records.len();
        self.apply(changes, true);
        self.family.note_gpu_use(&mut self.records, from);
        // If we were stopped, these totals must not be passed on before the gap that they span.
        self.sources.drain(&mut self.records);
        self.affinity.avoid(self.family.pids());
    }

    /// See [`Sources::set_job`].
    pub fn set_job(&self, pid: Pid, job: u64) {
        self.sources.set_job(pid, job);
    }

    /// Has the sources sample these processes and the host. It does not wait.
    pub fn sample_now(&self, pids: &[Pid]) {
        self.sources.sample_now(pids);
    }

    /// Reads these processes' counters at once, so that each phase gets its own share of them.
    pub fn snapshot(&mut self, pids: &[Pid]) {
        // Those of the previous boundary come before this one.
        self.sources.drain(&mut self.records);
        self.sources.sample_now(pids);
        if let Follower::Probes(probes) = &mut self.follower {
            probes.snapshot(pids);
            probes.take(&mut self.records);
        }
    }

    /// Of all jobs, or of one, which began when `dropped_before` samples had been dropped.
    pub fn loss(&self, account: Option<&Account>, dropped_before: u64) -> Loss {
        let mut loss = self.probes().map(|it| it.loss(account)).unwrap_or_default();
        let dropped = self.dropped_samples() - dropped_before;
        loss.causes.extend((dropped > 0).then(|| ("samples_dropped".into(), dropped)));
        loss
    }

    pub fn dropped_samples(&self) -> u64 {
        self.sources.dropped()
    }

    /// The target's side of the cost, for one job or for all.
    pub fn overhead(&self, account: Option<&Account>) -> Overhead {
        self.probes().map(|it| it.overhead(account)).unwrap_or_default()
    }

    /// Writes the final totals, and starts to detach. Dropping this waits until the probes have
    /// left the kernel.
    pub fn finish(&mut self) {
        let mut changes = Vec::new();
        if let Some(probes) = self.probes_mut() {
            probes.finish(&mut changes);
        }
        self.apply(changes, true);
        self.sources.finish(&mut self.records);
    }
}
