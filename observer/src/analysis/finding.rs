//! What a detector says, and the exit code that follows from it.

use serde::Serialize;

use super::Summary;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Severity {
    Info,
    Warning,
    Critical,
}

/// One thing that is wrong with the job.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Finding {
    /// The question that it answers, such as `leak`.
    pub kind: &'static str,
    pub severity: Severity,
    pub title: String,
}

impl Summary {
    /// By Stormlog's table: 3 when a finding reaches `fail_on`, and else 0.
    pub fn exit_code(&self, fail_on: Severity) -> u8 {
        if self.findings.iter().any(|finding| finding.severity >= fail_on) { 3 } else { 0 }
    }
}
