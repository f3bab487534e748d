//! Records of what the job says about itself: its phases and its progress.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// A named stretch of the job's life. Written when it begins, and again when it ends. The
/// record has the time at which its line was read, and `start_ns` or `end_ns` may be earlier.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    /// Unique in the session, and rising. A name that comes again gets a new id.
    pub id: u64,
    pub name: String,
    /// The phase that this one is nested in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<u64>,
    /// `None` for a phase of the whole job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    pub source: PhaseSource,
    pub start_ns: u64,
    /// `None` while it goes on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end_ns: Option<u64>,
    /// Counters were read right after this record. Those that were not written had not moved.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sampled: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PhaseSource {
    /// A line in `STORMLOG_MARKERS`.
    #[default]
    Marker,
    /// A line of the command's output that matched `--mark`.
    Output,
    /// A stage or a case of `serve` or `load`.
    Load,
}

/// How far one rank, or the whole job, says that it has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    /// Steps finished since observation began.
    pub steps: u64,
    /// The job's own number for the latest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    /// Since observation began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    /// The latest value of each of the job's own figures, such as `loss`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub figures: BTreeMap<String, f64>,
    /// The figures whose latest value is NaN or infinite, which JSON cannot hold.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub not_finite: BTreeSet<String>,
    /// How long the steps since the previous record took; an even sample of them if they are many.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub step_ns: Vec<u64>,
}
