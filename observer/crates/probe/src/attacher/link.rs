//! The uprobe programs, and the handles that keep them attached.

use std::os::fd::OwnedFd;

use aya::programs::uprobe::UProbeLink;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Program {
    Entry,
    /// As the kernel's return probe.
    Return,
    /// On an instruction at which a call ends.
    Exit,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Entry => "call_entry",
            Self::Return => "call_return",
            Self::Exit => "call_exit",
        }
    }
}

/// Probes stay attached until this is dropped, or we die. Dropping blocks: give it to
/// the [`Detacher`](super::Detacher).
pub(crate) enum ProbeLink {
    Multi(#[expect(dead_code, reason = "held to be dropped")] OwnedFd),
    Perf(#[expect(dead_code, reason = "held to be dropped")] UProbeLink),
}

impl ProbeLink {
    /// Whether the kernel takes long to remove it. It removes perf links one at a time.
    pub fn is_slow_to_detach(&self) -> bool {
        matches!(self, Self::Perf(_))
    }

    /// Whether it stops working when the anchor thread exits.
    pub fn needs_anchor(&self) -> bool {
        matches!(self, Self::Perf(_))
    }
}
