//! Everything that the probes know of one process.

use observer_ebpf::{CallEvent, Group, Header, Key, OUT_OF_MEMORY, ProcessState, Timed};

use super::{
    Kit,
    allowance::Allowance,
    attach::Attachments,
    budget::{Budget, Order, Reading},
    calls::{self, Directed},
    catalog::{CATALOG, Operation},
    event::{Event, Trace},
    kernels::Kernels,
    ledger::{Call, Ledger},
    loads::{LATE_ATTACH, Loads},
    sites::Sites,
    space::Space,
    usage::Usage,
};
use crate::{
    record::{Api, Body, Calls, Pid, SECOND_NS},
    target::{Invocation, View, started_ago_ns},
};

/// Kernel counts are many, so they are written less often as the job grows older.
const KERNEL_PERIOD_NS: (u64, u64) = (SECOND_NS, 60 * SECOND_NS);
const KERNEL_REPORTS_SO_FAR: u64 = 4;

pub(super) struct Observed {
    pid: Pid,
    image: u32,
    began_ns: u64,
    probes: Attachments,
    loads: Loads,
    space: Space,
    budget: Budget,
    ledger: Ledger,
    /// Pool calls that reached the ledger. The rest of the budget's estimate did not.
    pool_calls: u64,
    skipped_pool_calls: u64,
    memory_changed: bool,
    failures: Allowance,
    failure_reports: Allowance,
    directed: Directed,
    /// `None` until the process is known to have a GPU library.
    calls: Option<Calls>,
    kernels: Kernels,
    kernels_due_ns: u64,
    sites: Sites,
    lost_calls: u64,
    usage: Usage,
    pub hits: Timed,
}

impl Observed {
    fn new(kit: &Kit, pid: Pid, view: View, now_ns: u64) -> Self {
        Self {
            pid,
            image: 0,
            began_ns: now_ns,
            probes: Attachments::new(pid, view),
            loads: Loads::new(pid, now_ns),
            space: Space::new(view),
            budget: Budget::new(kit.options.budget, now_ns),
            ledger: Ledger::new(pid),
            pool_calls: 0,
            skipped_pool_calls: 0,
            memory_changed: false,
            // A loop that fails on every call says the same thing each time.
            failures: Allowance::new(4096, 2),
            failure_reports: Allowance::new(1, 1),
            directed: Directed::default(),
            calls: None,
            kernels: Kernels::default(),
            kernels_due_ns: now_ns,
            sites: Sites::new(pid, now_ns),
            lost_calls: 0,
            usage: Usage::default(),
            hits: Timed::default(),
        }
    }

    /// A command of ours, before its first instruction.
    pub fn held(kit: &mut Kit, pid: Pid, invocation: &Invocation) -> Self {
        let mut this = Self::new(kit, pid, View::main_thread(pid), kit.clock.now_ns());
        this.loads.foresee(kit, &mut this.probes, invocation, true);
        this
    }

    /// `is_new` says that it was born in the session, and its fork event was lost.
    pub fn running(
        kit: &mut Kit,
        pid: Pid,
        view: View,
        invocation: &Invocation,
        is_new: bool,
    ) -> Self {
        let now_ns = kit.clock.now_ns();
        let mut this = Self::new(kit, pid, view, now_ns);
        this.image = kit.maps.process(pid).map_or(0, |state| state.image);
        if !is_new {
            this.usage = Usage::from_now(pid);
        }
        let started_ns = now_ns.saturating_sub(started_ago_ns(pid).unwrap_or(0));
        this.loads.scan(kit, &mut this.probes, Some((started_ns, LATE_ATTACH)));
        this.inspect(kit);
        this.loads.foresee(kit, &mut this.probes, invocation, false);
        this
    }

    pub fn fork(&self, kit: &mut Kit, child: Pid, at_ns: u64) -> Self {
        let mut this = Self::new(kit, child, View::main_thread(child), at_ns);
        this.loads.inherit(kit, &mut this.probes, &self.probes, at_ns);
        this.sites.inherit(kit, &self.sites);
        this
    }

