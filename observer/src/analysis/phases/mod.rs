//! The job's phases, and what limits each.

use serde::Serialize;

use super::{Finding, Summary};
use crate::record::Record;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Phase {}

#[derive(Debug, Default)]
pub(crate) struct PhaseState {}

impl PhaseState {
    pub fn push(&mut self, _record: &Record) {}

    pub fn summary(&self, _summary: &Summary) -> Option<Vec<Phase>> {
        None
    }

    pub fn findings(&self, _summary: &Summary) -> Vec<Finding> {
        Vec::new()
    }
}
