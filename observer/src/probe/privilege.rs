//! The capabilities that probing needs.

use rustix::thread::{CapabilitySet, capabilities};

use super::Error;

pub(super) fn require() -> Result<(), Error> {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let enough = held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
        || held.contains(CapabilitySet::SYS_ADMIN);
    if enough { Ok(()) } else { Err(Error::NoPrivilege) }
}
