//! The eBPF side: follows processes, keeps probes on their GPU libraries, and turns what the kernel
//! sends and sums into records.

mod account;
mod attach;
mod btf;
mod budget;
mod calibrate;
mod calls;
mod catalog;
mod closer;
mod collectives;
mod event;
mod hooks;
mod keeper;
mod kernels;
mod kit;
mod ledger;
mod library;
mod link;
mod load;
mod loads;
mod maps;
mod multi;
mod privilege;
mod process;
mod returns;
mod sampled_waits;
mod site;
mod sites;
mod space;
mod usage;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsRawFd, RawFd};

use aya::maps::{MapData, RingBuf};
use observer_ebpf::{Failure, Header, Hook};
use observer_host::Clock;
use observer_host::target::{Change, Invocation, View, parent_of};
use observer_model::{Api, Body, Health, Loss, OomKill, Overhead, Pid, Record};

pub use self::account::Account;
use self::event::Event;
use self::kit::Kit;
use self::process::Observed;

/// So that a flood cannot keep the session from its other work, or fill our memory.
const EVENTS_PER_DRAIN: usize = 4096;

/// Processes that load a GPU library between two looks. A scan finds any others.
const MAX_SIGHTINGS: usize = 1024;
/// Past this many, those that have exited are forgotten.
const MAX_RELEASED: usize = 4096;

/// The layer at which CUDA is probed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ApiChoice {
    /// The driver, or the runtime in a process that has no driver.
    #[default]
    Auto,
    /// Only the driver.
    Driver,
    /// Only the runtime, also where it is linked into a program that was not stripped.
    Runtime,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    /// The share of a thread's time that probes may take.
    pub budget: Option<f64>,
    pub api: ApiChoice,
    /// Whether to hear of GPU libraries that other processes load.
    pub discovers: bool,
}

/// The first GPU library that a process was seen to map.
#[derive(Clone, Debug)]
pub struct Sighting {
    inode: u64,
    name: String,
    pub at_ns: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    NoPrivilege(String),
    #[error("the kernel's BTF ({}) cannot be read: {}; use a kernel built with CONFIG_DEBUG_INFO_BTF, and in a container mount /sys", btf::PATH, .0)]
    NoBtf(io::Error),
    #[error(
        "the kernel would not let eBPF {step}: {cause}; it takes Linux 5.15 or later, and in a container, a privileged one"
    )]
    Kernel { step: &'static str, cause: String },
    #[error(
        "{} is installed, and CRIU cannot checkpoint a process that has been probed; --ebpf, or no_ebpf = false in the configuration, probes all the same", .0.display()
    )]
    Checkpoints(std::path::PathBuf),
}

impl Error {
    fn kernel(step: &'static str, cause: &dyn std::error::Error) -> Self {
        Self::Kernel { step, cause: root_cause(cause) }
    }
}

/// aya's outer messages hold whole verifier logs, which go to the debug log instead.
fn root_cause(error: &dyn std::error::Error) -> String {
    log::debug!("{error}");
    privilege::explain(error)
        .unwrap_or_else(|| error.source().map_or_else(|| error.to_string(), root_cause))
}

pub struct Probes {
    // Before `kit`, whose closer must outlive their links.
    processes: BTreeMap<Pid, Observed>,
    kit: Kit,
    ring: RingBuf<MapData>,
    sightings: BTreeMap<Pid, Sighting>,
    /// Processes that were observed, and may still run.
    released: BTreeSet<Pid>,
    failures: [u64; Failure::COUNT],
}

impl Probes {
    pub fn load(options: Options, clock: Clock) -> Result<Self, Error> {
        let (kit, ring) = Kit::load(options, clock)?;
        let (processes, sightings, released) = Default::default();
        Ok(Self { processes, kit, ring, sightings, released, failures: [0; _] })
    }

    pub fn health(&self) -> &[Health] {
        &self.kit.health
    }

