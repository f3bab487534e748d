//! `warm_start`: files that `--cold-start` could not drop from the page cache.

use observer_model::ColdStart;
use observer_model::units::bytes;

use super::input::DetectorInput;
use crate::summary::{Confidence, Finding, FindingKind, Severity};

/// A folder's shared libraries may stay mapped, and hardly warm the start of a model beside them.
const WARM_SHARE: f64 = 0.1;

pub(super) fn detect(input: &DetectorInput) -> Vec<Finding> {
    let paths =
        input.summary.context.iter().flat_map(|context| context.setup.cold_start.iter().flatten());
    paths.filter_map(warm_start).collect()
}
fn warm_start(
    ColdStart { path, size_bytes, still_cached_bytes, .. }: &ColdStart,
) -> Option<Finding> {
    let stayed =
        still_cached_bytes.filter(|&cached| cached as f64 > WARM_SHARE * *size_bytes as f64)?;
    let finding = Finding::new(
        FindingKind::WarmStart,
        Severity::Info,
        Confidence::High,
        "the start was not cold",
    )
    .say(format!(
        "{} of the {} in {path} could not be dropped from the page cache.",
        bytes(stayed),
        bytes(*size_bytes)
    ))
    .next_step("Stop the processes that have those files mapped, or move them off tmpfs.")
    .metric("still_cached_bytes", stayed);
    Some(finding)
}
