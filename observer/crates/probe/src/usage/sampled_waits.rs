//! Filling in a process's waits for the time in which the scheduler's hooks were paused.

use observer_ebpf::{CountAndTime, UsageCounters};

/// The count and the time of waits for a CPU, of sleeps, and of uninterruptible sleeps.
type WaitFigures = [f64; 6];

fn figures(usage: &UsageCounters) -> WaitFigures {
    let kinds = [usage.run_queue, usage.off_cpu, usage.uninterruptible];
    bytemuck::cast::<[CountAndTime; 3], [u64; 6]>(kinds).map(|figure| figure as f64)
}

pub(crate) struct SampledWaits {
    is_watched: bool,
    /// When that last changed, and the counts then.
    since_ns: u64,
    counted: WaitFigures,
    /// The figures per nanosecond in the last window.
    rates: WaitFigures,
    /// The estimated figures of the pauses that are over.
    unseen: WaitFigures,
}

impl SampledWaits {
    pub fn new(now_ns: u64, is_watched: bool) -> Self {
        let (counted, rates, unseen) = Default::default();
        Self { is_watched, since_ns: now_ns, counted, rates, unseen }
    }

    pub fn set_watched(&mut self, usage: &UsageCounters, is_watched: bool, now_ns: u64) {
        let (now, span_ns) = (figures(usage), now_ns.saturating_sub(self.since_ns).max(1) as f64);
        if self.is_watched {
            self.rates = std::array::from_fn(|index| (now[index] - self.counted[index]) / span_ns);
        }
        self.unseen = self.unseen_until(now_ns);
        (self.is_watched, self.since_ns, self.counted) = (is_watched, now_ns, now);
    }

    fn unseen_until(&self, now_ns: u64) -> WaitFigures {
        let paused_ns = if self.is_watched { 0 } else { now_ns.saturating_sub(self.since_ns) };
        std::array::from_fn(|index| self.unseen[index] + self.rates[index] * paused_ns as f64)
    }

    pub fn estimate(&self, usage: &UsageCounters, now_ns: u64) -> UsageCounters {
        let unseen: [CountAndTime; 3] =
            bytemuck::cast(self.unseen_until(now_ns).map(|figure| figure as u64));
        let mut usage = *usage;
        let kinds = [&mut usage.run_queue, &mut usage.off_cpu, &mut usage.uninterruptible];
        for (waits, unseen) in kinds.into_iter().zip(unseen) {
            waits.count = waits.count.saturating_add(unseen.count);
            waits.total_ns = waits.total_ns.saturating_add(unseen.total_ns);
        }
        usage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_goes_on_at_the_rate_of_the_window_before_it() {
        let queued = |count| UsageCounters {
            run_queue: CountAndTime { count, total_ns: 10 * count },
            ..UsageCounters::default()
        };
        let mut waits = SampledWaits::new(0, true);
        waits.set_watched(&queued(50), false, 100);
        assert_eq!(waits.estimate(&queued(50), 500), queued(250));
        waits.set_watched(&queued(50), true, 1000);
        assert_eq!(waits.estimate(&queued(60), 2000), queued(510));
    }
}