    /// Readable when events should be drained.
    pub fn descriptor(&self) -> RawFd {
        self.ring.as_raw_fd()
    }

    /// Whether the kernel follows this process, whether or not we have heard of it yet.
    pub fn follows(&self, pid: Pid) -> bool {
        self.kit.maps.process(pid).is_some()
    }

    /// Observes a command of ours that has not started yet.
    pub fn observe_held(&mut self, pid: Pid, invocation: &Invocation, account: &Account) {
        self.kit.account = account.clone();
        if self.kit.maps.observe(pid).is_ok() {
            self.processes.insert(pid, Observed::held(&mut self.kit, pid, invocation));
        }
    }

    /// Observes a running process. False if it has gone, or there is no room for it.
    pub fn observe(
        &mut self,
        pid: Pid,
        invocation: &Invocation,
        account: &Account,
        sighting: Option<&Sighting>,
    ) -> bool {
        self.kit.account = account.clone();
        let is_new = self.follows(pid);
        if self.released.remove(&pid) && !is_new {
            self.kit.maps.forget_threads(pid);
        }
        if self.kit.maps.observe(pid).is_err() {
            self.kit.count("process_table_full");
            return false;
        }
        // Only now is its exit sure to be an event.
        let Some(view) = View::live(pid) else {
            self.kit.maps.release(pid);
            return false;
        };
        self.processes
            .insert(pid, Observed::running(&mut self.kit, pid, view, invocation, is_new, sighting));
        true
    }

    /// Handles the events that are waiting, and whatever is due. True if more may be waiting.
    pub fn drain(&mut self, changes: &mut Vec<(u64, Change)>) -> bool {
        let Self { processes, kit, ring, sightings, released, .. } = self;
        let mut handled = 0;
        while handled < EVENTS_PER_DRAIN
            && let Some(bytes) = ring.next()
        {
            handled += 1;
            if let Some((header, event)) = event::decode(&bytes) {
                let (parent, at_ns) = (Pid(header.pid), kit.clock.at_monotonic(header.time_ns));
                // It was forking as it was released, so nobody else knows of the child.
                if let Event::Fork { child } = event
                    && released.contains(&parent)
                    && !processes.contains_key(&parent)
                    && !processes.contains_key(&child)
                {
                    kit.maps.release(child);
                    released.insert(child);
                }
                let change = handle(processes, kit, sightings, &header, at_ns, event);
                changes.extend(change.map(|change| (at_ns, change)));
            }
        }
        let now_ns = kit.clock.now_ns();
        while let Some(hook) = kit.hooks.due(now_ns) {
            if kit.resume_hook(hook) && hook == Hook::Scheduler {
                processes.values_mut().for_each(|process| process.scheduler_changed(kit, true));
            }
        }
        processes.values_mut().for_each(|process| process.advance(kit, now_ns));
        handled == EVENTS_PER_DRAIN
    }

    /// When [`Self::drain`] must be called next.
    pub fn due_ns(&self) -> u64 {
        self.processes
            .values()
            .map(Observed::due_ns)
            .chain(self.kit.hooks.due_ns())
            .min()
            .unwrap_or(u64::MAX)
    }

    /// Once an interval.
    pub fn report_memory(&mut self) {
        let now_ns = self.kit.clock.now_ns();
        self.processes.values_mut().for_each(|it| it.report_memory(&mut self.kit, now_ns));
    }

    /// About once a second. Gives the forks and exits whose events were lost.
    pub fn report(&mut self, changes: &mut Vec<(u64, Change)>) {
        let before = self.check_failures();
        if self.failures[Failure::LifecycleLost as usize] != before[Failure::LifecycleLost as usize]
        {
            self.resynchronize(changes);
        }
        for (&pid, process) in &mut self.processes {
            let host_pid = process.report(&mut self.kit);
            changes.extend(host_pid.map(|host_pid| (0, Change::OnHost { pid, host_pid })));
        }
        self.kit.crowd = self.processes.values().filter(|it| it.has_windows()).count();
        self.kit.symbolizer.close_unused();
        self.kit.libraries.close_unused();
        self.kit.linker.closer.review_held();
        self.kit.linker.flush_log();
    }

