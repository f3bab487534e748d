//! Doing some things less often than their thread polls.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::polling::Poll;

/// Wake-ups are late by varying amounts. Without slack, a period of ten polls would take eleven.
const SLACK: Duration = Duration::from_millis(20);

/// A costly read rests this many times its CPU time. At 0.05% of a core each, the handful that
/// there are fit the observer's 0.5%.
const REST_FACTOR: u32 = 2000;

/// However costly a read is, its figures are no older than this.
const MAX_REST: Duration = Duration::from_secs(5);

/// An unchanged device sample is repeated this often, so that a longer silence means a gap.
pub(super) const DEVICE_REPEAT: Duration = Duration::from_secs(1);

/// The same for the records that are read once a second.
pub(super) const DETAIL_REPEAT: Duration = Duration::from_secs(5);

/// When something was last done.
#[derive(Clone, Copy, Default)]
pub(super) struct IntervalTimer(Option<Instant>);

impl IntervalTimer {
    pub fn is_due(self, now: Instant, period: Duration) -> bool {
        self.0.is_none_or(|last| now.duration_since(last) + SLACK >= period)
    }

    pub fn restart(&mut self, now: Instant) {
        self.0 = Some(now);
    }

    /// Whether it is due, in which case it starts over.
    pub fn fire(&mut self, now: Instant, period: Duration) -> bool {
        let is_due = self.is_due(now, period);
        if is_due {
            self.restart(now);
        }
        is_due
    }
}

/// A read that is cheap on one machine and costs milliseconds on another. It runs at every poll
/// where it is cheap, and less often where it is not.
#[derive(Default)]
pub(super) struct CostlyRead {
    timer: IntervalTimer,
    rest: Duration,
    last_cost: Duration,
}

impl CostlyRead {
    pub fn run<T>(&mut self, poll: &Poll, read: impl FnOnce() -> T) -> Option<T> {
        (self.timer.fire(poll.now, self.rest) || poll.is_last).then(|| {
            let (value, cost) = cpu_time_of(read);
            // It must be costly twice in a row, since one read can be slow by chance, and the first
            // always is.
            let cost = cost.min(std::mem::replace(&mut self.last_cost, cost));
            self.rest = cost.saturating_mul(REST_FACTOR).min(MAX_REST);
            value
        })
    }
}

pub fn cpu_time_of<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let before = now();
    (work(), now().saturating_sub(before))
}

/// Passes a value that has changed. An unchanged value passes once in a while, and after a phase
/// boundary.
#[derive(Default)]
pub(super) struct ChangeFilter<T> {
    last: Option<T>,
    boundaries: u64,
    timer: IntervalTimer,
}

impl<T: Clone + PartialEq> ChangeFilter<T> {
    pub fn admit(&mut self, poll: &Poll, value: &T, repeat_after: Duration) -> bool {
        let boundaries = std::mem::replace(&mut self.boundaries, poll.hub.boundaries());
        let has_changed = self.last.as_ref() != Some(value) || boundaries != self.boundaries;
        let admit = has_changed || poll.is_last || self.timer.is_due(poll.now, repeat_after);
        if admit {
            self.last = Some(value.clone());
            self.timer.restart(poll.now);
        }
        admit
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixture::FakeMachine;
    use super::*;

    #[test]
    fn an_unchanged_value_is_repeated_only_after_a_while() {
        let (mut machine, mut changes) = (FakeMachine::new(), ChangeFilter::default());
        let admitted = [1, 1, 1, 2, 2, 2, 2]
            .map(|value| changes.admit(&machine.next_second(), &value, Duration::from_secs(3)));
        assert_eq!(admitted, [true, false, false, true, false, false, true]);
    }

    #[test]
    fn a_costly_read_rests_but_not_through_the_last_poll() {
        let (mut machine, mut costly) = (FakeMachine::new(), CostlyRead::default());
        let burn = || {
            let mut spent = Duration::ZERO;
            while spent < MAX_REST / REST_FACTOR {
                spent += cpu_time_of(|| ()).1;
            }
        };
        let ran = [(); 7].map(|()| costly.run(&machine.next_second(), burn).is_some());
        assert_eq!(ran, [true, true, false, false, false, false, true]);
        assert!(costly.run(&Poll { is_last: true, ..machine.next_second() }, burn).is_some());
    }
}
