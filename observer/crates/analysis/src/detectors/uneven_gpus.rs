//! `uneven_gpus`: one GPU fills well before the others, and so decides what fits.

use std::collections::BTreeMap;

use observer_model::gpu_name;
use observer_model::units::bytes;

use super::input::{DetectorInput, ProcessView};
use crate::numbers::MIB;
use crate::summary::{Confidence, Finding, FindingKind, Severity};

/// Splitting a model by whole layers leaves differences of up to about this much.
const EXCESS_SHARE: f64 = 0.25;
const EXCESS_BYTES: u64 = 256 * MIB;

pub(super) fn detect(input: &DetectorInput) -> Vec<Finding> {
    Vec::from_iter(finding(&input.processes))
}

fn finding(views: &[ProcessView]) -> Option<Finding> {
    // Each device's largest user, since the peaks of several need not coincide.
    let mut peaks = BTreeMap::<u32, (u64, &ProcessView)>::new();
    for view in views {
        for device in &view.process.gpu.devices {
            let held = device.driver_peak_bytes.max(device.peak_bytes).filter(|&bytes| bytes > 0);
            let Some((index, held)) = device.index.zip(held) else { continue };
            if peaks.get(&index).is_none_or(|&(most, _)| held > most) {
                peaks.insert(index, (held, view));
            }
        }
    }
    let (&fullest, &(most, user)) = peaks.iter().max_by_key(|(_, peak)| peak.0)?;
    // A smaller GPU is meant to hold less.
    let size = |index| user.device(index).and_then(|device| device.total_bytes);
    let alike = peaks.iter().filter(|&(&index, _)| size(index) == size(fullest));
    let (&emptiest, &(least, _)) = alike.min_by_key(|(_, peak)| peak.0)?;
    if most - least < EXCESS_BYTES.max((least as f64 * EXCESS_SHARE) as u64) {
        return None;
    }
    let [full, empty] = [fullest, emptiest].map(gpu_name);
    let title = format!("{full} holds {} more than {empty}", bytes(most - least));
    let peaks = format!("{} on {full} and {} on {empty}", bytes(most), bytes(least));
    let records = if user.history.driver.is_empty() { "memory" } else { "device_process" };
    let finding = Finding::new(FindingKind::UnevenGpus, Severity::Info, Confidence::Medium, title)
        .say(format!("The job's peaks were {peaks}, so {full} runs out first."))
        .next_step(
            "Move layers off the fullest GPU, and check that outputs, losses and checkpoints are \
             not all gathered on it.",
        )
        .evidence(records, user.span(), format!("{} held the {}", user.who(), bytes(most)))
        .about(user.process.pid, user.process.rank)
        .metric("device", fullest);
    Some(finding.metric("most_bytes", most).metric("least_bytes", least))
}

#[cfg(test)]
mod tests {
    use crate::fixture::{GIB, RecordStream};
    use crate::summary::FindingKind;

    fn ranks(first_gib: u64) -> RecordStream {
        let mut stream = RecordStream::new(true);
        stream.by_driver(Some(1), 0, first_gib * GIB).by_driver(Some(2), 1, 20 * GIB);
        stream.by_driver(Some(2), 0, GIB / 2).by_driver(None, 2, GIB);
        stream
    }

    #[test]
    fn a_gpu_with_half_as_much_again_is_uneven() {
        assert_eq!(
            ranks(30).finding(FindingKind::UnevenGpus).title,
            "GPU 0 holds 10.0 GiB more than GPU 1"
        );
    }

    #[test]
    fn a_small_difference_a_stray_context_and_a_neighbours_gpu_are_not() {
        assert_eq!(ranks(22).findings(FindingKind::UnevenGpus), []);
    }
}
