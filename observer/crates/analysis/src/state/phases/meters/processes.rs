//! One meter for each running process, and the rank group in which each counts.

use observer_model::{Body, Pid, Process, Record, SECOND_NS};

use super::process::ProcessMeter;
use crate::state::phases::change::ChangeQueue;
use crate::state::phases::rank_group::{RankGroup, RankGroups};
use crate::state::table::per_process::{Attribution, PerProcess};

/// An attach has found the running processes by then.
const ATTACH_NS: u64 = 5 * SECOND_NS;
/// A cgroup's record names this many of its processes at most.
const PIDS_LISTED: usize = 16;

#[derive(Clone, Debug, Default)]
pub(crate) struct ProcessMeters {
    /// When the first process was seen.
    pub began_ns: Option<u64>,
    /// Whether the first process was started in the session.
    pub saw_birth: bool,
    running: PerProcess<Box<ProcessMeter>>,
    last_exit_ns: Option<u64>,
}

impl ProcessMeters {
    pub(super) fn push(
        &mut self,
        queue: &mut ChangeQueue,
        record: &Record,
        attribution: &Attribution,
    ) {
        let (Some(pid), at_ns) = (attribution.running(), record.timestamp_ns) else { return };
        let began_ns = *self.began_ns.get_or_insert(at_ns);
        let new = || {
            let mut meter = Box::new(ProcessMeter::new(at_ns));
            meter.may_predate = !self.saw_birth && at_ns.saturating_sub(began_ns) < ATTACH_NS;
            meter
        };
        let Some(meter) =
            self.running.entry_with(attribution, new).filter(|meter| at_ns >= meter.born_ns)
        else {
            return;
        };
        let (parent, group) = (meter.parent, meter.group);
        let parent_is_driver = self.parent(parent).is_some_and(ProcessMeter::drives);
        if let Body::Collectives(calls) = &record.body
            && let Some(communicator_rank) = calls.seat.filter(|_| group == RankGroup::UNRANKED)
        {
            self.give_rank(queue, pid, at_ns, communicator_rank.rank);
        }
        match &record.body {
            Body::Process(process) => self.introduce(queue, at_ns, process),
            Body::Exit(_) => {}
            body => {
                let Some(meter) = self.running.get_mut(pid) else { return };
                meter.push(queue, at_ns, body, parent_is_driver);
                queue.topology.populated =
                    queue.topology.populated.and(RankGroups::only(meter.group));
                if meter.born_ns == began_ns {
                    self.saw_birth = meter.predates == Some(false);
                }
            }
        }
    }

    /// Closes the meters of the processes that exited with this record, or were evicted.
    pub fn remove_departed(
        &mut self,
        queue: &mut ChangeQueue,
        record: &Record,
        attribution: &Attribution,
    ) {
        let at_ns = record.timestamp_ns;
        for (_, mut meter) in self.running.remove_departed(attribution) {
            meter.exit(queue, at_ns);
            if let Some(parent) = meter.parent.and_then(|parent| self.running.get_mut(parent)) {
                parent.note_exit_of(&meter);
            }
            self.last_exit_ns = Some(at_ns);
        }
    }

    /// When the last process exited, if all have.
    pub fn ended_ns(&self) -> Option<u64> {
        self.last_exit_ns.filter(|_| self.running.is_empty())
    }

    fn parent(&self, parent: Option<Pid>) -> Option<&ProcessMeter> {
        self.running.get(parent?).map(Box::as_ref)
    }

    fn introduce(&mut self, queue: &mut ChangeQueue, at_ns: u64, process: &Process) {
        let inherited = self.parent(process.parent).map(|parent| parent.group);
        let own = process.rank.map(|given| queue.topology.group(Some(given.rank)));
        let is_news = |meter: &&mut Box<ProcessMeter>| meter.introduced_ns < Some(at_ns);
        let Some(meter) = self.running.get_mut(process.pid).filter(is_news) else { return };
        let group =
            own.or(inherited.filter(|&group| group != RankGroup::UNRANKED)).unwrap_or(meter.group);
        meter.introduce(queue, at_ns, process, group);
        meter.leads = inherited != Some(group);
        queue.topology.populated = queue.topology.populated.and(RankGroups::only(group));
    }

    /// For a process whose variables name no rank, with its children.
    fn give_rank(&mut self, queue: &mut ChangeQueue, pid: Pid, at_ns: u64, rank: u32) {
        let group = queue.topology.group(Some(rank));
        for (other, meter) in self.running.iter_mut() {
            if other == pid || (meter.parent == Some(pid) && meter.group == RankGroup::UNRANKED) {
                meter.move_to(queue, group, at_ns);
                meter.leads = other == pid;
            }
        }
    }

    /// Of the processes that a cgroup's record lists.
    pub(super) fn groups(&self, pids: &[Pid]) -> RankGroups {
        let group = |&pid| self.running.get(pid).map(|meter| meter.group);
        let groups = pids.iter().filter_map(group).map(|group: RankGroup| RankGroups::only(group));
        if pids.len() >= PIDS_LISTED {
            RankGroups::ALL
        } else {
            groups.fold(RankGroups::default(), RankGroups::and)
        }
    }

    pub(super) fn finish(&mut self, queue: &mut ChangeQueue, end_ns: u64) {
        for (_, meter) in self.running.iter_mut() {
            meter.gpus.settle(queue, meter.group, end_ns);
        }
    }
}
