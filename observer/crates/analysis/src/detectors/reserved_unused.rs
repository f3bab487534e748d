//! `reserved_unused`: PyTorch's cache holds far more than its tensors ever needed.

use observer_model::Allocator;
use observer_model::units::bytes;

use super::input::{DetectorInput, ProcessView, gpu};
use crate::numbers::MIB;
use crate::summary::{Confidence, Finding, FindingKind};

/// Rounding to segments and pools costs a healthy job up to about this much.
const EXCESS_SHARE: f64 = 0.3;
const EXCESS_BYTES: u64 = 512 * MIB;

pub(super) fn detect(_: &DetectorInput, view: &ProcessView) -> Option<Finding> {
    let unused = |allocator: &Allocator| {
        allocator.peak_reserved_bytes?.checked_sub(allocator.peak_allocated_bytes)
    };
    let allocator = view.history.allocators.values().max_by_key(|allocator| unused(allocator))?;
    let (excess, allocated) = (unused(allocator)?, allocator.peak_allocated_bytes);
    if excess < EXCESS_BYTES || (excess as f64) < EXCESS_SHARE * allocated as f64 {
        return None;
    }
    let (index, reserved) = (view.index_of(allocator.ordinal), allocated + excess);
    let (confidence, caveat) = match allocator.exact {
        true => (Confidence::High, ""),
        false => {
            (Confidence::Low, "Its calls were sampled, so the tensors' true peak may be higher.")
        }
    };
    let title = format!("{} reserves {} that it does not use", view.who(), bytes(excess));
    let peaks = format!("{} reserved, {} allocated", bytes(reserved), bytes(allocated));
    let finding = (view.note(FindingKind::ReservedUnused, confidence, title))
        .say(format!(
            "On {}, PyTorch reserved up to {}, and its tensors were never seen above {}. No other \
             process can use the rest.",
            gpu(index),
            bytes(reserved),
            bytes(allocated),
        ))
        .say(caveat)
        .next_step(
            "Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or call \
             torch.cuda.empty_cache() once loading is done.",
        )
        .evidence("allocator", view.span(), format!("the peaks were {peaks}"))
        .metric("device", index);
    Some(finding.metric("reserved_bytes", reserved).metric("allocated_bytes", allocated))
}

#[cfg(test)]
mod tests {

    use crate::fixture::{GIB, MIB, RecordStream};
    use crate::summary::{Confidence, FindingKind};

    #[test]
    fn a_cache_twice_its_tensors_is_noted_as_unsure_when_sampled() {
        let finding = RecordStream::new(true)
            .allocator(1, 10 * GIB, 20 * GIB)
            .finding(FindingKind::ReservedUnused);
        assert_eq!(finding.title, "pid 1 reserves 10.0 GiB that it does not use");
        assert_eq!(finding.confidence, Confidence::Low);
    }

    #[test]
    fn a_small_share_or_a_small_amount_is_not() {
        for (allocated, reserved) in [(10 * GIB, 12 * GIB), (MIB, 400 * MIB)] {
            let findings = RecordStream::new(true)
                .allocator(1, allocated, reserved)
                .findings(FindingKind::ReservedUnused);
            assert_eq!(findings, []);
        }
    }
}
