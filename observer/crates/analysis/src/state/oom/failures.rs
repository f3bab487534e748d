//! Which failed allocations were the end of the job, and which it got over.
//!
//! Each is open until what follows decides it. That goes for PyTorch's error too, which its
//! convolutions catch themselves to try a smaller workspace.

use std::collections::BTreeMap;

use observer_model::{Body, Exit, MemoryKind, Pid, Record, SECOND_NS};

use super::snapshot::{FailureSnapshot, RequestedMemory};
use super::work::WorkSinceFailure;
use super::{AlarmQueue, OomContext, OomEvent, OomSource};
use crate::bounded::TopMap;
use crate::summary::{SIGHUP, SIGINT, SIGTERM};

/// This error code is the same in the CUDA driver, the CUDA runtime and HIP.
const OUT_OF_MEMORY: u32 = 2;
/// Time for two reports of calls. A job that retries does so in milliseconds.
const QUIET_NS: u64 = 3 * SECOND_NS;
/// A job that dies of a failure takes less than this to unwind.
const SURVIVED_NS: u64 = 10 * SECOND_NS;
/// A loop that fails at each step needs one alarm, and not one for each.
const REALARM_NS: u64 = 60 * SECOND_NS;
/// The length of each list here: several failures for each rank of a host.
const KEPT: usize = 64;

/// The process, its start, the memory, and the line.
type FailureKey = (Pid, u64, RequestedMemory, Option<String>);

/// One failure, however often it came.
#[derive(Clone, Debug)]
pub(crate) struct AllocationFailure {
    /// Taken at the latest of them.
    pub snapshot: FailureSnapshot,
    pub first_ns: u64,
    pub count: u64,
    pub outcome: FailureOutcome,
}

/// What came after a failure.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FailureOutcome {
    Running,
    /// It lives, but has left the GPU alone.
    Idle,
    /// Observation ended too soon to tell.
    Unseen,
    Exited(u64, Exit),
}

/// A failure that may yet turn out to be an OOM or a retry.
#[derive(Debug)]
struct OpenFailure {
    failure: AllocationFailure,
    work: WorkSinceFailure,
}

#[derive(Debug, Default)]
pub(crate) struct AllocationFailures {
    open: BTreeMap<(Pid, RequestedMemory, OomSource), OpenFailure>,
    /// The first are kept, since later ones follow from them.
    ooms: BTreeMap<FailureKey, AllocationFailure>,
    retries: BTreeMap<(Pid, u64), AllocationFailure>,
    alarmed_ns: TopMap<FailureKey, u64, KEPT>,
    cut: bool,
}

/// The failed allocations so far, by how they turned out.
pub(crate) struct FailureOutcomes {
    /// The earliest first.
    pub ooms: Vec<AllocationFailure>,
    /// One for each process that got over its failures.
    pub retries: Vec<AllocationFailure>,
}

impl AllocationFailures {
    pub fn detail(&mut self, record: &Record) {
        let Body::Allocation(block) = &record.body else { return };
        if self.open.is_empty() {
            return;
        }
        let got = match block.kind {
            MemoryKind::Pinned => RequestedMemory::Pinned,
            _ => RequestedMemory::Device(block.ordinal),
        };
        // A handler may allocate on its way out, so unless the same request has now succeeded, this is
        // only a sign of work.
        let recovered = self.close(|&(pid, wanted, source), open| {
            let follows = pid == block.pid && open.failure.snapshot.at_ns <= record.timestamp_ns;
            if follows {
                open.work.saw(record.timestamp_ns);
            }
            let is_as_large = open
                .failure
                .snapshot
                .requested_bytes
                .is_none_or(|requested| block.bytes >= requested);
            follows && source == OomSource::Driver && wanted.may_be(got) && is_as_large
        });
        for open in recovered {
            self.retried(open.failure);
        }
    }

