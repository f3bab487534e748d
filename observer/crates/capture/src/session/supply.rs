//! Where a session's records come from.

use std::os::fd::RawFd;

use observer_model::{Loss, Overhead, Pid};

use super::feed::Feed;
use super::{Intake, footprint};

pub(super) enum Supply {
    Own(Box<Intake>),
    /// Its part of the agent's.
    Fed(Feed),
}

impl Supply {
    pub fn intake(&mut self) -> Option<&mut Intake> {
        match self {
            Self::Own(intake) => Some(intake),
            Self::Fed(_) => None,
        }
    }

    pub fn feed(&mut self) -> Option<&mut Feed> {
        match self {
            Self::Own(_) => None,
            Self::Fed(feed) => Some(feed),
        }
    }

    /// The processes that are alive, in order.
    pub fn pids(&self) -> Box<dyn Iterator<Item = Pid> + '_> {
        match self {
            Self::Own(intake) => Box::new(intake.pids()),
            Self::Fed(feed) => Box::new(feed.pids.iter().copied()),
        }
    }

    pub fn contains(&self, pid: Pid) -> bool {
        match self {
            Self::Own(intake) => intake.contains(pid),
            Self::Fed(feed) => feed.pids.contains(&pid),
        }
    }

    pub fn descriptor(&self) -> Option<RawFd> {
        match self {
            Self::Own(intake) => intake.descriptor(),
            Self::Fed(feed) => Some(feed.descriptor()),
        }
    }

    /// For the boundary of a phase.
    pub fn snapshot(&mut self) {
        match self {
            Self::Own(intake) => intake.snapshot(&Vec::from_iter(intake.pids())),
            Self::Fed(feed) => feed.ask_for_snapshot(),
        }
    }

    pub fn loss(&self) -> Loss {
        match self {
            Self::Own(intake) => intake.loss(None, 0),
            Self::Fed(feed) => feed.loss.clone(),
        }
    }

    pub fn overhead(&self) -> Overhead {
        match self {
            Self::Own(intake) => footprint::measure(intake.overhead(None)),
            Self::Fed(feed) => feed.overhead.clone(),
        }
    }
}
