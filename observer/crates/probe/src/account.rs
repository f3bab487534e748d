//! What the probes have cost and lost for one job, and what it may still have of what is rationed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use observer_ebpf::{Failure, Timed};
use observer_model::rate_limit::Ration;
use observer_model::{Loss, SECOND_NS};

/// The kernel's counters, which all jobs share.
pub(super) type Failures = [u64; Failure::COUNT];

/// Clones are the same account. The default is for a job that has the probes to itself.
#[derive(Clone, Default)]
pub struct Account(Rc<RefCell<Entries>>);

struct Entries {
    /// Where the probes are shared: the counters as they were when the job began.
    failures_before: Option<Failures>,
    lost_calls: u64,
    /// What was left out, by cause.
    counts: BTreeMap<&'static str, u64>,
    hits: Timed,
    early_attaches: Ration,
    idle_attaches: Ration,
    details: Ration,
}

impl Default for Entries {
    fn default() -> Self {
        Self {
            failures_before: None,
            lost_calls: 0,
            counts: BTreeMap::new(),
            hits: Timed::default(),
            // Enough for a launcher and its ranks, and little for a storm of short children.
            early_attaches: Ration::per_second(48, 4),
            // Each holds up the job's forks for some milliseconds.
            idle_attaches: Ration::new(4, 2 * SECOND_NS),
            // About 30 MB a day, and all of a job that allocates through a cache.
            details: Ration::per_second(200_000, 20),
        }
    }
}

impl Account {
    pub(super) fn since(failures: Failures) -> Self {
        Self(Rc::new(Entries { failures_before: Some(failures), ..Entries::default() }.into()))
    }

    pub(super) fn take_early_attach(&self, now_ns: u64) -> bool {
        self.0.borrow_mut().early_attaches.take(now_ns)
    }

    /// A process has ended that had probes ahead of need, and never needed them.
    pub(super) fn note_idle_attach(&self, now_ns: u64) {
        self.0.borrow_mut().idle_attaches.take(now_ns);
    }

    pub(super) fn has_use_for_foresight(&self, now_ns: u64) -> bool {
        self.0.borrow().idle_attaches.left(now_ns) > 0
    }

    pub(super) fn take_detail(&self, now_ns: u64) -> bool {
        self.0.borrow_mut().details.take(now_ns)
    }

    pub fn count(&self, cause: &'static str, count: u64) {
        *self.0.borrow_mut().counts.entry(cause).or_default() += count;
    }

    pub(super) fn add_lost_calls(&self, count: u64) {
        self.0.borrow_mut().lost_calls += count;
    }

    /// One process's hits have gone from `before` to `now`.
    pub(super) fn add_hits(&self, before: Timed, now: Timed) {
        let hits = &mut self.0.borrow_mut().hits;
        hits.count += now.count.saturating_sub(before.count);
        hits.total_ns += now.total_ns.saturating_sub(before.total_ns);
    }

    pub(super) fn hits(&self) -> Timed {
        self.0.borrow().hits
    }

    /// Only a lost call is known to be this job's. Other failures count for each job of their time.
    pub(super) fn loss(&self, mut failures: Failures) -> Loss {
        let entries = self.0.borrow();
        if let Some(before) = entries.failures_before {
            failures.iter_mut().zip(before).for_each(|(now, it)| *now = now.saturating_sub(it));
            failures[Failure::CallLost as usize] = entries.lost_calls;
        }
        let named = Failure::ALL.iter().zip(failures).map(|(&it, count)| (name(it), count));
        let causes = named.chain(entries.counts.iter().map(|(&name, &count)| (name, count)));
        let mut loss = Loss::default();
        for (name, count) in causes.filter(|(_, count)| *count > 0) {
            *loss.causes.entry(name.into()).or_default() += count;
        }
        loss.lost_events =
            failures[Failure::CallLost as usize] + failures[Failure::LifecycleLost as usize];
        loss
    }
}

fn name(failure: Failure) -> &'static str {
    match failure {
        Failure::CallLost => "calls_lost",
        Failure::LifecycleLost => "process_events_lost",
        Failure::DetailLost => "names_and_stacks_lost",
        Failure::ProcessTableFull => "process_table_full",
        Failure::ThreadTableFull => "thread_table_full",
        Failure::KernelTableFull => "kernel_table_full",
        Failure::FileTableFull => "file_table_full",
        Failure::DiskTableFull => "disk_table_full",
        Failure::CallerTableFull => "caller_table_full",
        Failure::ArgumentUnreadable => "arguments_unreadable",
        Failure::BatchTruncated => "batches_truncated",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_not_charged_with_earlier_losses_or_with_a_neighbours_calls() {
        let account = Account::since([3; _]);
        account.add_lost_calls(2);
        let mut failures = [3; _];
        (failures[Failure::CallLost as usize], failures[Failure::LifecycleLost as usize]) = (90, 4);
        let loss = account.loss(failures);
        let causes = [("calls_lost".into(), 2), ("process_events_lost".into(), 1)];
        assert_eq!((loss.lost_events, loss.causes), (3, causes.into()));
        assert_eq!(Account::default().loss(failures).lost_events, 94);
    }
}
