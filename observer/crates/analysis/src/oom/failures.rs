//! Which failed allocations were the end of the job, and which it got over.
//!
//! Each is open until what follows decides it. That goes for PyTorch's error too, which its
//! convolutions catch themselves to try a smaller workspace.

use std::collections::BTreeMap;

use observer_model::{Body, Exit, MemoryKind, Pid, Record, SECOND_NS};

use super::scene::{FailureSnapshot, RequestedMemory};
use super::work::WorkSinceFailure;
use super::{AlarmQueue, OomAlarm, OomContext, OomSource, explain};
use crate::Finding;
use crate::bounded::TopMap;

/// On which the CUDA driver, the CUDA runtime and HIP agree.
const OUT_OF_MEMORY: u32 = 2;
/// Time for two reports of calls. A job that retries does so in milliseconds.
const QUIET_NS: u64 = 3 * SECOND_NS;
/// A job that dies of a failure takes less than this to unwind.
const SURVIVED_NS: u64 = 10 * SECOND_NS;
/// A loop that fails at each step needs one alarm, and not one for each.
const REALARM_NS: u64 = 60 * SECOND_NS;
/// Of each list. Several for each rank of a host.
const KEPT: usize = 64;

/// The process, its start, the memory, and the line.
type FailureKey = (Pid, u64, RequestedMemory, Option<String>);

/// One failure, however often it came.
#[derive(Clone, Debug)]
pub(super) struct AllocationFailure {
    /// Of the latest.
    pub scene: FailureSnapshot,
    pub first_ns: u64,
    pub count: u64,
    pub sequel: FailureOutcome,
}

/// What came after a failure.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum FailureOutcome {
    Running,
    /// It lives, but has left the GPU alone.
    Idle,
    /// Observation ended too soon to tell.
    Unseen,
    Exited(u64, Exit),
}

#[derive(Debug)]
struct OpenFailure {
    failure: AllocationFailure,
    work: WorkSinceFailure,
}

