//! The ranks of a job side by side: which holds the others up, which failed first, and whose memory
//! parts from the rest. Each answer is a function of one summary for each host.

mod causes;
mod clock;
mod failure;
mod lateness;
mod meetings;
mod memory;
mod rank;
mod straggler;
#[cfg(test)]
mod tests;
mod trace;

use observer_model::Pid;
use serde::Serialize;

use self::rank::ComparedRank;
pub(super) use self::trace::RankState;
use self::trace::RankTrace;
use super::subject::ProcessView;
use super::{Finding, Summary};

/// The kinds of the findings that are made here.
pub(super) const KINDS: [&str; 3] = [straggler::KIND, failure::KIND, memory::KIND];

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Ranks {
    pub world_size: Option<u32>,
    pub members: Vec<RankSummary>,
    pub clocks: Vec<HostClock>,
    /// Collectives in which at least two ranks were seen.
    pub matched_rounds: u64,
    pub straggler: Option<u32>,
    pub first_to_fail: Option<u32>,
    /// What could not be told, and why.
    pub notes: Vec<String>,
    #[serde(skip)]
    pub findings: Vec<Finding>,
    /// What a join with other hosts needs of this one.
    #[serde(skip)]
    traces: Vec<RankTrace>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct RankSummary {
    pub rank: u32,
    pub host: Option<String>,
    pub pid: Pid,
    pub collectives: Option<CollectiveTotals>,
    pub matched_rounds: u64,
    pub late_rounds: u64,
    /// The median over its late rounds.
    pub late_ns: Option<u64>,
    /// The share of the time that the others spent waiting for it.
    pub lost_share: Option<f64>,
    pub gpu_wait_share: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct CollectiveTotals {
    pub count: u64,
    pub bytes: u64,
    pub blocked_ns: Option<u64>,
    pub exact: bool,
    pub covered: f64,
}

/// How far a session's clock is ahead of the first session's.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HostClock {
    pub session_id: Option<String>,
    pub host: Option<String>,
    pub offset_ns: Option<i64>,
    pub uncertainty_ns: Option<u64>,
}

impl RankState {
    pub fn summary(&self, summary: &Summary, subjects: &[ProcessView]) -> Option<Ranks> {
        let traces = self.traces(subjects);
        let ranks = compare(&[(summary, &traces)])?;
        Some(Ranks { traces, ..ranks })
    }
}

/// The ranks of all these sessions, on the first one's clock.
pub(super) fn join(hosts: &[&Summary]) -> Option<Ranks> {
    let traces = hosts.iter().map(|&it| (it, it.ranks.as_ref().map_or(&[][..], |it| &it.traces)));
    compare(&traces.collect::<Vec<_>>())
}

fn compare(hosts: &[(&Summary, &[RankTrace])]) -> Option<Ranks> {
    let offsets = clock::offsets(&hosts.iter().map(|it| it.1).collect::<Vec<_>>());
    let mut ranks: Vec<ComparedRank> = (hosts.iter().zip(&offsets).enumerate())
        .flat_map(|(host, (&(summary, traces), &offset))| {
            let origin_ns = hosts[0].0.session.start_ns.unwrap_or(0);
            traces
                .iter()
                .filter_map(move |it| ComparedRank::new(it, summary, host, offset, origin_ns))
        })
        .collect();
    ranks.sort_by_key(ComparedRank::number);
    ranks.first()?;

    let meetings = meetings::of(&ranks);
    let arrivals = lateness::of(ranks.len(), &meetings);
    let members = ranks.iter().zip(&arrivals).map(|(rank, it)| rank.member(&lateness::sum(it)));
    let clocks = hosts.iter().zip(&offsets).map(|((summary, _), offset)| HostClock {
        session_id: summary.session.id.clone(),
        host: summary.session.host.clone(),
        offset_ns: offset.map(|it| it.ahead_ns),
        uncertainty_ns: offset.map(|it| it.uncertainty_ns),
    });
    let world_size = ranks.iter().map(|it| it.trace.world_size).max();
    let mut notes = Vec::new();
    if let Some(size) = world_size.filter(|&it| it as usize > ranks.len()) {
        let seen = ranks.len();
        notes.push(format!(
            "{seen} of {size} ranks are here; give `analyze` every host's directory to compare all"
        ));
    }
    let slow = straggler::find(&ranks, &arrivals, &mut notes);
    let failed = failure::find(&ranks, world_size);
    Some(Ranks {
        world_size,
        members: members.collect(),
        clocks: clocks.collect(),
        matched_rounds: meetings.len() as u64,
        straggler: slow.first().map(|it| it.0),
        first_to_fail: failed.as_ref().map(|it| it.0),
        notes,
        findings: slow
            .into_iter()
            .chain(failed)
            .map(|it| it.1)
            .chain(memory::find(&ranks))
            .collect(),
        traces: Vec::new(),
    })
}

/// The lower one, of an even number.
fn median<T: Copy + PartialOrd>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values: Vec<T> = values.into_iter().collect();
    let middle = values.len().checked_sub(1)? / 2;
    let order = |a: &T, b: &T| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal);
    Some(*values.select_nth_unstable_by(middle, order).1)
}

/// The median of a figure over all but one of the ranks, or of what belongs to each.
fn usual<R, T: Copy + PartialOrd>(
    all: &[R],
    except: usize,
    figure: impl Fn(&R) -> Option<T>,
) -> Option<T> {
    median(all.iter().enumerate().filter(|it| it.0 != except).filter_map(|it| figure(it.1)))
}