    /// Writes these processes' totals as they are now, for the boundary of a phase.
    pub fn snapshot(&mut self, pids: &[Pid]) {
        for pid in pids {
            self.processes.get_mut(pid).into_iter().for_each(|it| it.snapshot(&mut self.kit));
        }
    }

    /// Gives the counters as they were.
    fn check_failures(&mut self) -> [u64; Failure::COUNT] {
        let now = std::array::from_fn(|index| self.kit.maps.failures(Failure::ALL[index]));
        std::mem::replace(&mut self.failures, now)
    }

    /// Brings our list of processes in line with the kernel's.
    fn resynchronize(&mut self, changes: &mut Vec<(u64, Change)>) {
        let followed = self.kit.maps.pids();
        self.catch_up(changes);
        let now_ns = self.kit.clock.now_ns();
        let maps = &self.kit.maps;
        let gone = self
            .processes
            .extract_if(.., |&pid, _| !followed.contains(&pid) && maps.process(pid).is_none());
        for (pid, process) in gone.collect::<Vec<_>>() {
            process.finish(&mut self.kit, None, now_ns);
            changes.push((now_ns, Change::Exited { pid, status: None }));
        }
        for (&pid, process) in &mut self.processes {
            self.kit.account = process.account.clone();
            let invocation = process.resynchronize(&mut self.kit, now_ns);
            changes.extend(invocation.map(|invocation| {
                (now_ns, Change::Execed { pid, name: String::new(), invocation })
            }));
        }
        for pid in followed {
            if !self.processes.contains_key(&pid) && self.follows(pid) {
                let invocation = Invocation::of(View::main_thread(pid));
                let parent = parent_of(pid).filter(|it| self.processes.contains_key(it));
                let account = parent.map_or(&self.kit.account, |it| &self.processes[&it].account);
                if self.observe(pid, &invocation, &account.clone(), None) {
                    changes.push((now_ns, Change::Found { pid, parent, invocation }));
                }
            }
        }
    }

    /// The events of what has happened so far. A flood of later ones cannot keep this from ending.
    fn catch_up(&mut self, changes: &mut Vec<(u64, Change)>) {
        for _ in 0..observer_ebpf::RING_BYTES as usize / size_of::<Header>() / EVENTS_PER_DRAIN {
            if !self.drain(changes) {
                break;
            }
        }
    }

    /// Writes the final totals of these processes, which go on, and starts to detach from them.
    /// Children that they have just forked are among the changes, and stay observed.
    pub fn release(&mut self, pids: &[Pid], changes: &mut Vec<(u64, Change)>) {
        let states: Vec<_> = pids.iter().map(|&pid| self.kit.maps.process(pid)).collect();
        pids.iter().for_each(|&pid| self.kit.maps.release(pid));
        let now_ns = self.kit.clock.now_ns();
        self.catch_up(changes);
        if self.released.len() >= MAX_RELEASED {
            self.released.retain(|&pid| View::live(pid).is_some());
        }
        for (&pid, state) in pids.iter().zip(states) {
            if let Some(process) = self.processes.remove(&pid) {
                process.finish(&mut self.kit, state.as_ref(), now_ns);
                self.released.insert(pid);
            }
        }
    }

    /// The same for every process.
    pub fn finish(&mut self, changes: &mut Vec<(u64, Change)>) {
        // Twice, for the children that were forked meanwhile.
        for _ in 0..2 {
            let pids: BTreeSet<_> =
                self.kit.maps.pids().into_iter().chain(self.processes.keys().copied()).collect();
            self.release(&Vec::from_iter(pids), changes);
        }
        self.check_failures();
    }

