//! `payload.ranks`: the ranks of a job side by side.

use observer_model::Pid;
use serde::Serialize;

use super::finding::Finding;
use super::rank_trace::{CollectiveTotals, RankTrace};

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
    pub(crate) findings: Vec<Finding>,
    /// What a join with other hosts needs of this one.
    #[serde(skip)]
    pub(crate) traces: Vec<RankTrace>,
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

/// How far a session's clock is ahead of the first session's.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HostClock {
    pub session_id: Option<String>,
    pub host: Option<String>,
    pub offset_ns: Option<i64>,
    pub uncertainty_ns: Option<u64>,
}
