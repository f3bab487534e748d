mod figures;
mod inferred;
mod marked;
mod verdicts;

use super::fixture::*;
use super::{Limit, Phase};
use crate::analysis::Confidence::*;
use crate::analysis::fixture::{GIB, MIB, START_NS};
use crate::record::{Body, Pid, SECOND_NS};

#[track_caller]
fn assert_near(seen: impl Into<Option<u64>>, truth: u64) {
    let seen = seen.into().expect("it was measured");
    assert!(seen.abs_diff(truth) <= truth / 100, "{seen} is not about {truth}");
}
