//! Pausing a tracepoint that costs one process more than its part of the budget.
//!
//! A tracepoint costs something even where its program returns at once, and it has no filter. So it
//! is paused for every process together, until the one that overdrew has earned another window.

use observer_ebpf::Hook;
use observer_model::SECOND_NS;

use super::Kit;
use super::load::{Tracepoints, signal_of};

/// A hook that has stayed attached this long is no longer in windows.
const SETTLED_NS: u64 = 3 * SECOND_NS;

/// A stretch of time in which a hook was attached only now and then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Windowed {
    pub start_ns: u64,
    pub end_ns: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct Schedule {
    /// While it is paused.
    resume_ns: Option<u64>,
    attached_ns: u64,
    first_paused_ns: Option<u64>,
}

pub(super) struct Hooks {
    tracepoints: Vec<Tracepoints>,
    schedules: [Schedule; Hook::COUNT],
}

impl Hooks {
    pub fn new(tracepoints: Vec<Tracepoints>) -> Self {
        Self { tracepoints, schedules: Default::default() }
    }

    fn tracepoints(&mut self, hook: Hook) -> Option<&mut Tracepoints> {
        self.tracepoints.iter_mut().find(|it| it.signal == signal_of(hook))
    }

    /// `None` while it is paused.
    pub fn attached_ns(&self, hook: Hook) -> Option<u64> {
        let schedule = self.schedules[hook as usize];
        schedule.resume_ns.is_none().then_some(schedule.attached_ns)
    }

    pub fn due_ns(&self) -> Option<u64> {
        self.schedules.iter().filter_map(|it| it.resume_ns).min()
    }

    pub fn due(&self, now_ns: u64) -> Option<Hook> {
        let is_due =
            |it: &Hook| self.schedules[*it as usize].resume_ns.is_some_and(|it| it <= now_ns);
        Hook::ALL.iter().copied().find(is_due)
    }

    /// The latest such stretch. One that ends within moments of `now_ns` may yet go on.
    pub fn windowed(&self, hook: Hook, now_ns: u64) -> Option<Windowed> {
        let start_ns = self.schedules[hook as usize].first_paused_ns?;
        let end_ns = self.attached_ns(hook).filter(|it| now_ns >= it + SETTLED_NS);
        Some(Windowed { start_ns, end_ns })
    }
}

impl Kit {
    pub fn pause_hook(&mut self, hook: Hook, pause_ns: u64) {
        let now_ns = self.clock.now_ns();
        let ongoing = self.hooks.windowed(hook, now_ns).filter(|it| it.end_ns.is_none());
        let schedule = &mut self.hooks.schedules[hook as usize];
        schedule.first_paused_ns = Some(ongoing.map_or(now_ns, |it| it.start_ns));
        schedule.resume_ns = schedule.resume_ns.max(Some(now_ns + pause_ns));
        self.maps.set_hook(hook, None);
        if let Some(tracepoints) = self.hooks.tracepoints(hook) {
            tracepoints.links.clear();
        }
    }

    /// False if it stays paused.
    pub fn resume_hook(&mut self, hook: Hook) -> bool {
        let attached = self.hooks.tracepoints(hook).map(|it| it.attach(&mut self.linker.ebpf));
        let (now_ns, schedule) = (self.clock.now_ns(), &mut self.hooks.schedules[hook as usize]);
        if attached != Some(Ok(())) {
            schedule.resume_ns = Some(now_ns + SECOND_NS);
            self.count("reattach_failed");
            return false;
        }
        (schedule.resume_ns, schedule.attached_ns) = (None, now_ns);
        self.maps.set_hook(hook, Some(now_ns.wrapping_sub(self.clock.at_monotonic(0))));
        true
    }
}
