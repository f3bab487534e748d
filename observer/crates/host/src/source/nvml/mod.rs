//! NVIDIA GPUs, through `libnvidia-ml.so.1`.
//!
//! Gives `Device`, `DeviceSample`, `DeviceDetail`, `DeviceProcess` and `DeviceEvent`. Each GPU has
//! a thread for each, so a call that hangs costs one kind of record of one GPU.

mod activity;
mod calls;
mod detail;
mod events;
mod gpu;
mod inventory;
mod links;
mod memory;
mod processes;
mod raw;

use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use self::inventory::NvmlInventory;
use super::health::SourceCondition;
use super::polling;
use super::polling::{NextPoll, Poll, PollOutcome, PolledSource};

const NAME: &str = "nvml";

/// A failed start is tried again after this, and then twice as long each time.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// More than any one host has, and below the indices of AMD GPUs.
const MAX_GPUS: u32 = 64;

/// Starts NVML, and a thread for each GPU.
pub(super) struct NvmlDiscovery {
    retry: Duration,
    without_driver: NextPoll,
}

impl NvmlDiscovery {
    pub fn new(without_driver: NextPoll) -> Self {
        Self { retry: Duration::ZERO, without_driver }
    }
}

impl PolledSource for NvmlDiscovery {
    const NAME: &'static str = NAME;
    /// Without persistence mode, the driver first has to wake each GPU.
    const TIMEOUT: Duration = Duration::from_secs(15);

    fn subject(&self) -> String {
        "NVML".into()
    }

    fn poll(&mut self, poll: &Poll) -> PollOutcome {
        let unsupported =
            |cause| PollOutcome::new(SourceCondition::unsupported(cause), self.without_driver);
        match Nvml::init().and_then(|nvml| Ok((nvml.device_count()?, nvml))) {
            Ok((0, _)) => unsupported("the NVIDIA driver shows no GPU"),
            Ok((count, nvml)) => {
                // Never shut down or unloaded, because a stuck thread may still be inside it.
                let nvml = &*Box::leak(Box::new(nvml));
                for index in 0..count.min(MAX_GPUS) {
                    polling::spawn(poll.hub, NvmlInventory::new(nvml, index));
                }
                PollOutcome::new(None, NextPoll::Never)
            }
            Err(NvmlError::LibloadingError(_)) => unsupported(
                "cannot load libnvidia-ml.so.1: install the NVIDIA driver, or give this container its GPUs",
            ),
            Err(NvmlError::DriverNotLoaded) => {
                unsupported("the NVIDIA kernel driver is not loaded")
            }
            Err(NvmlError::NoPermission) => unsupported("no permission to open /dev/nvidiactl"),
            Err(error) => {
                let cause = match error {
                    NvmlError::LibRmVersionMismatch => {
                        "libnvidia-ml.so.1 and the kernel driver differ in version: reload the driver"
                            .into()
                    }
                    error => format!("NVML does not start: {error}"),
                };
                self.retry = (self.retry * 2).clamp(FIRST_RETRY, LONGEST_RETRY);
                PollOutcome::new(SourceCondition::failed(cause), NextPoll::After(self.retry))
            }
        }
    }
}

#[cfg(test)]
mod fixture;
#[cfg(test)]
mod tests;