    pub(super) fn push(&mut self, record: &Record, context: &OomContext, alarms: &mut AlarmQueue) {
        let at_ns = record.timestamp_ns;
        match &record.body {
            Body::CallFailed(call) if call.code == OUT_OF_MEMORY => {
                if let Some(snapshot) = FailureSnapshot::of_call(at_ns, call, context) {
                    self.failed(snapshot, None, context);
                }
            }
            Body::AllocatorOom(oom) => {
                if let Some(snapshot) = FailureSnapshot::of_torch(at_ns, oom, context) {
                    self.raised(snapshot, context, alarms);
                }
            }
            Body::Exit(exit) => self.exited(at_ns, exit, alarms),
            Body::DeviceProcess(usage) => {
                let open = self.open.values_mut().map(|open| &mut open.failure);
                let all = open.chain(self.ooms.values_mut()).chain(self.retries.values_mut());
                for failure in all.filter(|failure| Some(failure.snapshot.process.pid) == usage.pid)
                {
                    failure.snapshot.correct_place(at_ns, context);
                }
            }
            Body::Calls(_) | Body::Allocator(_) | Body::ProcessSample(_) => {
                for (&(pid, ..), open) in &mut self.open {
                    if record.body.pid() == Some(pid)
                        && let Some(process) = context.processes.holder(pid, at_ns)
                    {
                        open.work.push(record, process);
                    }
                }
            }
            _ => {}
        }
        if !self.open.is_empty() {
            self.advance(at_ns, matches!(record.body, Body::SessionEnd(_)), alarms);
        }
    }

    /// PyTorch's error. The driver calls that failed on the way are part of it.
    fn raised(&mut self, snapshot: FailureSnapshot, context: &OomContext, alarms: &mut AlarmQueue) {
        let mut calls = self.close(|&(pid, wanted, source), _| {
            pid == snapshot.process.pid
                && source == OomSource::Driver
                && wanted.may_be(snapshot.wanted)
        });
        match context.sees_work {
            true => self.failed(snapshot, calls.pop().map(|call| call.work), context),
            false => self.confirm(AllocationFailure::new(snapshot), alarms),
        }
    }

    /// `on_the_way` is what has been counted since a call that led to this failure.
    fn failed(
        &mut self,
        snapshot: FailureSnapshot,
        on_the_way: Option<WorkSinceFailure>,
        context: &OomContext,
    ) {
        let key = (snapshot.process.pid, snapshot.wanted, snapshot.source());
        // What it did after an earlier failure says nothing of this one.
        for earlier in self.close(|open_key, open| *open_key == key && open.work.is_certain()) {
            self.retried(earlier.failure);
        }
        if let Some(open) = self.open.get_mut(&key) {
            open.failure.count += 1;
            (open.failure.snapshot, open.failure.outcome) = (snapshot, FailureOutcome::Running);
        } else if self.open.len() < KEPT {
            let process = context.processes.holder(key.0, snapshot.at_ns);
            let work = WorkSinceFailure::after(&snapshot, process, on_the_way.as_ref());
            self.open.insert(key, OpenFailure { failure: AllocationFailure::new(snapshot), work });
        } else {
            self.cut = true;
        }
    }

    /// Whether the process has got over this failure several times. Then the end of a run that
    /// comes before its next work is chance.
    fn is_habit(&self, failure: &AllocationFailure) -> bool {
        let earlier = self.retries.get(&failure.process());
        earlier.is_some_and(|retried| {
            retried.count > failure.count
                && retried.key() == failure.key()
                && retried.snapshot.requested_bytes == failure.snapshot.requested_bytes
        })
    }

    fn exited(&mut self, at_ns: u64, exit: &Exit, alarms: &mut AlarmQueue) {
        let is_its = |failure: &AllocationFailure| {
            failure.snapshot.process.pid == exit.pid && failure.snapshot.at_ns <= at_ns
        };
        let was_stopped = matches!(exit.signal, Some(SIGTERM | SIGINT | SIGHUP));
        for OpenFailure { failure, work } in self.close(|_, open| is_its(&open.failure)) {
            let went_on = work.is_certain() || self.is_habit(&failure);
            let got_over = match exit.code {
                Some(0) => went_on || work.is_likely(),
                Some(_) => false,
                None => went_on && (was_stopped || exit.signal.is_none()),
            };
            if got_over {
                self.retried(failure);
            } else {
                let outcome = FailureOutcome::Exited(at_ns, exit.clone());
                self.confirm(AllocationFailure { outcome, ..failure }, alarms);
            }
        }
        for failure in self.ooms.values_mut().filter(|failure| is_its(failure)) {
            if failure.outcome == FailureOutcome::Running {
                failure.outcome = FailureOutcome::Exited(at_ns, exit.clone());
            }
        }
    }