    pub fn exec(&mut self, kit: &mut Kit, image: u32, at_ns: u64) -> Invocation {
        if self.budget.due_ns().is_some()
            && let Some(state) = kit.maps.process(self.pid)
        {
            self.budget.finish(&Reading::of(&state, kit.clock, at_ns));
        }
        self.image = image;
        self.sites.finish(kit, at_ns);
        self.sites = Sites::new(self.pid, at_ns);
        self.probes.exec(kit);
        self.loads.exec(kit, at_ns);
        self.space = Space::new(self.probes.view());
        let invocation = Invocation::of(self.probes.view());
        self.loads.foresee(kit, &mut self.probes, &invocation, false);
        self.ledger.exec();
        self.memory_changed = self.calls.is_some();
        self.kernels.retire_all(kit);
        invocation
    }

    /// Any event but fork, exec and exit.
    pub fn handle(&mut self, kit: &mut Kit, header: &Header, at_ns: u64, event: Event) {
        let api = || CATALOG.get(header.detail as usize).map_or(Api::CudaDriver, |it| it.api);
        match event {
            Event::Call(call, trace) => self.call(kit, at_ns, call, &trace),
            Event::Copies(arrays) => {
                self.note_gaps();
                for index in 0..arrays[0].len() {
                    let operands = arrays.map(|array| array[index]);
                    self.directed.add(kit, &self.ledger, &mut self.space, operands);
                }
            }
            Event::Name(event, text) => {
                let key = Key { pid: self.pid.0, image: self.image, id: event.handle };
                self.kernels.named(kit, &mut self.space, key, event, text);
                if self.kernels.has_many_retired() {
                    self.kernels_due_ns = 0;
                    self.report(kit);
                }
            }
            Event::Kernel(key, stack) => {
                self.kernels.first_launch(kit, &mut self.space, key, api(), stack)
            }
            Event::Library { inode, name } => {
                let had_driver = self.loads.has_driver;
                self.loads.announced(kit, &mut self.probes, inode, &name, at_ns);
                if self.loads.has_driver && !had_driver {
                    self.kernels.forget_runtime(kit);
                }
                self.space.forget();
                self.inspect(kit);
            }
            Event::ThreadExit => {
                self.ledger.thread_exited(header.tid);
                if self.probes.thread_exited(kit, header.tid) {
                    let reason = Some("the thread that held the probes exited");
                    self.loads.interrupted(&self.probes, at_ns, Some(kit.clock.now_ns()), reason);
                }
                self.space.view = self.probes.view();
            }
            Event::Spent => self.govern(kit),
            Event::File { key, device, path } => {
                self.usage.add_file(key, kit.mounts.full_path(device, path))
            }
            Event::Disk { key, name } => self.usage.add_disk(key, name),
            Event::Fork { .. } | Event::Exec { .. } | Event::Exit { .. } | Event::OomKill => {}
        }
    }

    fn inspect(&mut self, kit: &mut Kit) {
        if std::mem::take(&mut self.loads.has_news) {
            self.sites.inspect(kit, self.probes.view());
        }
    }

