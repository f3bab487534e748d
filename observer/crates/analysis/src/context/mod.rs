//! What is needed to trust a session.

mod cpu;
mod load;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use observer_model::units::bytes;
use observer_model::{Body, ColdStart, DeviceProcess, Pid, Record, SECOND_NS};
use serde::Serialize;

use self::cpu::OtherCpu;
pub use self::load::{GpuLoad, MachineLoad};
use super::{Analysis, Confidence, Finding, Severity, Summary};

/// As many as the summary lists.
const DEVICES: usize = 256;
/// An unchanged figure is repeated well within this, so a longer silence is a driver that hung.
const LONGEST_HOLD_NS: u64 = 15 * SECOND_NS;
/// A folder's shared libraries may stay mapped, and hardly warm the start of a model beside them.
const WARM_SHARE: f64 = 0.1;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ContextSummary {
    /// Whether other work was enough to change the job's timings. `None` if that is unknown.
    pub busy: Option<bool>,
    pub why: Option<String>,
    pub other_load: MachineLoad,
    pub driver_version: Option<String>,
    #[serde(flatten)]
    pub setup: observer_model::Context,
}

#[derive(Debug, Default)]
pub struct ContextState {
    setup: Option<observer_model::Context>,
    cpu: OtherCpu,
    gpus: BTreeMap<u32, SharedGpu>,
    last_loader: Option<Pid>,
}

/// One device, by the driver's list of its processes.
#[derive(Debug, Default)]
struct SharedGpu {
    holds_job: bool,
    /// The others' utilisation while they are there, and when the driver last gave it.
    latest: Option<(u64, u32)>,
    /// Before that time.
    percent_ns: f64,
    has_others: bool,
    is_measured: bool,
}

impl ContextState {
    pub fn push(&mut self, record: &Record) {
        match &record.body {
            Body::Context(setup) => self.setup = Some(observer_model::Context::clone(setup)),
            Body::Library(library) => self.last_loader = Some(library.pid),
            Body::DeviceProcess(usage) => {
                if self.gpus.len() < DEVICES || self.gpus.contains_key(&usage.index) {
                    self.gpus.entry(usage.index).or_default().push(record.timestamp_ns, usage);
                }
            }
            _ => self.cpu.push(record),
        }
    }

    pub fn summary(&self, summary: &Summary) -> Option<ContextSummary> {
        let setup = self.setup.clone()?;
        let gpus = self.gpus.iter().filter(|(_, gpu)| gpu.holds_job);
        let gpus =
            gpus.map(|(&index, gpu)| GpuLoad { index, utilization_percent: gpu.mean(summary) });
        let other_load = MachineLoad { gpus: gpus.collect(), ..self.cpu.load() };
        let why = other_load.excess();
        Some(ContextSummary {
            busy: (why.is_some() || other_load.cores.is_some()).then_some(why.is_some()),
            why,
            other_load,
            driver_version: summary.devices.iter().find_map(|it| it.driver_version.clone()),
            setup,
        })
    }

    /// A busy machine is no finding: it says nothing of the job, and shared machines always are.
    pub fn findings(&self, summary: &Summary) -> Vec<Finding> {
        let paths = summary.context.iter().flat_map(|it| it.setup.cold_start.iter().flatten());
        paths.filter_map(warm_start).collect()
    }
}

fn warm_start(
    ColdStart { path, size_bytes, still_cached_bytes, .. }: &ColdStart,
) -> Option<Finding> {
    let stayed = still_cached_bytes.filter(|&it| it as f64 > WARM_SHARE * *size_bytes as f64)?;
    let finding =
        Finding::new("warm_start", Severity::Info, Confidence::High, "the start was not cold")
            .say(format!(
                "{} of the {} in {path} could not be dropped from the page cache.",
                bytes(stayed),
                bytes(*size_bytes)
            ))
            .next_step("Stop the processes that have those files mapped, or move them off tmpfs.")
            .metric("still_cached_bytes", stayed);
    Some(finding)
}

impl SharedGpu {
    fn push(&mut self, at_ns: u64, usage: &DeviceProcess) {
        if usage.pid.is_some() {
            self.holds_job = true;
            return;
        }
        self.percent_ns = self.percent_ns_until(at_ns);
        self.latest = usage.utilization_percent.map(|percent| (at_ns, percent));
        self.has_others = true;
        self.is_measured |= self.latest.is_some();
    }

    fn percent_ns_until(&self, end_ns: u64) -> f64 {
        let (since_ns, percent) = self.latest.unwrap_or_default();
        let held_ns = end_ns.saturating_sub(since_ns).min(LONGEST_HOLD_NS);
        self.percent_ns + f64::from(percent) * held_ns as f64
    }

    /// Over the whole session, in which there is no record of others while there are none.
    fn mean(&self, Summary { session, .. }: &Summary) -> Option<f64> {
        let whole_ns = session.duration_ns().filter(|&it| it > 0)?;
        let mean = self.percent_ns_until(session.end_ns?) / whole_ns as f64;
        (self.is_measured || !self.has_others).then_some(mean)
    }
}

impl Analysis {
    /// The processes that a live session reads the context from: the first that the user named,
    /// and the latest to load a GPU library.
    pub fn root_and_last_loader(&self) -> (Option<Pid>, Option<Pid>) {
        (self.start.as_ref().and_then(|it| it.roots.first().copied()), self.context.last_loader)
    }
}
