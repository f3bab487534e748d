//! Whether a process has worked on since an allocation failed.

use observer_model::{Body, Record, SECOND_NS};

use super::snapshot::{FailureSnapshot, RequestedMemory};
use crate::state::process::TrackedProcess;

/// Calls are reported once a second, so a first report within this may be of work done before.
const REPORT_NS: u64 = SECOND_NS * 3 / 2;
/// More CPU time than an interpreter takes to shut down: the job went on without the GPU.
const FALLBACK_CPU_NS: u64 = 2 * SECOND_NS;

#[derive(Debug)]
pub(crate) struct WorkSinceFailure {
    failed_ns: u64,
    wanted: RequestedMemory,
    /// The process's GPU calls so far, and whether that was counted after the failure.
    calls: (u64, bool),
    /// What its tensors took of that memory when last reported.
    tensor_bytes: Option<u64>,
    /// Its CPU time at the first sample after the failure, and at the latest.
    cpu_ns: Option<(u64, u64)>,
    /// An estimate of calls can rise once more after they have stopped.
    has_estimate_risen: bool,
    is_certain: bool,
    /// The latest work that was counted and not estimated.
    last_ns: Option<u64>,
}

impl WorkSinceFailure {
    /// `on_the_way` is that of a call which led to this failure, and at which calls were counted.
    pub fn after(
        snapshot: &FailureSnapshot,
        process: Option<&TrackedProcess>,
        on_the_way: Option<&Self>,
    ) -> Self {
        let calls = process.map_or(0, TrackedProcess::gpu_calls);
        let as_reported = (calls, on_the_way.is_some_and(|work| work.calls.1));
        Self {
            failed_ns: snapshot.at_ns,
            wanted: snapshot.wanted,
            calls: snapshot.calls_before.map_or(as_reported, |calls| (calls, true)),
            tensor_bytes: snapshot.own.allocated_bytes,
            cpu_ns: None,
            has_estimate_risen: false,
            is_certain: false,
            last_ns: None,
        }
    }

    pub fn saw(&mut self, at_ns: u64) {
        self.is_certain = true;
        self.last_ns = Some(at_ns);
    }

    /// Takes a record that `process` has already seen.
    pub fn push(&mut self, record: &Record, process: &TrackedProcess) {
        let at_ns = record.timestamp_ns;
        let Some(since_ns) = at_ns.checked_sub(self.failed_ns) else { return };
        match &record.body {
            Body::Calls(calls) => {
                let now = process.gpu_calls();
                let (before, is_from_after) = std::mem::replace(&mut self.calls, (now, true));
                if now <= before || !is_from_after && since_ns <= REPORT_NS {
                    return;
                }
                if calls.launches.sampling.exact && calls.copies.sampling.exact {
                    self.saw(at_ns);
                } else if std::mem::replace(&mut self.has_estimate_risen, true) {
                    self.is_certain = true;
                }
            }
            // A new tensor may come from the cache, with no call to the driver.
            Body::Allocator(allocator)
                if since_ns > 0
                    && self.wanted.may_be(RequestedMemory::for_tensors(allocator.ordinal)) =>
            {
                let before = self.tensor_bytes.replace(allocator.allocated_bytes);
                if allocator.shows_new_tensor(before) {
                    self.saw(at_ns);
                }
            }
            Body::ProcessSample(_) => {
                let Some(now_ns) = process.cpu_ns() else { return };
                self.cpu_ns = Some((self.cpu_ns.map_or(now_ns, |(first, _)| first), now_ns));
                // Tensors on the CPU often come too fast to be followed.
                if self.wanted == RequestedMemory::Host && self.has_computed() {
                    self.is_certain = true;
                }
            }
            _ => {}
        }
    }

    fn has_computed(&self) -> bool {
        self.cpu_ns.is_some_and(|(first, last)| last.saturating_sub(first) >= FALLBACK_CPU_NS)
    }

    pub fn is_certain(&self) -> bool {
        self.is_certain
    }

    /// Enough for a process that then exits with code 0. Work on the CPU can be too quick to be seen.
    pub fn is_likely(&self) -> bool {
        self.is_certain
            || self.has_estimate_risen
            || self.has_computed()
            || self.wanted == RequestedMemory::Host
    }

    pub fn last_ns(&self) -> Option<u64> {
        self.last_ns
    }
}
