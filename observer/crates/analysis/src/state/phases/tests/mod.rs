mod figures;
mod inferred;
mod marked;
mod verdicts;

use observer_model::{Body, Pid, SECOND_NS};

use crate::fixture::job::*;
use crate::summary::Confidence::*;

#[track_caller]
fn assert_near(seen: impl Into<Option<u64>>, truth: u64) {
    let seen = seen.into().expect("it was measured");
    assert!(seen.abs_diff(truth) <= truth / 100, "{seen} is not about {truth}");
}
