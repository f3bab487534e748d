//! An OOM that has just become known, with all that a memory dump needs.

use observer_model::Process;

use super::allocation;
use crate::state::oom::{OomEvent, OomSource};
use crate::state::process::layers::{GpuRef, MemoryLevel};
use crate::summary::Finding;

/// An OOM that has just become known, so that a capture can write a dump before the session ends.
#[derive(Clone, Debug)]
pub struct OomAlarm {
    pub at_ns: u64,
    pub process: Process,
    pub source: OomSource,
    /// `None` for the host's memory.
    pub place: Option<GpuRef>,
    pub is_hip: bool,
    pub total_bytes: Option<u64>,
    /// Without what the driver reserves.
    pub usable_bytes: Option<u64>,
    pub level: MemoryLevel,
    /// The seconds before, oldest first.
    pub history: Vec<(u64, MemoryLevel)>,
    pub finding: Finding,
}

impl OomAlarm {
    /// `start_ns` is when the session began.
    pub(crate) fn new(event: OomEvent, start_ns: u64) -> Self {
        match event {
            OomEvent::Allocation(failure) => {
                let finding = allocation::oom(&failure, start_ns);
                let snapshot = failure.snapshot;
                Self {
                    at_ns: snapshot.at_ns,
                    source: snapshot.source(),
                    place: snapshot.place,
                    is_hip: snapshot.is_hip,
                    total_bytes: snapshot.total_bytes(),
                    usable_bytes: snapshot.capacity.and_then(|capacity| capacity.usable_bytes),
                    level: snapshot.own,
                    process: snapshot.process,
                    history: snapshot.history,
                    finding,
                }
            }
            OomEvent::Kill(victim) => Self {
                at_ns: victim.at_ns,
                source: OomSource::Kernel,
                place: None,
                is_hip: false,
                total_bytes: victim.cgroup.as_ref().and_then(|cgroup| cgroup.limit_bytes),
                usable_bytes: None,
                level: victim.level(),
                finding: victim.finding(start_ns),
                process: victim.process,
                history: victim.history,
            },
        }
    }
}
