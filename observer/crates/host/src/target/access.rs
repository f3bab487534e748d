//! The capabilities that reading another user's process needs.

use std::{fs, io};

use observer_model::Pid;
use rustix::thread::{CapabilitySet, capabilities};

use super::ProcView;

const NEEDED: CapabilitySet = CapabilitySet::SYS_PTRACE.union(CapabilitySet::DAC_READ_SEARCH);

/// Part of a process's folder in `/proc` is closed to us.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the {} of pid {pid} cannot be read: {remedy}", self.hidden())]
pub struct AccessDenial {
    pid: Pid,
    /// Without its libraries there is nothing to probe.
    pub hides_libraries: bool,
    remedy: String,
}

impl AccessDenial {
    pub fn of(pid: Pid, view: ProcView) -> Option<Self> {
        let is_denial = |cause: io::Error| cause.kind() == io::ErrorKind::PermissionDenied;
        let hides_libraries = fs::read_link(view.path("root")).is_err_and(is_denial);
        // The folder of a process that is exiting passes to root.
        let is_closed = hides_libraries || view.read("environ", 1).is_err_and(is_denial);
        (is_closed && view.has_memory()).then(|| Self {
            pid,
            hides_libraries,
            remedy: lacking(NEEDED).unwrap_or("a security policy forbids it".into()),
        })
    }

    fn hidden(&self) -> &'static str {
        if self.hides_libraries { "libraries, rank and job" } else { "rank and job" }
    }
}

/// Says which of these capabilities we lack, and what to do about it. `None` if we have them all.
pub fn lacking(wanted: CapabilitySet) -> Option<String> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let names: Vec<_> =
        (wanted - held).iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    let advice = "run as root, for example with sudo, or add what is missing";
    (!names.is_empty()).then(|| format!("the observer lacks {}; {advice}", names.join(" and ")))
}

/// Keeps a command from inheriting the capabilities that were granted for observing. Makes only
/// system calls.
pub(super) fn drop_observer_capabilities() -> io::Result<()> {
    let mut sets = capabilities(None)?;
    // This takes them out of the ambient set too.
    sets.inheritable -=
        NEEDED | CapabilitySet::BPF | CapabilitySet::PERFMON | CapabilitySet::SYS_ADMIN;
    if sets == capabilities(None)? {
        return Ok(());
    }
    Ok(rustix::thread::set_capabilities(None, sets)?)
}
