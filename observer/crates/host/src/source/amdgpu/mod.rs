//! AMD GPUs, through the kernel alone: no ROCm library is loaded.
//!
//! Reads `/sys/class/drm/cardN/device`, `/sys/class/kfd` and `/proc/PID/fdinfo`, and gives
//! `Device`, `DeviceSample`, `DeviceDetail` and `DeviceProcess`.

mod card;
mod processes;
mod sensors;

use std::path::{Path, PathBuf};

use observer_model::Body;

use self::card::Card;
use self::processes::Processes;
use self::sensors::{Detail, Memory};
use super::health::Condition;
use super::lane::{
    Next, Outcome, Poll, Source, {self},
};

const NAME: &str = "amdgpu";

/// Finds the cards, and starts lanes for them.
pub(super) struct Discovery {
    root: PathBuf,
    without_driver: Next,
}

impl Discovery {
    pub fn new(root: &Path, without_driver: Next) -> Self {
        Self { root: root.into(), without_driver }
    }
}

impl Source for Discovery {
    const NAME: &'static str = NAME;

    fn subject(&self) -> String {
        "/sys/class/drm".into()
    }

    fn poll(&mut self, poll: &Poll) -> Outcome {
        let cards = Card::all(&self.root);
        if cards.is_empty() {
            return Outcome::new(
                Condition::unsupported("no AMD GPU in /sys/class/drm"),
                self.without_driver,
            );
        }
        for card in &cards {
            poll.hub.emit(Body::Device(Box::new(card.describe(&self.root))));
            lane::spawn(poll.hub, Memory::new(card.clone()));
            lane::spawn(poll.hub, Detail::new(card.clone()));
        }
        lane::spawn(poll.hub, Processes::new(&self.root, cards));
        Outcome::new(None, Next::Never)
    }
}

#[cfg(test)]
mod tests;
