//! `payload.context`: how the job was set up, and whether other work kept the machine busy.

use observer_model::gpu_name;
use observer_model::units::{count, percent};
use serde::Serialize;

/// Daemons, and the kernel's work on the job's behalf, stay under the larger of these two.
const BUSY_CORES: f64 = 0.5;
const BUSY_CPU_SHARE: f64 = 0.1;
/// A desktop on the same GPU stays under this.
const BUSY_GPU_PERCENT: f64 = 10.0;

/// The work on the machine that is not the job's.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct MachineLoad {
    pub cpu_count: Option<u32>,
    pub cores: Option<f64>,
    /// Over the busiest stretch of ten seconds or so.
    pub peak_cores: Option<f64>,
    /// Taken by the hypervisor.
    pub stolen_cores: Option<f64>,
    pub gpus: Vec<GpuLoad>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct GpuLoad {
    pub index: u32,
    pub utilization_percent: Option<f64>,
}

impl MachineLoad {
    /// What is past its threshold, in words.
    pub fn excess(&self) -> Option<String> {
        let cpus = self.cpu_count.unwrap_or(1);
        let busy_cores = BUSY_CORES.max(BUSY_CPU_SHARE * f64::from(cpus));
        let cpu = |cores: Option<f64>, who| {
            let cores = cores.filter(|&cores| cores >= busy_cores)?;
            Some(format!("{who} took {cores:.1} of {}", count(cpus.into(), "CPU")))
        };
        let gpus = self.gpus.iter().map(|gpu| {
            let busy = gpu.utilization_percent.filter(|&percent| percent >= BUSY_GPU_PERCENT)?;
            Some(format!("other work kept {} {} busy", gpu_name(gpu.index), percent(busy / 100.0)))
        });
        let cpus = [cpu(self.cores, "other work"), cpu(self.stolen_cores, "the hypervisor")];
        let causes: Vec<_> = cpus.into_iter().chain(gpus).flatten().collect();
        (!causes.is_empty()).then(|| causes.join("; "))
    }
}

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
