//! One phase's tally, as seen for the whole job or for some of its ranks.

use super::marked::MarkedPhase;
use super::tally::{NamedList, PhaseTally, Quantity, TallySubject};
use super::world::{KnownCgroup, RankGroup, RankGroups, Topology};

/// A recurring phase that covers this much of its time is not mixed with others to speak of.
const DOMINANT: f64 = 0.8;

#[derive(Clone, Copy)]
pub(super) struct PhaseView<'a> {
    pub world: &'a Topology,
    pub tally: &'a PhaseTally,
    pub lanes: RankGroups,
    pub rank: Option<u32>,
    pub duration_ns: u64,
    pub count: u64,
    /// The mean length of an occurrence, if other phases come between.
    pub interleaved_ns: Option<u64>,
    /// Whether counters were read at most of its starts and ends.
    pub is_sampled: bool,
}

impl<'a> PhaseView<'a> {
    pub fn whole(world: &'a Topology, tally: &'a PhaseTally, duration_ns: u64) -> Self {
        let (lanes, rank, count, interleaved_ns) = (RankGroups::ALL, None, 1, None);
        Self { world, tally, lanes, rank, duration_ns, count, interleaved_ns, is_sampled: true }
    }

    pub fn of_rank(self, rank: Option<u32>) -> Self {
        Self { lanes: self.world.lanes_of(rank), rank, ..self }
    }

    pub fn of_lane(self, lane: RankGroup) -> Self {
        Self { lanes: RankGroups::only(lane), rank: self.world.rank(lane), ..self }
    }

    /// `extent_ns` is from its first start to its last end.
    pub fn recurring(self, entry: &MarkedPhase, extent_ns: u64) -> Self {
        let is_mixed = (self.duration_ns as f64) < DOMINANT * extent_ns as f64;
        let interleaved_ns = self.duration_ns.checked_div(entry.count).filter(|_| is_mixed);
        let is_sampled = entry.unsampled <= entry.count / 2;
        Self { count: entry.count, interleaved_ns, is_sampled, ..self }
    }

    /// A view for each of its ranks that has processes, in the order of ranks.
    pub fn ranks(self) -> Vec<Self> {
        let lanes =
            self.world.peopled.iter().filter(|&it| it != RankGroup::UNRANKED && self.lanes.has(it));
        let mut ranks: Vec<_> = lanes.map(|lane| self.of_lane(lane)).collect();
        ranks.sort_by_key(|view| view.rank);
        ranks
    }

    pub fn ns(self) -> f64 {
        self.duration_ns.max(1) as f64
    }

    /// Over its lanes. 0 also where it was not measured.
    pub fn sum(self, figure: Quantity) -> f64 {
        self.lanes.iter().map(|lane| self.tally.get(TallySubject::Lane(lane), figure)).sum()
    }

    pub fn measured(self, figure: Quantity) -> Option<f64> {
        self.world.measures(figure).then(|| self.sum(figure))
    }

    /// A time, in threads' worth.
    pub fn share(self, figure: Quantity) -> f64 {
        self.sum(figure) / self.ns()
    }

    pub fn per_second(self, amount: f64) -> f64 {
        amount / self.ns() * 1e9
    }

    pub fn named(self, list: NamedList) -> Vec<(&'a str, f64)> {
        self.tally.named(list, self.lanes)
    }

    /// The subject under which its levels of memory are.
    pub fn holder(self) -> TallySubject {
        let lane = |rank| match self.world.has_processes(rank) {
            true => self.world.lane_of(rank),
            false => RankGroup::UNRANKED,
        };
        self.rank.map_or(TallySubject::Job, |rank| TallySubject::Lane(lane(rank)))
    }

    /// Those that hold its processes, or limit them from above.
    pub fn cgroups(self) -> impl Iterator<Item = (TallySubject, &'a KnownCgroup)> {
        let all = (0..).map(TallySubject::Cgroup).zip(&self.world.cgroups);
        all.filter(move |(_, cgroup)| cgroup.lanes.meets(self.lanes))
    }

    /// A figure of each disk by its place, from its own requests.
    pub fn requests(self, disk: u16, figure: Quantity) -> f64 {
        self.lanes
            .iter()
            .map(|lane| self.tally.get(TallySubject::Requests(lane, disk), figure))
            .sum()
    }
}
