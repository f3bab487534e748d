//! NVIDIA GPUs, through `libnvidia-ml.so.1`.
//!
//! Gives `Device`, `DeviceSample`, `DeviceDetail`, `DeviceProcess` and `DeviceEvent`. Each GPU has
//! a lane for each, so a call that hangs costs one kind of record of one GPU.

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

use self::inventory::Inventory;
use super::health::Condition;
use super::lane::{
    Next, Outcome, Poll, Source, {self},
};

const NAME: &str = "nvml";

/// A failed start is tried again after this, and then twice as long each time.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// More than any one host has, and below the indices of AMD GPUs.
const MAX_GPUS: u32 = 64;

/// Starts NVML, and a lane for each GPU.
pub(super) struct Discovery {
    retry: Duration,
    without_driver: Next,
}

impl Discovery {
    pub fn new(without_driver: Next) -> Self {
        Self { retry: Duration::ZERO, without_driver }
    }
}

impl Source for Discovery {
    const NAME: &'static str = NAME;
    /// Without persistence mode, the driver first has to wake each GPU.
    const PATIENCE: Duration = Duration::from_secs(15);

    fn subject(&self) -> String {
        "NVML".into()
    }

    fn poll(&mut self, poll: &Poll) -> Outcome {
        let unsupported = |cause| Outcome::new(Condition::unsupported(cause), self.without_driver);
        match Nvml::init().and_then(|nvml| Ok((nvml.device_count()?, nvml))) {
            Ok((0, _)) => unsupported("the NVIDIA driver shows no GPU"),
            Ok((count, nvml)) => {
                // Never shut down or unloaded, because a stuck lane may still be inside it.
                let nvml = &*Box::leak(Box::new(nvml));
                for index in 0..count.min(MAX_GPUS) {
                    lane::spawn(poll.hub, Inventory::new(nvml, index));
                }
                Outcome::new(None, Next::Never)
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
                Outcome::new(Condition::failed(cause), Next::After(self.retry))
            }
        }
    }
}

#[cfg(test)]
mod rig;
#[cfg(test)]
mod tests;
