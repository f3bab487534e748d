//! Where a job that has stopped making progress is stuck.

use serde::Serialize;

use super::{Finding, Summary};
use crate::record::Record;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Hang {}

#[derive(Debug, Default)]
pub(crate) struct HangState {}

impl HangState {
    pub fn push(&mut self, _record: &Record) {}

    pub fn summary(&self, _summary: &Summary) -> Option<Hang> {
        None
    }

    pub fn findings(&self, _summary: &Summary) -> Vec<Finding> {
        Vec::new()
    }
}

/// The hang of one job, from the summaries of its hosts.
pub(crate) fn finding(_hosts: &[&Summary]) -> Option<Finding> {
    None
}
