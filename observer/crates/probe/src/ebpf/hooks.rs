//! Pausing a tracepoint that costs one process more than its part of the budget.
//!
//! A tracepoint costs something even where its program returns at once, and it has no filter. So it
//! is paused for every process together, until the one that overdrew has earned another window.

use aya::Ebpf;
use observer_ebpf::Hook;
use observer_host::Clock;
use observer_model::SECOND_NS;

use super::maps::Maps;
use super::tracepoints::{Tracepoints, signal_of};

/// A hook that has stayed attached this long no longer counts as sampled.
const SETTLED_NS: u64 = 3 * SECOND_NS;

/// A stretch of time in which a hook was attached only now and then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SampledSpan {
    pub start_ns: u64,
    pub end_ns: Option<u64>,
}

#[derive(Clone, Copy, Default)]
struct HookSchedule {
    /// When to attach it again. This is set only while it is paused.
    resume_ns: Option<u64>,
    attached_ns: u64,
    first_paused_ns: Option<u64>,
}

pub(crate) struct Hooks {
    tracepoints: Vec<Tracepoints>,
    schedules: [HookSchedule; Hook::COUNT],
}

impl Hooks {
    pub fn new(tracepoints: Vec<Tracepoints>) -> Self {
        Self { tracepoints, schedules: Default::default() }
    }

    fn tracepoints(&mut self, hook: Hook) -> Option<&mut Tracepoints> {
        self.tracepoints.iter_mut().find(|tracepoints| tracepoints.signal == signal_of(hook))
    }

    /// Since when a hook has been attached. `None` while it is paused.
    pub fn attached_ns(&self, hook: Hook) -> Option<u64> {
        let schedule = self.schedules[hook as usize];
        schedule.resume_ns.is_none().then_some(schedule.attached_ns)
    }

    pub fn due_ns(&self) -> Option<u64> {
        self.schedules.iter().filter_map(|schedule| schedule.resume_ns).min()
    }

    pub fn due(&self, now_ns: u64) -> Option<Hook> {
        let is_due = |hook: &Hook| {
            self.schedules[*hook as usize].resume_ns.is_some_and(|resume_ns| resume_ns <= now_ns)
        };
        Hook::ALL.iter().copied().find(is_due)
    }

    /// The latest span in which a hook was sampled. Its end is given only once the hook has stayed
    /// attached for a while.
    pub fn windowed(&self, hook: Hook, now_ns: u64) -> Option<SampledSpan> {
        let start_ns = self.schedules[hook as usize].first_paused_ns?;
        let end_ns =
            self.attached_ns(hook).filter(|attached_ns| now_ns >= attached_ns + SETTLED_NS);
        Some(SampledSpan { start_ns, end_ns })
    }

    /// Detaches a hook for at least `pause_ns`.
    pub fn pause(&mut self, hook: Hook, maps: &mut Maps, now_ns: u64, pause_ns: u64) {
        let ongoing = self.windowed(hook, now_ns).filter(|span| span.end_ns.is_none());
        let schedule = &mut self.schedules[hook as usize];
        schedule.first_paused_ns = Some(ongoing.map_or(now_ns, |span| span.start_ns));
        schedule.resume_ns = schedule.resume_ns.max(Some(now_ns + pause_ns));
        maps.set_hook(hook, None);
        if let Some(tracepoints) = self.tracepoints(hook) {
            tracepoints.links.clear();
        }
    }

    /// Attaches a paused hook again. Returns false if that fails; it is then due again in a second.
    pub fn resume(&mut self, hook: Hook, ebpf: &mut Ebpf, maps: &mut Maps, clock: Clock) -> bool {
        let attached = self.tracepoints(hook).map(|tracepoints| tracepoints.attach(ebpf));
        let (now_ns, schedule) = (clock.now_ns(), &mut self.schedules[hook as usize]);
        if attached != Some(Ok(())) {
            schedule.resume_ns = Some(now_ns + SECOND_NS);
            return false;
        }
        (schedule.resume_ns, schedule.attached_ns) = (None, now_ns);
        maps.set_hook(hook, Some(now_ns.wrapping_sub(clock.at_monotonic(0))));
        true
    }
}