    /// Decides what time alone decides. An idle job stays open, since it may be waiting for memory.
    fn advance(&mut self, now_ns: u64, is_end: bool, alarms: &mut AlarmQueue) {
        let survived = self.close(|_, OpenFailure { failure, work }| {
            let since = |at_ns: u64| at_ns.saturating_sub(failure.snapshot.at_ns);
            work.is_certain() && since(now_ns) >= SURVIVED_NS
                || work.last_ns().is_some_and(|work_ns| since(work_ns) >= QUIET_NS)
        });
        for open in survived {
            self.retried(open.failure);
        }
        let mut open = std::mem::take(&mut self.open);
        for OpenFailure { failure, work } in open.values_mut() {
            let is_idle = now_ns.saturating_sub(failure.first_ns) >= QUIET_NS;
            let is_due = is_idle || is_end && !self.is_habit(failure);
            if !work.is_certain() && failure.outcome == FailureOutcome::Running && is_due {
                failure.outcome =
                    if is_idle { FailureOutcome::Idle } else { FailureOutcome::Unseen };
                failure.raise(&mut self.alarmed_ns, alarms);
            }
        }
        self.open = open;
    }

    fn close(
        &mut self,
        goes: impl FnMut(&(Pid, RequestedMemory, OomSource), &mut OpenFailure) -> bool,
    ) -> Vec<OpenFailure> {
        self.open.extract_if(.., goes).map(|(_, open)| open).collect()
    }

    fn confirm(&mut self, failure: AllocationFailure, alarms: &mut AlarmQueue) {
        failure.raise(&mut self.alarmed_ns, alarms);
        self.cut |= !merge(&mut self.ooms, failure.key(), failure);
    }

    fn retried(&mut self, failure: AllocationFailure) {
        self.cut |= !merge(&mut self.retries, failure.process(), failure);
    }

    /// Judges the open failures too, by what is known now. `is_over` says that no more records will
    /// come.
    pub fn outcomes(&self, is_over: bool) -> FailureOutcomes {
        let (mut ooms, mut retries) = (self.ooms.clone(), self.retries.clone());
        for OpenFailure { failure, work } in self.open.values() {
            let mut failure = failure.clone();
            if work.is_certain()
                || failure.outcome == FailureOutcome::Running && self.is_habit(&failure)
            {
                merge(&mut retries, failure.process(), failure);
            } else if failure.outcome != FailureOutcome::Running {
                merge(&mut ooms, failure.key(), failure);
            } else if is_over {
                failure.outcome = FailureOutcome::Unseen;
                merge(&mut ooms, failure.key(), failure);
            }
        }
        // Beside an OOM, the retries that led up to it are no news.
        retries.retain(|&process, _| ooms.values().all(|oom| oom.process() != process));
        let mut ooms: Vec<_> = ooms.into_values().collect();
        ooms.sort_by_key(|oom| oom.first_ns);
        FailureOutcomes { ooms, retries: retries.into_values().collect() }
    }

    pub fn is_cut(&self) -> bool {
        self.cut
    }
}

impl AllocationFailure {
    fn new(snapshot: FailureSnapshot) -> Self {
        Self { first_ns: snapshot.at_ns, snapshot, count: 1, outcome: FailureOutcome::Running }
    }

    fn process(&self) -> (Pid, u64) {
        (self.snapshot.process.pid, self.snapshot.process_start_ns)
    }

    fn key(&self) -> FailureKey {
        let (pid, start_ns) = self.process();
        (
            pid,
            start_ns,
            self.snapshot.wanted,
            self.snapshot.call.as_ref().map(|call| call.place.clone()),
        )
    }

    fn raise(&self, alarmed_ns: &mut TopMap<FailureKey, u64, KEPT>, alarms: &mut AlarmQueue) {
        let snapshot = &self.snapshot;
        let recent_ns = (alarmed_ns.take(&self.key()))
            .filter(|&last_ns| snapshot.at_ns.saturating_sub(last_ns) < REALARM_NS);
        let at_ns = recent_ns.unwrap_or(snapshot.at_ns);
        alarmed_ns.put(self.key(), at_ns, at_ns);
        if recent_ns.is_none() {
            alarms.raise(at_ns, snapshot.place, || OomEvent::Allocation(self.clone().into()));
        }
    }
}

/// Merges a failure into an earlier one with the same key. False if it is new and the map is full.
fn merge<K: Ord>(
    all: &mut BTreeMap<K, AllocationFailure>,
    key: K,
    mut failure: AllocationFailure,
) -> bool {
    match all.get(&key) {
        Some(earlier) => {
            failure.first_ns = failure.first_ns.min(earlier.first_ns);
            failure.count += earlier.count;
        }
        None if all.len() >= KEPT => return false,
        None => {}
    }
    all.insert(key, failure);
    true
}