    fn call(&mut self, kit: &mut Kit, at_ns: u64, event: &CallEvent, trace: &Trace) {
        let header = &event.header;
        let Some(entry) = CATALOG.get(header.detail as usize) else { return };
        let (operation, operands, result) = (entry.operation, event.operands, event.result as u32);
        let (sites, space) = (&mut self.sites, &mut self.space);
        match operation {
            Operation::AliasKernel if result == 0 => {
                return self.kernels.aliased(kit, operands[0], operands[1]);
            }
            Operation::AliasKernel => return,
            Operation::Tensor | Operation::HostTensor => {
                return sites.tensor(kit, space, operation, event, trace, at_ns);
            }
            Operation::TensorRefused | Operation::HostTensorRefused
                if self.failures.take(at_ns) =>
            {
                sites.refused(kit, space, operation, event, trace, at_ns);
                return self.report_memory(kit, at_ns);
            }
            Operation::TensorRefused | Operation::HostTensorRefused => {
                return kit.count("repeated_failures_omitted");
            }
            _ => {}
        }
        // A window shows half a story: an allocation whose free will not be seen, or a device that
        // the thread is about to leave. Only a failure to allocate stands on its own.
        if self.budget.is_windowed(entry.group())
            && (result == 0 || operation == Operation::FreeAsync)
        {
            return;
        }
        let is_undoing = result != 0 && operation == Operation::FreeAsync;
        self.pool_calls += u64::from(entry.group() == Group::Pool && !is_undoing);
        self.note_gaps();
        self.memory_changed |= entry.group() != Group::Context;
        let allocates = matches!(operation, Operation::Allocate(_) | Operation::AllocatePitched);
        if allocates && result == 0 && self.ledger.is_full() {
            kit.count("ledger_full");
        }
        let call = Call { tid: header.tid, function: &entry.name, operation, operands, result };
        self.ledger.apply(&call, &mut |body| match body {
            Body::CallFailed(_) if !self.failures.take(at_ns) => {
                kit.count("repeated_failures_omitted")
            }
            mut body => {
                self.sites.driver(kit, &mut self.space, &mut body, trace, at_ns);
                kit.emit(at_ns, body);
            }
        });
        // Whether the job works on is told by how its calls rise from here, so they are written now.
        if result == OUT_OF_MEMORY && self.failure_reports.take(at_ns) {
            self.calls = None;
            self.report(kit);
        }
    }

    fn note_gaps(&mut self) {
        if self.loads.has_gap {
            self.ledger.note_gap();
        }
    }

    pub fn rescan(&mut self) {
        self.loads.due_ns = 0;
    }

    pub fn due_ns(&self) -> u64 {
        self.loads.due_ns.min(self.budget.due_ns().unwrap_or(u64::MAX))
    }

    /// Does what is due.
    pub fn advance(&mut self, kit: &mut Kit, now_ns: u64) {
        if self.budget.due_ns().is_some_and(|due_ns| due_ns <= now_ns) {
            self.govern(kit);
        }
        if self.loads.due_ns <= now_ns {
            self.loads.scan(kit, &mut self.probes, None);
            self.inspect(kit);
        }
    }

    fn govern(&mut self, kit: &mut Kit) {
        let pid = self.pid;
        let read =
            |kit: &Kit| Some(Reading::of(&kit.maps.process(pid)?, kit.clock, kit.clock.now_ns()));
        let Some(reading) = read(kit) else { return };
        self.budget.hunt_cost_ns = self.sites.hunt_wanted(reading.at_ns);
        match self.budget.review(&reading, self.probes.all_closed()) {
            Order::Keep => {}
            Order::Attach => {
                self.probes.set_detached(kit, Vec::new());
                self.budget.opened(&read(kit).unwrap_or(reading));
            }
            Order::Detach => {
                self.probes.set_detached(kit, self.budget.detached());
                let is_windowed = self.budget.is_windowed(Group::Tensor);
                self.sites.set_watch(
                    is_windowed,
                    self.budget.is_hunting(),
                    self.budget.hunt_own_share,
                    reading.at_ns,
                );
                if self.budget.is_windowed(Group::Pool) {
                    self.ledger.forget_pool();
                    self.sites.forget_device();
                    self.memory_changed = true;
                }
                if self.budget.is_windowed(Group::Context) {
                    self.ledger.forget_current_contexts();
                }
            }
        }
    }

