//! `host_copy`: weights that stay in RAM after they were copied to the GPU.

use observer_model::SECOND_NS;
use observer_model::units::bytes;

use super::input::{DetectorInput, ProcessView};
use crate::curve::Curve;
use crate::numbers::{GIB, total};
use crate::summary::{Confidence, Finding, FindingKind};

/// Python, PyTorch and the CUDA libraries take up to this much by themselves.
const HOST_BYTES: u64 = 2 * GIB;
/// Weights are a good part of what stays on a GPU. A host figure far beyond it is a data set.
const HOST_PER_DEVICE: std::ops::Range<f64> = 0.5..4.0;
/// A loader needs a moment to drop its buffers.
const LEAST_NS: u64 = 3 * SECOND_NS;

pub(super) fn detect(_: &DetectorInput, view: &ProcessView) -> Option<Finding> {
    let (history, life_ns) = (view.history, view.life_ns());
    // Late in the run, and before it shuts down.
    let span = (view.end_ns() - life_ns / 2, view.end_ns() - life_ns / 5);
    let floor = |curve: &Curve| curve.floor(span.0, span.1);
    let host = floor(&history.resident).filter(|_| life_ns >= LEAST_NS)?;
    let by_driver = total(history.driver.iter().filter_map(|(_, curve)| floor(curve)));
    let device = by_driver.max(total(history.ledger.iter().filter_map(|(_, curve)| floor(curve))));
    if host < HOST_BYTES || !HOST_PER_DEVICE.contains(&(host as f64 / device as f64)) {
        return None;
    }
    let copied = view.process.gpu.copies.is_some_and(|copies| copies.to_device_bytes >= host / 2);
    let confidence = if copied { Confidence::Medium } else { Confidence::Low };
    let title = format!("{} may keep its weights in RAM as well as on the GPU", view.who());
    let finding = (view.note(FindingKind::HostCopy, confidence, title))
        .say(format!(
            "Late in the run it still held {} of anonymous memory beside {} on the GPU. Only the sizes suggest \
             a copy: a data set or offloaded state would look the same.",
            bytes(host),
            bytes(device),
        ))
        .next_step("Drop the state dict once it is loaded, or load the file with mmap.")
        .evidence("process_sample", span, format!("anonymous memory stayed above {}", bytes(host)));
    Some(finding.metric("host_bytes", host).metric("device_bytes", device))
}

#[cfg(test)]
mod tests {
    use crate::fixture::{GIB, RecordStream};
    use crate::summary::FindingKind;

    fn loaded(later_bytes: u64) -> RecordStream {
        let mut stream = RecordStream::new(true);
        stream.resident(1, 15 * GIB).at(5.0).device_memory(1, 14 * GIB);
        stream.at(6.0).resident(1, later_bytes).at(60.0).exit(1, 0);
        stream
    }

    #[test]
    fn ram_that_stays_as_large_as_the_model_is_noted() {
        assert_eq!(loaded(15 * GIB).finding(FindingKind::HostCopy).metrics["host_bytes"], 15 * GIB);
    }

    #[test]
    fn ram_that_is_dropped_after_loading_or_dwarfs_the_model_is_not() {
        assert_eq!(loaded(3 * GIB).findings(FindingKind::HostCopy), []);
        assert_eq!(loaded(200 * GIB).findings(FindingKind::HostCopy), []);
    }
}