    pub fn take(&mut self, out: &mut Vec<Record>) {
        out.append(&mut self.kit.records);
    }

    /// The processes that are not observed, and have mapped a GPU library since the last call.
    pub fn take_sightings(&mut self) -> BTreeMap<Pid, Sighting> {
        std::mem::take(&mut self.sightings)
    }

    pub fn has_sightings(&self) -> bool {
        !self.sightings.is_empty()
    }

    /// Whether the kernel tells of each library as it is loaded.
    pub fn hears_of_loads(&self) -> bool {
        self.kit.has(load::LIBRARY_LOADS)
    }

    /// For a job that begins now.
    pub fn open_account(&self) -> Account {
        Account::since(self.failures)
    }

    /// Of one job, or of all.
    pub fn loss(&self, account: Option<&Account>) -> Loss {
        account.unwrap_or(&self.kit.total).loss(self.failures)
    }

    /// The target's side of the cost, for one job or for all.
    pub fn overhead(&self, account: Option<&Account>) -> Overhead {
        let hits = account.unwrap_or(&self.kit.total).hits();
        Overhead {
            hits: Some(hits.count),
            target_added_ns: Some(hits.total_ns),
            hit_cost_ns: Some(self.kit.costs.emulated_ns),
            ..Overhead::default()
        }
    }
}

/// Whether a file of this name makes the process that loads it a GPU job.
pub fn is_gpu_library(file_name: &str) -> bool {
    catalog::api_of(file_name).is_some_and(Api::is_gpu)
}

fn handle(
    processes: &mut BTreeMap<Pid, Observed>,
    kit: &mut Kit,
    sightings: &mut BTreeMap<Pid, Sighting>,
    header: &Header,
    at_ns: u64,
    event: Event,
) -> Option<Change> {
    let pid = Pid(header.pid);
    let is_known_child = matches!(event, Event::Fork { child } if processes.contains_key(&child));
    let Some(process) = processes.get_mut(&pid) else {
        match event {
            // Its keys would have nobody to remove them.
            Event::Kernel(key, _) => kit.maps.kernels.remove(key),
            Event::Caller(event) => kit.maps.callers.remove(event.key),
            Event::File { key, .. } => kit.maps.files.remove(key),
            Event::Disk { key, .. } => kit.maps.disks.remove(key),
            Event::Library { inode, name }
                if kit.options.discovers
                    && is_gpu_library(&name)
                    && sightings.len() < MAX_SIGHTINGS =>
            {
                sightings.entry(pid).or_insert(Sighting { inode, name, at_ns });
            }
            _ => {}
        }
        return None;
    };
    kit.account = process.account.clone();
    match event {
        // It may have been found in procfs before this event was read.
        Event::Fork { .. } if is_known_child => None,
        Event::Fork { child } => {
            let observed = process.fork(kit, child, at_ns);
            processes.insert(child, observed);
            Some(Change::Forked { parent: pid, child })
        }
        Event::Exec { name } => {
            Some(Change::Execed { pid, name, invocation: process.exec(kit, header.detail, at_ns) })
        }
        Event::Exit { status, state } => {
            processes.remove(&pid)?.finish(kit, Some(state), at_ns);
            Some(Change::Exited { pid, status: Some(status as i32) })
        }
        Event::HookSpent(hook) => {
            let pause_ns = process.review_hook(kit, hook)?;
            let was_attached = kit.hooks.attached_ns(hook).is_some();
            kit.pause_hook(hook, pause_ns);
            if was_attached && hook == Hook::Scheduler {
                processes.values_mut().for_each(|process| process.scheduler_changed(kit, false));
            }
            None
        }
        Event::OomKill => {
            kit.emit(at_ns, Body::OomKill(OomKill { pid }));
            None
        }
        event => {
            process.handle(kit, header, at_ns, event);
            None
        }
    }
}
