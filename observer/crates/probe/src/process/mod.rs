//! Everything that the probes know of one process.

mod callers;
mod events;
mod gaps;
mod report;

use observer_ebpf::{Group, Hook, ProcessState, Timed};
use observer_host::target::{Invocation, View, started_ago_ns};
use observer_model::rate_limit::Ration;
use observer_model::{Calls, Pid};

use self::callers::Callers;
use self::gaps::Declared;
use super::attach::Attachments;
use super::budget::{Budget, HookCredit, HookReading, Order, Reading};
use super::calls::Directed;
use super::collectives::Tracker;
use super::kernels::Kernels;
use super::ledger::Ledger;
use super::loads::{LATE_ATTACH, Loads};
use super::sites::Sites;
use super::space::Space;
use super::usage::{Usage, cpu_ns};
use super::{Account, Kit, Sighting};

pub(super) struct Observed {
    pid: Pid,
    pub account: Account,
    image: u32,
    began_ns: u64,
    probes: Attachments,
    loads: Loads,
    space: Space,
    budget: Budget,
    hook_credits: [HookCredit; Hook::COUNT],
    callers: Callers,
    declared: Declared,
    ledger: Ledger,
    /// Calls that reached the ledger. The rest of the budget's estimate did not.
    ledger_calls: u64,
    skipped_ledger_calls: u64,
    memory_changed: bool,
    /// For errors in general, for the driver's "out of memory", and for PyTorch's.
    failures: [Ration; 3],
    failure_reports: Ration,
    directed: Directed,
    /// `None` until the process is known to have a GPU library.
    calls: Option<Calls>,
    collectives: Tracker,
    kernels: Kernels,
    kernels_due_ns: u64,
    sites: Sites,
    lost_calls: u64,
    usage: Usage,
    lingering_cost_ns: u64,
    hits: Timed,
}

impl Observed {
    fn new(kit: &Kit, pid: Pid, view: View, now_ns: u64) -> Self {
        Self {
            pid,
            account: kit.account.clone(),
            image: 0,
            began_ns: now_ns,
            probes: Attachments::new(pid, view),
            loads: Loads::new(pid, now_ns),
            space: Space::new(view),
            budget: Budget::new(kit.options.budget, now_ns),
            ledger: Ledger::new(pid),
            hook_credits: [HookCredit::new(now_ns, 0); _],
            callers: Callers::default(),
            declared: Declared::default(),
            ledger_calls: 0,
            skipped_ledger_calls: 0,
            memory_changed: false,
            // A loop that fails on every call says the same thing each time.
            failures: [4096, 4096, 64].map(|burst| Ration::per_second(burst, 2)),
            failure_reports: Ration::per_second(1, 1),
            directed: Directed::default(),
            calls: None,
            collectives: Tracker::new(pid),
            kernels: Kernels::default(),
            kernels_due_ns: now_ns,
            sites: Sites::new(pid, now_ns),
            lost_calls: 0,
            usage: Usage::new(kit, now_ns),
            lingering_cost_ns: 0,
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
        sighting: Option<&Sighting>,
    ) -> Self {
        let now_ns = kit.clock.now_ns();
        let mut this = Self::new(kit, pid, view, now_ns);
        this.image = kit.maps.process(pid).map_or(0, |state| state.image);
        if !is_new {
            this.usage.start_from_now(pid);
            this.hook_credits = [HookCredit::new(now_ns, cpu_ns(pid)); _];
        }
        let started_ns = now_ns.saturating_sub(started_ago_ns(pid).unwrap_or(0));
        if let Some(Sighting { inode, name, at_ns }) = sighting {
            // It may not be among the mappings just yet.
            this.loads.announced(kit, &mut this.probes, *inode, name, *at_ns);
            this.loads.sighted_ns = Some(*at_ns);
        }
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
            self.budget.finish(&reading(kit, &state, at_ns));
            self.declare_sampled_allocations(kit, at_ns);
        }
        self.callers.forget(kit);
        self.image = image;
        self.sites.finish(kit, at_ns);
        self.sites = Sites::new(self.pid, at_ns);
        self.probes.exec(kit);
        self.loads.exec(kit, at_ns);
        self.space = Space::new(self.probes.view());
        let invocation = Invocation::of(self.probes.view());
        self.loads.foresee(kit, &mut self.probes, &invocation, false);
        self.ledger.exec();
        self.collectives.exec(at_ns);
        self.memory_changed = self.calls.is_some();
        self.kernels.retire_all(kit);
        invocation
    }

