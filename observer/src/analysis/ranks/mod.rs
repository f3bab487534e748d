//! Which rank holds the others up.

use serde::Serialize;

use super::{Finding, Summary};
use crate::record::Record;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Ranks {}

#[derive(Debug, Default)]
pub(crate) struct RankState {}

impl RankState {
    pub fn push(&mut self, _record: &Record) {}

    pub fn summary(&self, _summary: &Summary) -> Option<Ranks> {
        None
    }

    pub fn findings(&self, _summary: &Summary) -> Vec<Finding> {
        Vec::new()
    }
}
