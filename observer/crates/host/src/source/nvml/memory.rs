//! The polling thread for one GPU's memory and utilisation, every interval.

use std::sync::Arc;
use std::time::Duration;

use observer_model::{Body, DeviceSample};

use super::calls::NvmlCalls;
use super::gpu::{NvmlGpu, PerUnit};
use super::raw;
use crate::source::health::SourceCondition;
use crate::source::pace::{ChangeFilter, DEVICE_REPEAT};
use crate::source::polling::{NextPoll, Poll, PollOutcome, PolledSource};

pub(super) struct NvmlMemory {
    gpu: Arc<NvmlGpu>,
    calls: NvmlCalls,
    changes: PerUnit<ChangeFilter<DeviceSample>>,
}

impl NvmlMemory {
    pub fn new(gpu: Arc<NvmlGpu>, calls: NvmlCalls) -> Self {
        Self { gpu, calls, changes: PerUnit::default() }
    }
}

impl PolledSource for NvmlMemory {
    const NAME: &'static str = super::NAME;

    fn subject(&self) -> String {
        format!("GPU {}", self.gpu.whole.index)
    }

    fn poll(&mut self, poll: &Poll) -> PollOutcome {
        let units = self.gpu.units();
        self.changes.others(&units);
        for unit in units {
            let memory = self.calls.ask("memory", raw::memory(&unit.device));
            let rates = self.calls.ask("utilisation", unit.device.utilization_rates());
            let sample = DeviceSample {
                index: unit.index,
                used_bytes: memory.map(|memory| memory.used),
                free_bytes: memory.map(|memory| memory.free),
                total_bytes: memory.map(|memory| memory.total),
                utilization_percent: rates.map(|rates| rates.gpu).filter(|&percent| percent <= 100),
            };
            let is_blank = sample == DeviceSample { index: unit.index, ..DeviceSample::default() };
            // One blank sample ends the figures before it. More would say nothing.
            let repeat_after = if is_blank { Duration::MAX } else { DEVICE_REPEAT };
            if self.changes.of(&unit).admit(poll, &sample, repeat_after) {
                poll.hub.emit(Body::DeviceSample(Box::new(sample)));
            }
        }
        let condition = self.calls.end_poll(poll).unwrap_or(SourceCondition::HEALTHY);
        PollOutcome::new(condition, NextPoll::Tick(poll.hub.interval))
    }
}
