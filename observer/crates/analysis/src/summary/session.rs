//! Which session this is, what it could not see, and what observing it cost.

use std::collections::BTreeMap;

use observer_model::{EndReason, Gap, HealthState, Pid};
use serde::Serialize;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct SessionSummary {
    pub id: Option<String>,
    pub host: Option<String>,
    pub kernel: Option<String>,
    pub observer_version: Option<String>,
    /// Which of Stormlog's trackers recorded it, if we did not.
    pub collector: Option<String>,
    pub start_ns: Option<u64>,
    /// The time of the last record.
    pub end_ns: Option<u64>,
    pub end_reason: Option<EndReason>,
    pub job_id: Option<String>,
    pub run_id: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub identity: observer_model::Identity,
}

impl SessionSummary {
    pub fn duration_ns(&self) -> Option<u64> {
        Some(self.end_ns?.saturating_sub(self.start_ns?))
    }
}

/// What the session could not see.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Coverage {
    pub ebpf: bool,
    pub lost_events: u64,
    pub dropped_records: u64,
    pub loss_causes: BTreeMap<String, u64>,
    pub gaps: Vec<GapSummary>,
    pub sources: Vec<SourceSummary>,
    /// The session's lists that reached their limit.
    pub truncated: Vec<&'static str>,
}

/// A time in which one signal was not measured.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct GapSummary {
    pub signal: String,
    pub pid: Option<Pid>,
    pub start_ns: u64,
    pub end_ns: u64,
    pub reason: String,
}

/// The health of one source of records.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SourceSummary {
    pub name: String,
    pub state: HealthState,
    /// Stays after the source has recovered.
    pub last_problem: Option<String>,
}

/// What observing cost the job and the observer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct OverheadSummary {
    pub budget: Option<f64>,
    pub hits: Option<u64>,
    pub hit_cost_ns: Option<u64>,
    pub target_added_ns: Option<u64>,
    pub observer_cpu_ns: u64,
    pub observer_peak_rss_bytes: u64,
}

impl GapSummary {
    /// Whether part of the journal cannot be read, as opposed to having been removed on purpose.
    pub(crate) fn is_damage(&self) -> bool {
        self.signal == Gap::JOURNAL && [Gap::DAMAGED, Gap::MISSING].contains(&self.reason.as_str())
    }
}
