//! SM, tensor and DRAM activity and PCIe traffic, from the performance monitor (GPM) that Hopper
//! and later GPUs have. Each figure is an average between two samples.

use std::time::{Duration, Instant};

use nvml_wrapper::GpmSample;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::gpm_metrics_get;
use observer_model::DeviceDetail;

use super::calls::NvmlCalls;
use super::gpu::{GpuUnit, NvmlGpu};
use crate::source::polling::Poll;

/// NVML needs its two samples to be over 100 ms apart.
const MIN_WINDOW: Duration = Duration::from_millis(150);

/// The unit of GPM's traffic figures.
const MIB: f64 = (1 << 20) as f64;

const METRICS: [GpmMetricId; 6] = [
    GpmMetricId::SmUtil,
    GpmMetricId::SmOccupancy,
    GpmMetricId::AnyTensorUtil,
    GpmMetricId::DramBwUtil,
    GpmMetricId::PcieTxPerSec,
    GpmMetricId::PcieRxPerSec,
];

#[derive(Default)]
pub(super) struct GpmActivity {
    is_offered: Option<bool>,
    last: Option<(Instant, GpmSample<'static>)>,
    /// In the order of [`METRICS`].
    values: [Option<f64>; METRICS.len()],
}

impl GpmActivity {
    pub fn read(&mut self, poll: &Poll, calls: &mut NvmlCalls, gpu: &NvmlGpu, unit: &GpuUnit) {
        if self.last.as_ref().is_some_and(|(at, _)| poll.now.duration_since(*at) < MIN_WINDOW) {
            return;
        }
        let mut values = self.measure(poll, calls, gpu, unit).unwrap_or_default().into_iter();
        self.values = METRICS.map(|_| values.next().flatten());
    }

    fn measure(
        &mut self,
        poll: &Poll,
        calls: &mut NvmlCalls,
        gpu: &NvmlGpu,
        unit: &GpuUnit,
    ) -> Option<Vec<Option<f64>>> {
        let whole = &gpu.whole.device;
        self.is_offered = self.is_offered.or_else(|| calls.ask("activity", whole.gpm_support()));
        self.is_offered.filter(|&is_offered| is_offered)?;
        let sample = match unit.index == gpu.whole.index {
            true => whole.gpm_sample(),
            false => whole.gpm_mig_sample(unit.gpu_instance_id?),
        };
        let before = self.last.take();
        let (_, sample) = self.last.insert((poll.now, calls.ask("activity", sample)?));
        let metrics = gpm_metrics_get(whole.nvml(), &before?.1, sample, &METRICS);
        let metrics = calls.ask("activity", metrics)?.into_iter();
        let is_sound = |value: &f64| value.is_finite() && *value >= 0.0;
        Some(
            metrics.map(|metric| metric.ok().map(|metric| metric.value).filter(is_sound)).collect(),
        )
    }

    /// Whether PCIe traffic may come from here: it does, or the first window is still open.
    pub fn covers_pcie(&self) -> bool {
        let [.., sent, _] = self.values;
        sent.is_some() || (self.last.is_some() && self.values.iter().all(Option::is_none))
    }

    /// Puts the latest figures in `detail`.
    pub fn fill(&self, detail: &mut DeviceDetail) {
        let [sm, occupancy, tensor, dram, sent, received] = self.values;
        let percent = |value: Option<f64>| value.map(|value| value.round().min(100.0) as u32);
        detail.sm_active_percent = percent(sm);
        detail.sm_occupancy_percent = percent(occupancy);
        detail.tensor_active_percent = percent(tensor);
        detail.dram_active_percent = percent(dram);
        if self.covers_pcie() {
            detail.pcie_sent_bytes_per_second = sent.map(|mib| (mib * MIB) as u64);
            detail.pcie_received_bytes_per_second = received.map(|mib| (mib * MIB) as u64);
        }
    }
}
