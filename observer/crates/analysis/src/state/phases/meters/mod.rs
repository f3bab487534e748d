//! From cumulative records to changes. A record that comes again gives none.

mod calls;
mod gpus;
mod host;
mod memory;
mod process;
mod process_gpus;
mod processes;
mod progress;

use observer_model::{Body, HealthState, Record, SECOND_NS};

use self::gpus::GpuMeters;
use self::host::HostMeter;
use self::processes::ProcessMeters;
use self::progress::ProgressMeters;
use super::change::ChangeQueue;
use super::marked::MarkedPhases;
use super::tally::Quantity;
use crate::state::table::per_process::Attribution;

/// How often the probes' counters are read, and procfs unless the interval is longer.
const POLL_NS: u64 = SECOND_NS;

#[derive(Clone, Debug, Default)]
pub(super) struct SessionMeters {
    pub processes: ProcessMeters,
    gpus: GpuMeters,
    machine: HostMeter,
    progress: ProgressMeters,
}

impl SessionMeters {
    pub fn push(
        &mut self,
        queue: &mut ChangeQueue,
        record: &Record,
        attribution: &Attribution,
        marked: &MarkedPhases,
    ) {
        let at_ns = record.timestamp_ns;
        match &record.body {
            Body::SessionStart(start) if self.processes.began_ns.is_none() => {
                let topology = &mut queue.topology;
                [topology.ebpf, topology.sees_block_io, topology.sees_fault_files] =
                    [start.ebpf; 3];
                queue.interval_ns = start.interval_ms.saturating_mul(1_000_000);
            }
            Body::Health(health) if health.state == HealthState::Unsupported => {
                queue.topology.sees_block_io &= health.source != "block_io";
                queue.topology.sees_fault_files &= health.source != "fault_files";
            }
            Body::Device(device) => gpus::identify(&mut queue.topology, device),
            Body::DeviceSample(sample) => self.gpus.sample(queue, at_ns, sample),
            Body::DeviceDetail(detail) => self.gpus.detail(queue, at_ns, detail),
            Body::DeviceProcess(usage) if usage.pid.is_none() => {
                self.gpus.outsiders(queue, at_ns, usage);
            }
            Body::HostSample(sample) => self.machine.host(queue, at_ns, sample),
            Body::CgroupSample(sample) => {
                self.machine.cgroup(queue, at_ns, sample, self.processes.groups(&sample.pids));
            }
            Body::Progress(progress) => {
                let began_ns = self.processes.began_ns.unwrap_or(0);
                self.progress.push(
                    queue,
                    [began_ns, at_ns],
                    progress,
                    marked.now_open(progress.rank),
                );
            }
            _ => self.processes.push(queue, record, attribution),
        }
    }

    /// Carries each reading that holds until the next one on to the end.
    pub fn finish(&mut self, queue: &mut ChangeQueue, end_ns: u64) {
        self.gpus.finish(queue, end_ns);
        self.processes.finish(queue, end_ns);
    }
}

/// The highest reading of each cumulative counter of one subject.
#[derive(Clone, Debug, Default)]
struct CumulativeCounters(Vec<(Quantity, u64)>);

impl CumulativeCounters {
    /// What a reading adds, as an amount for [`ChangeQueue::sums`].
    fn step(
        &mut self,
        quantity: Quantity,
        reading: impl Into<Option<u64>>,
    ) -> (Quantity, Option<f64>) {
        let growth = reading.into().map(|reading| {
            match self.0.iter_mut().find(|counter| counter.0 == quantity) {
                Some((_, highest)) => grow(highest, reading),
                None => {
                    self.0.push((quantity, reading));
                    reading as f64
                }
            }
        });
        (quantity, growth)
    }

    fn total(&self, quantity: Quantity) -> u64 {
        self.0.iter().find(|counter| counter.0 == quantity).map_or(0, |counter| counter.1)
    }
}

/// Raises a counter to a reading, and gives by how much.
fn grow(highest: &mut u64, reading: u64) -> f64 {
    let growth = reading.saturating_sub(*highest);
    *highest += growth;
    growth as f64
}
