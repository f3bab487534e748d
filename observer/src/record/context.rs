//! The record of what is needed to trust a session.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Context {}

impl Context {
    pub(super) fn standing_key(&self) -> Option<String> {
        Some("context".into())
    }
}
