//! Where the sampled threads were.

use serde::Serialize;

use super::{Finding, Summary};
use crate::record::Record;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Profile {}

#[derive(Debug, Default)]
pub(crate) struct ProfileState {}

impl ProfileState {
    pub fn push(&mut self, _record: &Record) {}

    pub fn summary(&self, _summary: &Summary) -> Option<Profile> {
        None
    }

    pub fn findings(&self, _summary: &Summary) -> Vec<Finding> {
        Vec::new()
    }
}