    /// After events were lost. Gives its new invocation if an exec was among them.
    pub fn resynchronize(&mut self, kit: &mut Kit, now_ns: u64) -> Option<Invocation> {
        let image = kit.maps.process(self.pid).map(|it| it.image).filter(|&it| it != self.image);
        let invocation = image.map(|image| self.exec(kit, image, now_ns));
        if invocation.is_some() {
            self.ledger.note_loss();
        }
        self.loads.due_ns = 0;
        invocation
    }

    pub fn has_windows(&self) -> bool {
        self.budget.has_windows()
    }

    pub fn due_ns(&self) -> u64 {
        self.loads.next_ns().min(self.budget.due_ns().unwrap_or(u64::MAX))
    }

    /// Does what is due.
    pub fn advance(&mut self, kit: &mut Kit, now_ns: u64) {
        if self.due_ns() <= now_ns {
            kit.account = self.account.clone();
        }
        if self.budget.due_ns().is_some_and(|due_ns| due_ns <= now_ns) {
            self.govern(kit);
        }
        self.loads.look_again(kit, &mut self.probes, now_ns);
        if self.loads.due_ns <= now_ns {
            self.loads.scan(kit, &mut self.probes, None);
            self.inspect(kit);
        }
    }

    /// Gives how long a hook must be paused, if this process has overdrawn it.
    pub fn review_hook(&mut self, kit: &Kit, hook: Hook) -> Option<u64> {
        let hits = kit.maps.process(self.pid)?.hook_hits[hook as usize];
        let now = HookReading { at_ns: kit.clock.now_ns(), cpu_ns: cpu_ns(self.pid), hits };
        self.hook_credits[hook as usize].review(
            hook,
            now,
            kit.options.budget?,
            kit.costs.emulated_ns,
        )
    }

    /// The scheduler's hooks have just been paused, or resumed.
    pub fn scheduler_changed(&mut self, kit: &Kit, is_attached: bool) {
        if let Some(state) = kit.maps.process(self.pid) {
            self.usage.set_watched(&state.usage, is_attached, kit.clock.now_ns());
        }
    }

    fn govern(&mut self, kit: &mut Kit) {
        let pid = self.pid;
        let read = |kit: &Kit| Some(reading(kit, &kit.maps.process(pid)?, kit.clock.now_ns()));
        let Some(reading) = read(kit) else { return };
        self.budget.crowd = kit.crowd;
        self.budget.hunt_cost_ns = self.sites.hunt_wanted(reading.at_ns);
        let all_closed = self.probes.all_closed();
        let [had_pool, had_ledger] =
            [Group::Pool, Group::Ledger].map(|it| !self.budget.is_windowed(it));
        self.lingering_cost_ns += self.budget.lingered(self.probes.take_lingering_ns());
        match self.budget.review(&reading, all_closed) {
            Order::Keep => {}
            Order::Attach => {
                self.probes.set_detached(kit, Vec::new());
                self.budget.opened(&read(kit).unwrap_or(reading));
            }
            Order::Detach => {
                self.probes.set_detached(kit, self.budget.detached());
                self.collectives.set_watched(self.sees_rounds(), kit.clock.now_ns());
                let is_windowed = self.budget.is_windowed(Group::Tensor);
                self.sites.set_watch(
                    is_windowed,
                    self.budget.is_hunting(),
                    self.budget.hunt_own_share,
                    reading.at_ns,
                );
                if had_pool && self.budget.is_windowed(Group::Pool) {
                    self.ledger.forget_pool();
                    self.sites.forget_device();
                    self.memory_changed = true;
                }
                if had_ledger && self.budget.is_windowed(Group::Ledger) {
                    self.note_unseen_allocations();
                }
                if self.budget.is_windowed(Group::Context) {
                    self.ledger.forget_current_contexts();
                }
                self.declare_sampled_allocations(kit, reading.at_ns);
            }
        }
    }

    fn sees_rounds(&self) -> bool {
        self.budget.sees_rounds() && self.probes.debugged.is_none()
    }
}

fn reading(kit: &Kit, state: &ProcessState, at_ns: u64) -> Reading {
    Reading::of(state, kit.clock, kit.hooks.attached_ns(Hook::Scheduler), at_ns)
}
