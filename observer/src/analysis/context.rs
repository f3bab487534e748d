//! What is needed to trust a session.

use serde::Serialize;

use super::{Finding, Summary};
use crate::record::Record;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Context {}

#[derive(Debug, Default)]
pub(crate) struct ContextState {}

impl ContextState {
    pub fn push(&mut self, _record: &Record) {}

    pub fn summary(&self, _summary: &Summary) -> Option<Context> {
        None
    }

    pub fn findings(&self, _summary: &Summary) -> Vec<Finding> {
        Vec::new()
    }
}
