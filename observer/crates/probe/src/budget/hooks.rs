//! What one process may spend on each tracepoint that it hits often.

use observer_ebpf::{HOOK_HITS_PER_EVENT, Hook};

use super::credit::BURST_NS;

/// The part of the budget that each hook gets. A job that hits a hook this often has little time
/// left for GPU calls.
const HOOK_PART: f64 = 0.3;

/// What a hit costs, in hits of an emulated uprobe. A switch is three programs: the wake-up, the
/// leaving and the coming back. A request is two, of which one adds to a map.
fn cost_in_probes(hook: Hook) -> f64 {
    match hook {
        Hook::Scheduler => 0.8,
        Hook::FileFaults => 0.4,
        Hook::BlockIo => 1.0,
    }
}

pub(crate) fn hook_cost_ns(hook: Hook, hits: u64, probe_ns: u64) -> f64 {
    hits as f64 * cost_in_probes(hook) * probe_ns as f64
}

/// A process's counts at one moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct HookReading {
    pub at_ns: u64,
    /// Of all its threads.
    pub cpu_ns: u64,
    pub hits: u64,
}

/// The time that a hook may still take from one process.
#[derive(Clone, Copy)]
pub(crate) struct HookCredit {
    last: HookReading,
    /// How far it is below a full burst.
    spent_ns: f64,
}

impl HookCredit {
    pub fn new(at_ns: u64, cpu_ns: u64) -> Self {
        Self { last: HookReading { at_ns, cpu_ns, hits: 0 }, spent_ns: 0.0 }
    }

    /// Returns how long the hook must be paused, if the credit has run out. The hits are spread
    /// over all running threads, so the budget applies to wall time or CPU time, whichever is more.
    pub fn review(
        &mut self,
        hook: Hook,
        now: HookReading,
        share: f64,
        probe_ns: u64,
    ) -> Option<u64> {
        let last = std::mem::replace(&mut self.last, now);
        let passed_ns =
            now.at_ns.saturating_sub(last.at_ns).max(now.cpu_ns.saturating_sub(last.cpu_ns));
        let cost_ns = hook_cost_ns(hook, now.hits.saturating_sub(last.hits), probe_ns);
        self.spent_ns = (self.spent_ns + cost_ns - HOOK_PART * share * passed_ns as f64).max(0.0);
        let debt_ns = self.spent_ns - share * BURST_NS / 2.0;
        // The next window lasts until the next event.
        let window_ns = hook_cost_ns(hook, HOOK_HITS_PER_EVENT, probe_ns);
        (debt_ns > 0.0).then(|| (debt_ns.max(window_ns) / (HOOK_PART * share)) as u64)
    }
}

#[cfg(test)]
mod tests {
    use observer_model::SECOND_NS;

    use super::*;

    const PROBE_NS: u64 = 700;

    /// The share of a minute that the hook takes from each of `threads` running threads.
    fn share_taken(hits_a_second: u64, threads: u64) -> (f64, bool) {
        let (mut credit, mut now, mut paused) =
            (HookCredit::new(0, 0), HookReading::default(), false);
        while now.at_ns < 60 * SECOND_NS {
            now.at_ns += HOOK_HITS_PER_EVENT * SECOND_NS / hits_a_second;
            (now.cpu_ns, now.hits) = (now.at_ns * threads, now.hits + HOOK_HITS_PER_EVENT);
            if let Some(pause_ns) = credit.review(Hook::Scheduler, now, 0.01, PROBE_NS) {
                (now.at_ns, paused) = (now.at_ns + pause_ns, true);
            }
        }
        (hook_cost_ns(Hook::Scheduler, now.hits, PROBE_NS) / (now.at_ns * threads) as f64, paused)
    }

    #[test]
    fn a_hook_is_paused_only_past_its_part_of_the_budget_and_then_keeps_within_it() {
        assert!(!share_taken(4_000, 1).1 && !share_taken(60_000, 16).1);
        for rate in [10_000, 100_000, 400_000] {
            let (share, paused) = share_taken(rate, 1);
            assert!(paused && (0.002..0.004).contains(&share), "{rate}: {share}");
        }
    }
}
