//! The two polling threads of one AMD GPU.

use std::path::PathBuf;

use observer_model::{Body, DeviceDetail, DeviceEvent, DeviceEventKind, DeviceSample, gpu_name};

use super::card::Card;
use crate::source::counter::RebasedCounters;
use crate::source::health::SourceCondition;
use crate::source::pace::{ChangeFilter, CostlyRead, DETAIL_REPEAT, DEVICE_REPEAT};
use crate::source::polling::{NextPoll, Poll, PollOutcome, PolledSource};
use crate::text;

/// The speeds of PCIe generations 1 and up, as sysfs spells them.
const LINK_SPEEDS: [&str; 6] = ["2.5", "5.0", "8.0", "16.0", "32.0", "64.0"];

/// Memory and utilisation, every interval.
pub(super) struct AmdgpuMemory {
    card: Card,
    changes: ChangeFilter<DeviceSample>,
    is_lost: bool,
}

impl AmdgpuMemory {
    pub fn new(card: Card) -> Self {
        Self { card, changes: ChangeFilter::default(), is_lost: false }
    }
}

impl PolledSource for AmdgpuMemory {
    const NAME: &'static str = super::NAME;

    fn subject(&self) -> String {
        gpu_name(self.card.index)
    }

    fn poll(&mut self, poll: &Poll) -> PollOutcome {
        let Card { index, directory, .. } = &self.card;
        let value = |file| text::value::<u64>(directory.join(file));
        let (used_bytes, total_bytes) = (value("mem_info_vram_used"), value("mem_info_vram_total"));
        let is_lost = used_bytes.is_none() && !directory.exists();
        let was_lost = std::mem::replace(&mut self.is_lost, is_lost);
        if is_lost && !was_lost {
            let event = DeviceEvent { index: *index, kind: DeviceEventKind::Lost, code: None };
            poll.hub.emit(Body::DeviceEvent(event));
        }
        if is_lost {
            let condition = SourceCondition::failed(format!(
                "{} is gone from /sys/class/drm",
                gpu_name(*index)
            ));
            return PollOutcome::new(condition, NextPoll::Tick(poll.hub.slow_interval()));
        }
        let sample = DeviceSample {
            index: *index,
            used_bytes,
            free_bytes: total_bytes.zip(used_bytes).map(|(all, used)| all.saturating_sub(used)),
            total_bytes,
            utilization_percent: match self.card.is_asleep() {
                true => Some(0),
                false => text::value(directory.join("gpu_busy_percent")),
            },
        };
        if self.changes.admit(poll, &sample, DEVICE_REPEAT) {
            poll.hub.emit(Body::DeviceSample(Box::new(sample)));
        }
        PollOutcome::new(SourceCondition::HEALTHY, NextPoll::Tick(poll.hub.interval))
    }
}

/// Power, temperature, clocks, the link and errors, about once a second.
pub(super) struct AmdgpuSensors {
    card: Card,
    hwmon: Option<PathBuf>,
    counters: RebasedCounters,
    error_reads: CostlyRead,
    detail: DeviceDetail,
    changes: ChangeFilter<DeviceDetail>,
}

impl AmdgpuSensors {
    pub fn new(card: Card) -> Self {
        let detail = DeviceDetail { index: card.index, ..DeviceDetail::default() };
        let (hwmon, counters, error_reads, changes) = Default::default();
        Self { card, hwmon, counters, error_reads, detail, changes }
    }

    fn read_hwmon(&mut self) {
        // Its number changes when the driver is reloaded.
        self.hwmon = self.hwmon.take().filter(|hwmon| hwmon.exists()).or_else(|| {
            let parent = self.card.directory.join("hwmon");
            text::names(&parent).first().map(|name| parent.join(name))
        });
        let value = |file| text::value::<u64>(self.hwmon.as_ref()?.join(file));
        let scaled = |file, divisor: u64| u32::try_from(value(file)? / divisor).ok();
        let detail = &mut self.detail;
        detail.power_mw = scaled("power1_average", 1000).or_else(|| scaled("power1_input", 1000));
        detail.power_limit_mw = scaled("power1_cap", 1000);
        let energy_uj = self.counters.advance("energy", value("energy1_input"));
        detail.energy_mj = energy_uj.map(|microjoules| microjoules / 1000);
        // Some cards have no edge sensor, and only the junction's.
        detail.temperature_c = scaled("temp1_input", 1000).or_else(|| scaled("temp2_input", 1000));
        detail.memory_temperature_c = scaled("temp3_input", 1000);
        detail.sm_clock_mhz = scaled("freq1_input", 1_000_000);
        detail.memory_clock_mhz = scaled("freq2_input", 1_000_000);
    }

    fn read_link_and_errors(&mut self, poll: &Poll) {
        let (directory, detail) = (&self.card.directory, &mut self.detail);
        self.error_reads.run(poll, || {
            let generation = |file| {
                let speed = text::read(directory.join(file));
                let speed = speed.split(' ').next()?;
                LINK_SPEEDS
                    .into_iter()
                    .zip(1..)
                    .find_map(|(known, generation)| (known == speed).then_some(generation))
            };
            detail.numa_node = text::value(directory.join("numa_node"));
            detail.pcie_generation = generation("current_link_speed");
            detail.max_pcie_generation = generation("max_link_speed");
            detail.pcie_width = text::value(directory.join("current_link_width"));
            detail.max_pcie_width = text::value(directory.join("max_link_width"));
            let replays = text::value(directory.join("pcie_replay_count"));
            detail.pcie_replays = self.counters.advance("replays", replays);
            let ecc = text::read(directory.join("ras/umc_err_count"));
            detail.ecc_corrected = self.counters.advance("ce", text::field(&ecc, "ce"));
            detail.ecc_uncorrected = self.counters.advance("ue", text::field(&ecc, "ue"));
        });
    }
}

impl PolledSource for AmdgpuSensors {
    const NAME: &'static str = super::NAME;

    fn subject(&self) -> String {
        format!("a sensor of {}", gpu_name(self.card.index))
    }

    fn poll(&mut self, poll: &Poll) -> PollOutcome {
        if self.card.directory.exists() && !self.card.is_asleep() {
            self.read_hwmon();
            self.read_link_and_errors(poll);
            self.detail.memory_busy_percent =
                text::value(self.card.directory.join("mem_busy_percent"));
            if self.changes.admit(poll, &self.detail, DETAIL_REPEAT) {
                poll.hub.emit(Body::DeviceDetail(Box::new(self.detail.clone())));
            }
            return PollOutcome::new(
                SourceCondition::HEALTHY,
                NextPoll::Tick(poll.hub.slow_interval()),
            );
        }
        PollOutcome::new(None, NextPoll::Tick(poll.hub.slow_interval()))
    }
}