    pub fn report_memory(&mut self, kit: &mut Kit, at_ns: u64) {
        self.sites.report_allocators(kit, at_ns, false);
        if std::mem::take(&mut self.memory_changed) {
            let mut memory = self.ledger.memory();
            memory.device.allocations += self.skipped_pool_calls / 2;
            memory.device.frees += self.skipped_pool_calls / 2;
            memory.exact &= !self.probes.without_returns;
            kit.emit(at_ns, Body::Memory(memory.into()));
        }
    }

    /// About once a second. Gives its id in the host's pid namespace, if that is not ours.
    pub fn report(&mut self, kit: &mut Kit) -> Option<u32> {
        let now_ns = kit.clock.now_ns();
        if self.probes.check_seccomp(kit) {
            self.loads.interrupted(&self.probes, now_ns, None, None);
        }
        // Offsets into a file that was overwritten are no longer those of instructions.
        self.probes.remove(kit, |it| !it.is_mapped && !it.library.is_current());
        self.space.forget();
        self.sites.report(kit, &mut self.space, now_ns);
        let state = kit.maps.process(self.pid)?;
        self.report_state(kit, &state, now_ns);
        Some(state.host_pid as u32).filter(|&it| it != 0)
    }

    fn report_state(&mut self, kit: &mut Kit, state: &ProcessState, at_ns: u64) {
        let all = state.hits.as_flattened();
        self.hits = Timed {
            count: all.iter().map(|it| it.count).sum(),
            total_ns: all.iter().map(|it| it.total_ns).sum(),
        };
        self.usage.report(kit, self.pid, at_ns, &state.usage);
        let any_library = self.loads.report(kit, at_ns);
        if std::mem::replace(&mut self.lost_calls, state.lost_calls) != state.lost_calls {
            self.sites.note_loss();
        }
        let tensor_hits: u64 = state.hits[Group::Tensor as usize].iter().map(|it| it.count).sum();
        if !any_library && self.calls.is_none() && self.hits.count == tensor_hits {
            return;
        }
        if state.lost_calls > 0 {
            self.ledger.note_loss();
            self.memory_changed = true;
        }
        let reading = Reading::of(state, kit.clock, at_ns);
        let mut calls = calls::record(
            self.pid,
            &self.budget,
            &reading,
            state.calls.undirected_bytes,
            &self.directed,
        );
        calls.syncs.sampling.exact &= !self.probes.without_returns;
        if !self.budget.sampling(Group::Pool, &reading).exact {
            self.skipped_pool_calls =
                self.budget.estimate(&reading).1.saturating_sub(self.pool_calls);
            self.memory_changed = true;
        }
        self.memory_changed |= self.calls.is_none();
        if at_ns >= self.kernels_due_ns {
            let period_ns = at_ns.saturating_sub(self.began_ns) / KERNEL_REPORTS_SO_FAR;
            self.kernels_due_ns = at_ns + period_ns.clamp(KERNEL_PERIOD_NS.0, KERNEL_PERIOD_NS.1);
            self.kernels.report(kit, self.pid, at_ns, state.calls.launches, calls.launches.count);
        }
        if self.calls.as_ref() != Some(&calls) {
            kit.emit(at_ns, Body::Calls(calls.clone().into()));
            self.calls = Some(calls);
        }
    }

    /// Writes the final totals, and takes everything of this process's out of the kernel. `state` is
    /// `None` if it left with a lost event.
    pub fn finish(mut self, kit: &mut Kit, state: Option<&ProcessState>, at_ns: u64) -> Timed {
        self.probes.remove(kit, |_| true);
        self.loads.abandon(at_ns, u64::MAX);
        self.kernels.retire_all(kit);
        self.kernels_due_ns = 0;
        if let Some(state) = state {
            self.budget.finish(&Reading::of(state, kit.clock, at_ns));
            self.report_state(kit, state, at_ns);
        }
        self.loads.report(kit, at_ns);
        self.report_memory(kit, at_ns);
        self.sites.finish(kit, at_ns);
        self.usage.release(kit);
        self.hits
    }
}
