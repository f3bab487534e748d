//! The polling thread for one GPU's Xid and ECC events.
//!
//! The driver queues them, so they are collected once a second and the thread never waits in it.

use std::collections::BTreeSet;
use std::sync::Arc;

use nvml_wrapper::EventSet;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::NvmlError;
use observer_model::{Body, DeviceEvent, DeviceEventKind};

use super::calls::NvmlCalls;
use super::gpu::NvmlGpu;
use super::raw;
use crate::source::polling::{NextPoll, Poll, PollOutcome, PolledSource};

/// A faulting kernel can raise the same Xid thousands of times. The rest wait for the next poll.
const MAX_PER_POLL: usize = 256;

/// What NVML gives for an Xid whose number it does not know.
const UNKNOWN_XID: u64 = 999;

const KINDS: [(EventTypes, DeviceEventKind); 3] = [
    (EventTypes::CRITICAL_XID_ERROR, DeviceEventKind::Xid),
    (EventTypes::SINGLE_BIT_ECC_ERROR, DeviceEventKind::EccCorrected),
    (EventTypes::DOUBLE_BIT_ECC_ERROR, DeviceEventKind::EccUncorrected),
];

pub(super) struct NvmlEvents {
    gpu: Arc<NvmlGpu>,
    calls: NvmlCalls,
    set: Option<EventSet<'static>>,
}

impl NvmlEvents {
    pub fn new(gpu: Arc<NvmlGpu>, calls: NvmlCalls) -> Self {
        Self { gpu, calls, set: None }
    }

    fn subscribe(&self) -> Result<EventSet<'static>, NvmlError> {
        let device = &self.gpu.whole.device;
        // Asking for one kind that the GPU lacks would fail them all.
        let offered = device.supported_event_types().unwrap_or(EventTypes::CRITICAL_XID_ERROR);
        let wanted: EventTypes = KINDS.iter().map(|&(bit, _)| bit & offered).collect();
        if wanted.is_empty() {
            return Err(NvmlError::NotSupported);
        }
        let set = device.nvml().create_event_set()?;
        device.register_events(wanted, set).map_err(|failure| failure.error)
    }

    /// Events that are alike and come in one poll are emitted once.
    fn collect(&mut self, poll: &Poll) -> Result<(), NvmlError> {
        // A set is kept through errors, since the Xid that explains a lost GPU may be in it.
        let set = match self.set.take() {
            Some(set) => set,
            None => self.subscribe()?,
        };
        let (set, whole) = (self.set.insert(set), &self.gpu.whole);
        let mut emitted = BTreeSet::new();
        for _ in 0..MAX_PER_POLL {
            let Some(event) = raw::next_event(whole.device.nvml(), set)? else { break };
            for (_, kind) in KINDS.into_iter().filter(|(bit, _)| bit.bits() & event.eventType != 0)
            {
                let is_numbered = kind == DeviceEventKind::Xid && event.eventData != UNKNOWN_XID;
                let code = is_numbered.then_some(event.eventData);
                if emitted.insert((kind, code)) {
                    poll.hub.emit(Body::DeviceEvent(DeviceEvent {
                        index: whole.index,
                        kind,
                        code,
                    }));
                }
            }
        }
        Ok(())
    }
}

impl PolledSource for NvmlEvents {
    const NAME: &'static str = super::NAME;

    fn subject(&self) -> String {
        format!("the event queue of GPU {}", self.gpu.whole.index)
    }

    fn poll(&mut self, poll: &Poll) -> PollOutcome {
        match self.collect(poll) {
            // This can be about any GPU of the machine. The other threads know if it is ours.
            Err(NvmlError::GpuLost) => {}
            result => _ = self.calls.ask("events", result),
        }
        PollOutcome::new(self.calls.end_poll(poll), NextPoll::Tick(poll.hub.slow_interval()))
    }
}
