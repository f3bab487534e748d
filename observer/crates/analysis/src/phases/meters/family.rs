//! Which process a record is about, and in which lane that is.

use std::collections::{BTreeMap, VecDeque};

use observer_model::{Body, Pid, Process, Record, SECOND_NS};

use super::process::ProcessMeter;
use crate::phases::change::ChangeQueue;
use crate::phases::world::{RankGroup, RankGroups};

/// Above the ranks and data loaders of the largest host.
const RUNNING: usize = 2048;
/// Exits that are remembered, so that a late or repeated record does not bring a process back.
const EXITS: usize = 256;
/// An attach has found the running processes by then.
const ATTACH_NS: u64 = 5 * SECOND_NS;
/// A cgroup's record names this many of its processes at most.
const PIDS_LISTED: usize = 16;

#[derive(Clone, Debug, Default)]
pub(in crate::phases) struct ProcessMeters {
    /// When the first process was seen.
    pub began_ns: Option<u64>,
    /// Whether the first process was started in the session.
    pub saw_birth: bool,
    pub is_cut: bool,
    running: BTreeMap<Pid, Box<ProcessMeter>>,
    /// Oldest first.
    exits: VecDeque<(Pid, u64)>,
    /// Every forgotten exit was before this.
    forgotten_ns: u64,
}

impl ProcessMeters {
    pub(super) fn push(&mut self, sink: &mut ChangeQueue, record: &Record) {
        let (Some(pid), at_ns) = (record.body.pid(), record.timestamp_ns) else { return };
        if !self.running.contains_key(&pid) {
            if !self.is_new(pid, record) {
                return;
            }
            let since_ns = at_ns.saturating_sub(*self.began_ns.get_or_insert(at_ns));
            let mut member = ProcessMeter::new(at_ns);
            member.may_predate = !self.saw_birth && since_ns < ATTACH_NS;
            self.running.insert(pid, member.into());
        }
        let Some(member) = self.running.get(&pid).filter(|it| at_ns >= it.born_ns) else { return };
        let parent_is_driver = self.parent(member.parent).is_some_and(ProcessMeter::drives);
        if let Body::Collectives(calls) = &record.body
            && let Some(seat) = calls.seat.filter(|_| member.lane == RankGroup::UNRANKED)
        {
            self.give_rank(sink, pid, at_ns, seat.rank);
        }
        match &record.body {
            Body::Process(process) => self.introduce(sink, at_ns, process),
            Body::Exit(_) => self.exit(sink, pid, at_ns),
            body => {
                let Some(member) = self.running.get_mut(&pid) else { return };
                member.push(sink, at_ns, body, parent_is_driver);
                sink.world.peopled = sink.world.peopled.and(RankGroups::only(member.lane));
                if Some(member.born_ns) == self.began_ns {
                    self.saw_birth = member.predates == Some(false);
                }
            }
        }
    }

    fn is_new(&mut self, pid: Pid, record: &Record) -> bool {
        let is_introduction = matches!(record.body, Body::Process(_));
        let is_new = match self.exits.iter().rev().find(|exit| exit.0 == pid) {
            Some(&(_, end_ns)) => is_introduction && record.timestamp_ns > end_ns,
            None => self.forgotten_ns == 0 || is_introduction,
        };
        self.is_cut |= self.running.len() >= RUNNING;
        is_new && record.timestamp_ns > self.forgotten_ns && self.running.len() < RUNNING
    }

    fn parent(&self, parent: Option<Pid>) -> Option<&ProcessMeter> {
        self.running.get(&parent?).map(Box::as_ref)
    }

    fn introduce(&mut self, sink: &mut ChangeQueue, at_ns: u64, process: &Process) {
        let inherited = self.parent(process.parent).map(|parent| parent.lane);
        let own = process.rank.map(|it| sink.world.lane(Some(it.rank)));
        let is_news = |member: &&mut Box<ProcessMeter>| member.introduced_ns < Some(at_ns);
        let Some(member) = self.running.get_mut(&process.pid).filter(is_news) else { return };
        let lane = own.or(inherited.filter(|&it| it != RankGroup::UNRANKED)).unwrap_or(member.lane);
        member.introduce(sink, at_ns, process, lane);
        member.leads = inherited != Some(lane);
        sink.world.peopled = sink.world.peopled.and(RankGroups::only(lane));
    }

    /// For a process whose variables name no rank, with its children.
    fn give_rank(&mut self, sink: &mut ChangeQueue, pid: Pid, at_ns: u64, rank: u32) {
        let lane = sink.world.lane(Some(rank));
        for (&other, member) in &mut self.running {
            if other == pid || (member.parent == Some(pid) && member.lane == RankGroup::UNRANKED) {
                member.move_to(sink, lane, at_ns);
                member.leads = other == pid;
            }
        }
    }

    fn exit(&mut self, sink: &mut ChangeQueue, pid: Pid, at_ns: u64) {
        let Some(mut member) = self.running.remove(&pid) else { return };
        member.exit(sink, at_ns);
        if let Some(parent) = member.parent.and_then(|parent| self.running.get_mut(&parent)) {
            parent.note_exit_of(&member);
        }
        self.exits.push_back((pid, at_ns));
        if self.exits.len() > EXITS {
            self.forgotten_ns = self.exits.pop_front().map_or(0, |exit| exit.1);
        }
    }

    /// Of the processes that a cgroup's record lists.
    pub(super) fn lanes(&self, pids: &[Pid]) -> RankGroups {
        let lane = |pid| self.running.get(pid).map(|member| member.lane);
        let lanes = pids.iter().filter_map(lane).map(|lane: RankGroup| RankGroups::only(lane));
        if pids.len() >= PIDS_LISTED {
            RankGroups::ALL
        } else {
            lanes.fold(RankGroups::default(), RankGroups::and)
        }
    }

    /// When the last process exited, if all have.
    pub fn ended_ns(&self) -> Option<u64> {
        self.exits.back().filter(|_| self.running.is_empty()).map(|exit| exit.1)
    }

    pub(super) fn finish(&mut self, sink: &mut ChangeQueue, end_ns: u64) {
        for member in self.running.values_mut() {
            member.seats.settle(sink, member.lane, end_ns);
        }
    }
}
