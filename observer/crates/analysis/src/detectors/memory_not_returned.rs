//! `memory_not_returned`: a GPU stays fuller than before, after its last user has exited.

use observer_model::units::{bytes, duration};
use observer_model::{SECOND_NS, gpu_name};

use super::input::{DetectorInput, ProcessView};
use crate::curve::Curve;
use crate::numbers::MIB;
use crate::summary::{Confidence, DeviceSummary, Finding, FindingKind, Severity};

/// More than an idle driver's own use moves.
const LEFT_BYTES: u64 = 128 * MIB;
/// The driver takes a moment to tear a context down, and to show a newcomer as the owner.
const GRACE_NS: u64 = 2 * SECOND_NS;

pub(super) fn detect(
    input: &DetectorInput,
    device: &DeviceSummary,
    users: &[ProcessView],
) -> Option<Finding> {
    let (index, capacity) = (device.index, &input.state.capacity);
    let last = users.iter().max_by_key(|user| user.process.end_ns.unwrap_or(u64::MAX))?;
    let (exit_ns, used) = (last.process.end_ns?, capacity.devices.get(index)?);
    let span = (exit_ns.saturating_add(GRACE_NS), used.last_ns().saturating_add(1));
    if span.0 >= span.1 {
        return None;
    }
    // After an attach, the earlier level has the job in it, and nothing is found.
    let before = used.floor(0, exit_ns)?;
    let outsiders = |curve: &Curve| {
        let earlier = curve.floor(0, used.first_ns()?.saturating_add(GRACE_NS)).unwrap_or(0);
        curve.ceiling(exit_ns, span.1)?.checked_sub(earlier)
    };
    let newcomers = capacity.outsiders.get(index).and_then(outsiders).unwrap_or(0);
    let after = used.floor(span.0, span.1)?;
    let left =
        after.checked_sub(before.saturating_add(newcomers)).filter(|&left| left >= LEFT_BYTES)?;
    let gpu = gpu_name(index);
    let title = format!("{} on {gpu} was not returned", bytes(left));
    let finding =
        Finding::new(FindingKind::MemoryNotReturned, Severity::Info, Confidence::Medium, title)
            .say(format!(
                "{gpu} still held {} more than before the job, {} after its last user, {}, had \
             exited. No other process accounts for it.",
                bytes(left),
                duration(span.1 - exit_ns),
                last.who(),
            ))
            .next_step(
                "Look for a child that still has the device open, with fuser -v /dev/nvidia*.",
            )
            .evidence(
                "device_sample",
                span,
                format!("{} in use, up from {}", bytes(after), bytes(before)),
            )
            .about(last.process.pid, last.process.rank);
    Some(finding.metric("device", index).metric("unreturned_bytes", left))
}

#[cfg(test)]
mod tests {
    use crate::fixture::{GIB, RecordStream};
    use crate::summary::FindingKind;

    fn ended(used_after: u64) -> RecordStream {
        let mut stream = RecordStream::new(true);
        stream.device_used(0, GIB).at(5.0).by_driver(Some(2), 0, 9 * GIB).device_used(0, 10 * GIB);
        stream.at(20.0).exit(2, 0).at(21.0).device_used(0, used_after);
        stream
    }

    #[test]
    fn memory_that_nobody_owns_after_the_exit_is_noted() {
        let finding =
            ended(4 * GIB).at(25.0).device_used(0, 4 * GIB).finding(FindingKind::MemoryNotReturned);
        assert_eq!(finding.metrics["unreturned_bytes"], 3 * GIB);
    }

    #[test]
    fn a_slow_teardown_and_a_newcomer_are_not() {
        let none =
            |stream: &RecordStream| stream.findings(FindingKind::MemoryNotReturned).is_empty();
        assert!(none(&ended(4 * GIB)));
        assert!(none(ended(4 * GIB).at(25.0).device_used(0, GIB)));
        assert!(none(ended(4 * GIB).at(25.0).by_driver(None, 0, 3 * GIB).device_used(0, 4 * GIB)));
    }
}
