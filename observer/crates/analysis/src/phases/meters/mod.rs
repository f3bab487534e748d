//! From cumulative records to changes. A record that comes again gives none.

mod calls;
mod family;
mod gpus;
mod machine;
mod memory;
mod process;
mod progress;
mod seats;

use observer_model::{Body, HealthState, Record, SECOND_NS};

use self::family::ProcessMeters;
use self::gpus::GpuMeters;
use self::machine::HostMeter;
use self::progress::ProgressMeters;
use super::change::ChangeQueue;
use super::marked::MarkedPhases;
use super::tally::Quantity;

/// How often the probes' counters are read, and procfs unless the interval is longer.
const POLL_NS: u64 = SECOND_NS;

#[derive(Clone, Debug, Default)]
pub(super) struct Meters {
    pub family: ProcessMeters,
    gpus: GpuMeters,
    machine: HostMeter,
    progress: ProgressMeters,
}

impl Meters {
    pub fn push(&mut self, sink: &mut ChangeQueue, record: &Record, marked: &MarkedPhases) {
        let at_ns = record.timestamp_ns;
        match &record.body {
            Body::SessionStart(start) if self.family.began_ns.is_none() => {
                let world = &mut sink.world;
                [world.ebpf, world.sees_block_io, world.sees_fault_files] = [start.ebpf; 3];
                sink.interval_ns = start.interval_ms.saturating_mul(1_000_000);
            }
            Body::Health(health) if health.state == HealthState::Unsupported => {
                sink.world.sees_block_io &= health.source != "block_io";
                sink.world.sees_fault_files &= health.source != "fault_files";
            }
            Body::Device(device) => gpus::identify(&mut sink.world, device),
            Body::DeviceSample(sample) => self.gpus.sample(sink, at_ns, sample),
            Body::DeviceDetail(detail) => self.gpus.detail(sink, at_ns, detail),
            Body::DeviceProcess(usage) if usage.pid.is_none() => {
                self.gpus.outsiders(sink, at_ns, usage);
            }
            Body::HostSample(sample) => self.machine.host(sink, at_ns, sample),
            Body::CgroupSample(sample) => {
                self.machine.cgroup(sink, at_ns, sample, self.family.lanes(&sample.pids));
            }
            Body::Progress(progress) => {
                let began_ns = self.family.began_ns.unwrap_or(0);
                self.progress.push(
                    sink,
                    [began_ns, at_ns],
                    progress,
                    marked.now_open(progress.rank),
                );
            }
            _ => self.family.push(sink, record),
        }
    }

    /// Carries each reading that holds until the next one on to the end.
    pub fn finish(&mut self, sink: &mut ChangeQueue, end_ns: u64) {
        self.gpus.finish(sink, end_ns);
        self.family.finish(sink, end_ns);
    }
}

/// The highest reading of each cumulative counter of one subject.
#[derive(Clone, Debug, Default)]
struct CumulativeCounters(Vec<(Quantity, u64)>);

impl CumulativeCounters {
    /// What a reading adds, as an amount for [`Sink::sums`].
    fn step(
        &mut self,
        figure: Quantity,
        reading: impl Into<Option<u64>>,
    ) -> (Quantity, Option<f64>) {
        let growth =
            reading.into().map(|reading| match self.0.iter_mut().find(|it| it.0 == figure) {
                Some((_, highest)) => grow(highest, reading),
                None => {
                    self.0.push((figure, reading));
                    reading as f64
                }
            });
        (figure, growth)
    }

    fn total(&self, figure: Quantity) -> u64 {
        self.0.iter().find(|it| it.0 == figure).map_or(0, |it| it.1)
    }
}

/// Raises a counter to a reading, and gives by how much.
fn grow(highest: &mut u64, reading: u64) -> f64 {
    let growth = reading.saturating_sub(*highest);
    *highest += growth;
    growth as f64
}
