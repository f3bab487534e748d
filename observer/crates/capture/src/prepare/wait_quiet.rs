//! `--wait-quiet`: watches the machine until its CPUs and the job's GPUs have settled.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use observer_analysis::summary::{GpuLoad, MachineLoad};
use observer_analysis::total;
use observer_host::Clock;
use observer_host::source::Sources;
use observer_host::target::{Caller, Invocation, identify};
use observer_model::units::duration;
use observer_model::{Body, Device, HostSample, Ordinals, QuietWait, Record, SECOND_NS};

use super::{PreparationError, check_for_stop};
use crate::signals::Signals;

/// How often utilisation is read, and so how soon a signal is seen.
const INTERVAL: Duration = Duration::from_millis(100);
/// A limit shorter than the period between two host samples is extended to it, by at most this.
const MAX_EXTENSION: Duration = Duration::from_secs(5);
/// Time for several samples of each GPU.
const MIN_GPU_NS: u64 = SECOND_NS / 2;
/// Often enough that the wait does not look like a hang.
const REMINDER_PERIOD: Duration = Duration::from_secs(30);

pub(super) fn wait(
    limit: Duration,
    signals: &Signals,
    say: fn(&str),
) -> Result<QuietWait, PreparationError> {
    let (began, mut said_at) = (Instant::now(), None::<Instant>);
    let mut sources = Sources::start(Clock::start(), INTERVAL);
    let (mut monitor, mut why) =
        (LoadMonitor::default(), Some("the load could not be measured".into()));
    let mut deadline = began + limit + MAX_EXTENSION;
    while why.is_some() && Instant::now() < deadline {
        thread::sleep(INTERVAL);
        check_for_stop(signals)?;
        let mut records = Vec::new();
        sources.drain(&mut records);
        if let Some(load) = records.into_iter().filter_map(|record| monitor.push(record)).last() {
            (why, deadline) = (load.excess(), began + limit);
            if let Some(why) = &why
                && said_at.is_none_or(|said_at| said_at.elapsed() >= REMINDER_PERIOD)
                && Instant::now() < deadline
            {
                let left = duration((deadline - Instant::now()).as_nanos() as u64);
                say(&format!("waiting up to {left} for a quiet machine: {why}"));
                said_at = Some(Instant::now());
            }
        }
    }
    let waited_ns = began.elapsed().as_nanos() as u64;
    if let Some(why) = &why {
        say(&format!(
            "warning: starting after {} on a machine that is not quiet: {why}",
            duration(waited_ns)
        ));
    }
    Ok(QuietWait { waited_ns, settled: why.is_none(), why })
}

/// The machine since its last host sample.
#[derive(Default)]
struct LoadMonitor {
    /// That sample's time, and the CPU time that had been taken by then.
    start: Option<(u64, u64)>,
    devices: BTreeMap<u32, Device>,
    /// Each device's highest utilisation, so that a burst counts.
    percents: BTreeMap<u32, u32>,
    /// When NVML's state became known. It can take seconds to start, and until then no GPU looks
    /// busy.
    nvml_ns: Option<u64>,
}

impl LoadMonitor {
    /// Gives the load at each host sample.
    fn push(&mut self, Record { timestamp_ns, body }: Record) -> Option<MachineLoad> {
        match body {
            Body::Health(health) if health.source == "nvml" => {
                _ = self.nvml_ns.get_or_insert(timestamp_ns)
            }
            Body::Device(device) => _ = self.devices.insert(device.index, *device),
            Body::DeviceSample(sample) => {
                let highest = self.percents.entry(sample.index).or_default();
                *highest = sample.utilization_percent.unwrap_or(0).max(*highest);
            }
            Body::HostSample(sample) => return self.end_period(timestamp_ns, &sample),
            _ => {}
        }
        None
    }

    fn end_period(&mut self, at_ns: u64, sample: &HostSample) -> Option<MachineLoad> {
        let taken_ns = total([sample.cpu_busy_ns?, sample.cpu_steal_ns.unwrap_or(0)]);
        let (start_ns, before_ns) = self.start.replace((at_ns, taken_ns))?;
        let (percents, usable) = (std::mem::take(&mut self.percents), self.usable_gpus());
        let gpus =
            percents.into_iter().filter(|(index, _)| usable.is_empty() || usable.contains(index));
        let gpu = |(index, percent): (u32, u32)| GpuLoad {
            index,
            utilization_percent: Some(percent.into()),
        };
        let has_seen_gpus = at_ns.saturating_sub(self.nvml_ns?) >= MIN_GPU_NS;
        has_seen_gpus.then(|| MachineLoad {
            cpu_count: sample.cpu_count,
            cores: Some(
                taken_ns.saturating_sub(before_ns) as f64
                    / at_ns.saturating_sub(start_ns).max(1) as f64,
            ),
            gpus: gpus.map(gpu).collect(),
            ..MachineLoad::default()
        })
    }

    /// The GPUs that the command will see. Empty where that cannot be told.
    fn usable_gpus(&self) -> Vec<u32> {
        let ours = Invocation { environment: Caller::get().variables(), ..Default::default() };
        let variables = identify(Default::default(), None, &ours).device_variables;
        let devices: Vec<_> = self.devices.values().cloned().collect();
        Ordinals::default().visible(&variables, &devices)
    }
}
