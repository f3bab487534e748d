//! Where records come from.

mod collector;
mod feed;
mod processes;
mod schedule;

use std::os::fd::RawFd;

use observer_model::{EndReason, Loss, Overhead, Pid, Record};

pub(crate) use self::collector::Collector;
pub use self::collector::health_without_ebpf;
pub(crate) use self::feed::{AgentFeed, Delivery, DeliveryQueue};
pub(crate) use self::schedule::DueTicks;
#[cfg(test)]
pub(crate) use self::schedule::TickSchedule;

/// Gives the loop its records and its ticks. A [`Collector`] reads them from the machine, an
/// [`AgentFeed`] gets them from the agent, and tests play them from a script.
pub(crate) trait RecordSource {
    /// Readable when the source wants a turn.
    fn descriptor(&self) -> Option<RawFd>;

    /// When the source wants a turn in any case.
    fn due_ns(&self) -> Option<u64>;

    /// Turns a batch of waiting events into records. True if more may be waiting.
    fn drain(&mut self) -> bool {
        false
    }

    /// Each tick is returned once.
    fn take_ticks(&mut self, now_ns: u64) -> DueTicks;

    /// Reads the counters, and finds forks and execs where no probe reports them.
    fn each_second(&mut self) {}

    /// Reads memory and utilisation.
    fn each_interval(&mut self) {}

    /// Finds the processes that have exited, where no probe reports them.
    fn look_for_exits(&mut self) {}

    /// Moves the records that are ready to `out`. Returns the new processes that name a marker
    /// file.
    fn take(&mut self, out: &mut Vec<Record>) -> Vec<Pid>;

    /// The observed processes that are alive, in order.
    fn pids(&self) -> Box<dyn Iterator<Item = Pid> + '_>;

    fn contains(&self, pid: Pid) -> bool;

    /// Reads every counter now, so that the phases on both sides of a boundary get their own share.
    fn read_counters(&mut self);

    /// What has been lost so far.
    fn loss(&self) -> Loss;

    /// What observing has cost so far.
    fn overhead(&self) -> Overhead;

    /// Why the source will give no more records, once it has said so.
    fn end_reason(&self) -> Option<EndReason> {
        None
    }

    /// Makes the last records.
    fn finish(&mut self) {}

    /// The collector, if the session has one to itself and so may add processes to it.
    fn collector(&mut self) -> Option<&mut Collector> {
        None
    }
}
