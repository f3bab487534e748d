//! The capabilities that probing needs.

use rustix::thread::CapabilitySet;

use super::Error;
use crate::target::lacking;

pub(super) fn require() -> Result<(), Error> {
    // CAP_SYS_ADMIN stands in for both.
    match lacking(CapabilitySet::SYS_ADMIN)
        .and(lacking(CapabilitySet::BPF | CapabilitySet::PERFMON))
    {
        Some(remedy) => Err(Error::NoPrivilege(remedy)),
        None => Ok(()),
    }
}
