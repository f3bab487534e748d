//! The record of a job that has stopped making progress.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stall {}

impl Stall {
    pub(super) fn standing_key(&self) -> Option<String> {
        None
    }
}