#[derive(Debug, Default)]
pub(super) struct AllocationFailures {
    open: BTreeMap<(Pid, RequestedMemory, OomSource), OpenFailure>,
    /// The first are kept, since later ones follow from them.
    ooms: BTreeMap<FailureKey, AllocationFailure>,
    retries: BTreeMap<(Pid, u64), AllocationFailure>,
    alarmed_ns: TopMap<FailureKey, u64, KEPT>,
    cut: bool,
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
        let recovered = self.close(|&(pid, wanted, witness), open| {
            let follows = pid == block.pid && open.failure.scene.at_ns <= record.timestamp_ns;
            if follows {
                open.work.saw(record.timestamp_ns);
            }
            let is_as_large = open.failure.scene.requested_bytes.is_none_or(|it| block.bytes >= it);
            follows && witness == OomSource::Driver && wanted.may_be(got) && is_as_large
        });
        recovered.into_iter().for_each(|open| self.retried(open.failure));
    }

    pub fn push(&mut self, record: &Record, known: &OomContext, alarms: &mut AlarmQueue) {
        let at_ns = record.timestamp_ns;
        match &record.body {
            Body::CallFailed(call) if call.code == OUT_OF_MEMORY => {
                if let Some(scene) = FailureSnapshot::of_call(at_ns, call, known) {
                    self.failed(scene, None, known);
                }
            }
            Body::AllocatorOom(oom) => {
                if let Some(scene) = FailureSnapshot::of_torch(at_ns, oom, known) {
                    self.raised(scene, known, alarms);
                }
            }
            Body::Exit(exit) => self.exited(at_ns, exit, known, alarms),
            Body::DeviceProcess(usage) => {
                let open = self.open.values_mut().map(|it| &mut it.failure);
                let all = open.chain(self.ooms.values_mut()).chain(self.retries.values_mut());
                all.filter(|it| Some(it.scene.process.pid) == usage.pid)
                    .for_each(|it| it.scene.correct_place(at_ns, known));
            }
            Body::Calls(_) | Body::Allocator(_) | Body::ProcessSample(_) => {
                for (&(pid, ..), open) in &mut self.open {
                    if record.body.pid() == Some(pid)
                        && let Some(process) = known.processes.holder(pid, at_ns)
                    {
                        open.work.push(record, process);
                    }
                }
            }
            _ => {}
        }
        if !self.open.is_empty() {
            self.advance(at_ns, matches!(record.body, Body::SessionEnd(_)), known, alarms);
        }
    }

    /// PyTorch's error. The driver calls that failed on the way are part of it.
    fn raised(&mut self, scene: FailureSnapshot, known: &OomContext, alarms: &mut AlarmQueue) {
        let mut calls = self.close(|&(pid, wanted, witness), _| {
            pid == scene.process.pid && witness == OomSource::Driver && wanted.may_be(scene.wanted)
        });
        match known.sees_work {
            true => self.failed(scene, calls.pop().map(|it| it.work), known),
            false => self.confirm(AllocationFailure::new(scene), known, alarms),
        }
    }

    /// `on_the_way` is what has been counted since a call that led to this failure.
    fn failed(
        &mut self,
        scene: FailureSnapshot,
        on_the_way: Option<WorkSinceFailure>,
        known: &OomContext,
    ) {
        let key = (scene.process.pid, scene.wanted, scene.witness());
        // What it did after an earlier failure says nothing of this one.
        for earlier in self.close(|it, open| *it == key && open.work.is_certain()) {
            self.retried(earlier.failure);
        }
        if let Some(open) = self.open.get_mut(&key) {
            open.failure.count += 1;
            (open.failure.scene, open.failure.sequel) = (scene, FailureOutcome::Running);
        } else if self.open.len() < KEPT {
            let process = known.processes.holder(key.0, scene.at_ns);
            let work = WorkSinceFailure::after(&scene, process, on_the_way.as_ref());
            self.open.insert(key, OpenFailure { failure: AllocationFailure::new(scene), work });
        } else {
            self.cut = true;
        }
    }

    /// Whether the process has got over this failure several times. Then the end of a run that
    /// comes before its next work is chance.
    fn is_habit(&self, failure: &AllocationFailure) -> bool {
        let earlier = self.retries.get(&failure.process());
        earlier.is_some_and(|it| {
            it.count > failure.count
                && it.key() == failure.key()
                && it.scene.requested_bytes == failure.scene.requested_bytes
        })
    }

    fn exited(&mut self, at_ns: u64, exit: &Exit, known: &OomContext, alarms: &mut AlarmQueue) {
        let is_its =
            |it: &AllocationFailure| it.scene.process.pid == exit.pid && it.scene.at_ns <= at_ns;
        let was_stopped = matches!(exit.signal, Some(libc::SIGTERM | libc::SIGINT | libc::SIGHUP));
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
                let sequel = FailureOutcome::Exited(at_ns, exit.clone());
                self.confirm(AllocationFailure { sequel, ..failure }, known, alarms);
            }
        }
        for failure in self.ooms.values_mut().filter(|it| is_its(it)) {
            if failure.sequel == FailureOutcome::Running {
                failure.sequel = FailureOutcome::Exited(at_ns, exit.clone());
            }
        }
    }

    /// Decides what time alone decides. An idle job stays open, since it may be waiting for memory.
    fn advance(&mut self, now_ns: u64, is_end: bool, known: &OomContext, alarms: &mut AlarmQueue) {
        let survived = self.close(|_, OpenFailure { failure, work }| {
            let since = |at_ns: u64| at_ns.saturating_sub(failure.scene.at_ns);
            work.is_certain() && since(now_ns) >= SURVIVED_NS
                || work.last_ns().is_some_and(|it| since(it) >= QUIET_NS)
        });
        survived.into_iter().for_each(|open| self.retried(open.failure));
        let mut open = std::mem::take(&mut self.open);
        for OpenFailure { failure, work } in open.values_mut() {
            let is_idle = now_ns.saturating_sub(failure.first_ns) >= QUIET_NS;
            let is_due = is_idle || is_end && !self.is_habit(failure);
            if !work.is_certain() && failure.sequel == FailureOutcome::Running && is_due {
                failure.sequel =
                    if is_idle { FailureOutcome::Idle } else { FailureOutcome::Unseen };
                failure.raise(&mut self.alarmed_ns, known, alarms);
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

    fn confirm(&mut self, failure: AllocationFailure, known: &OomContext, alarms: &mut AlarmQueue) {
        failure.raise(&mut self.alarmed_ns, known, alarms);
        self.cut |= !merge(&mut self.ooms, failure.key(), failure);
    }

    fn retried(&mut self, failure: AllocationFailure) {
        self.cut |= !merge(&mut self.retries, failure.process(), failure);
    }

    pub fn findings(&self, start_ns: u64, is_over: bool) -> Vec<Finding> {
        let (mut ooms, mut retries) = (self.ooms.clone(), self.retries.clone());
        for OpenFailure { failure, work } in self.open.values() {
            let mut failure = failure.clone();
            if work.is_certain()
                || failure.sequel == FailureOutcome::Running && self.is_habit(&failure)
            {
                merge(&mut retries, failure.process(), failure);
            } else if failure.sequel != FailureOutcome::Running {
                merge(&mut ooms, failure.key(), failure);
            } else if is_over {
                failure.sequel = FailureOutcome::Unseen;
                merge(&mut ooms, failure.key(), failure);
            }
        }
        // Beside an OOM, the retries that led up to it are no news.
        retries.retain(|&process, _| ooms.values().all(|oom| oom.process() != process));
        let mut ooms: Vec<_> = ooms.into_values().collect();
        ooms.sort_by_key(|oom| oom.first_ns);
        let ooms = ooms.iter().map(|oom| explain::oom(oom, start_ns));
        ooms.chain(retries.values().map(|retry| explain::retry(retry, start_ns))).collect()
    }

    pub fn is_cut(&self) -> bool {
        self.cut
    }
}

impl AllocationFailure {
    fn new(scene: FailureSnapshot) -> Self {
        Self { first_ns: scene.at_ns, scene, count: 1, sequel: FailureOutcome::Running }
    }

    fn process(&self) -> (Pid, u64) {
        (self.scene.process.pid, self.scene.process_start_ns)
    }

    fn key(&self) -> FailureKey {
        let (pid, start_ns) = self.process();
        (pid, start_ns, self.scene.wanted, self.scene.call.as_ref().map(|call| call.place.clone()))
    }

    fn raise(
        &self,
        alarmed_ns: &mut TopMap<FailureKey, u64, KEPT>,
        known: &OomContext,
        alarms: &mut AlarmQueue,
    ) {
        let scene = &self.scene;
        let recent_ns = (alarmed_ns.take(&self.key()))
            .filter(|&last_ns| scene.at_ns.saturating_sub(last_ns) < REALARM_NS);
        let at_ns = recent_ns.unwrap_or(scene.at_ns);
        alarmed_ns.put(self.key(), at_ns, at_ns);
        if recent_ns.is_none() {
            alarms.raise(at_ns, scene.place, || OomAlarm {
                at_ns,
                process: scene.process.clone(),
                witness: scene.witness(),
                place: scene.place,
                is_hip: scene.is_hip,
                total_bytes: scene.total_bytes(),
                usable_bytes: scene.room.and_then(|it| it.usable_bytes),
                level: scene.own,
                history: scene.history.clone(),
                finding: explain::oom(self, known.start_ns),
            });
        }
    }
}

/// Adds a failure to its like. False if it is new and there is no room.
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
