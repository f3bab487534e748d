//! Windows that every rank opens at the same time, so that their collectives can be matched.
//!
//! Ranks cannot talk to each other, and may be on different hosts. So a shared window begins when
//! Unix time is a multiple of a power of two. A rank that can afford few windows then still opens
//! them together with the other ranks.

use observer_ebpf::Group;

use super::CallReading;

/// Long enough for a few slow steps. Mostly its cost ends it sooner.
const LENGTH_NS: u64 = 1 << 33;
/// A rank whose last window is still closing tries again this often, for this long.
const RETRY_NS: (u64, u64) = (1 << 23, 1 << 28);
const SHORTEST_PERIOD_NS: u64 = 1 << 31;

#[derive(Default)]
pub(super) struct SharedWindows {
    open: Option<CallReading>,
    /// When the open one ends, or the next one begins.
    pub due_ns: Option<u64>,
    period_ns: u64,
}

/// What shared windows may cost.
pub(super) struct SharedWindowLimits {
    pub each_ns: f64,
    /// The share of a thread's time.
    pub share: f64,
    pub least_period_ns: u64,
}

impl SharedWindows {
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Returns true if a shared window has opened or closed. `held` are the groups that are
    /// attached only during one. `is_ready` says that earlier probes have all gone.
    pub fn review(
        &mut self,
        now: &CallReading,
        limits: &SharedWindowLimits,
        held: &[Group],
        is_ready: bool,
    ) -> bool {
        let is_needed = !held.is_empty();
        let is_due = self.due_ns.is_some_and(|due_ns| now.at_ns >= due_ns);
        let was_open = self.is_open();
        if let Some(start) = self.open {
            let spent_ns = now.spent_since(&start, |group| held.contains(&group));
            if is_needed && !is_due && spent_ns < limits.each_ns {
                return false;
            }
            self.period_ns = ((spent_ns / limits.share) as u64).min(1 << 42).next_power_of_two();
            (self.open, self.due_ns) = (None, None);
        } else if is_due && is_needed && is_ready {
            (self.open, self.due_ns) = (Some(*now), Some(now.at_ns + LENGTH_NS));
            return true;
        } else if is_due && is_needed && now.at_ns % SHORTEST_PERIOD_NS < RETRY_NS.1 {
            self.due_ns = Some(now.at_ns + RETRY_NS.0);
            return false;
        }
        if is_due || self.due_ns.is_none() || !is_needed {
            let period_ns = self
                .period_ns
                .max(SHORTEST_PERIOD_NS)
                .max(limits.least_period_ns.next_power_of_two());
            self.due_ns = is_needed.then(|| (now.at_ns + 1).next_multiple_of(period_ns));
        }
        was_open
    }
}
