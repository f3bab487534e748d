//! `allocation_churn`: memory is taken from the driver and given back, over and over.

use observer_model::SECOND_NS;
use observer_model::units::{duration, number};

use super::input::{DetectorInput, ProcessView};
use crate::summary::{Confidence, Finding, FindingKind};

/// Each plain free waits for the whole device. This many is at least one in most jobs' steps.
const FREES_PER_SECOND: f64 = 20.0;
/// Loading and shutting down free a few hundred buffers once.
const LEAST_FREES: u64 = 1000;

pub(super) fn detect(input: &DetectorInput, view: &ProcessView) -> Option<Finding> {
    let (gpu, kinds) = (&view.process.gpu, &input.state.kinds);
    let device = gpu.device_memory.filter(|_| kinds.pooled <= kinds.other);
    let both = [(device, "device"), (gpu.pinned_memory, "pinned")];
    let both = both.into_iter().filter_map(|(memory, kind)| Some((memory?, kind)));
    let (memory, kind) = both.max_by_key(|(memory, _)| memory.frees)?;
    let rate = memory.frees as f64 * SECOND_NS as f64 / view.life_ns().max(SECOND_NS) as f64;
    if memory.frees < LEAST_FREES || rate < FREES_PER_SECOND {
        return None;
    }
    let (who, rate) = (view.who(), rate.round() as u64);
    let title = format!("{who} frees {kind} memory {} times a second", number(rate));
    let (made, freed) = (number(memory.allocations), number(memory.frees));
    let confidence = if memory.exact { Confidence::High } else { Confidence::Medium };
    let finding = (view.note(FindingKind::AllocationChurn, confidence, title))
        .say(format!(
            "It gave {kind} memory back to the driver {freed} times in {}. Each such free can wait \
             for the whole GPU.",
            duration(view.life_ns()),
        ))
        .say(if memory.exact { "" } else { "Some calls were not seen." })
        .next_step(match view.history.reserved.is_empty() {
            true => "Allocate the buffers once and reuse them, or use a stream-ordered pool.",
            false => "Remove torch.cuda.empty_cache() from the loop, or leave the cache more room.",
        })
        .evidence("memory", view.span(), format!("{made} allocations and {freed} frees"));
    Some(finding.metric("frees_per_second", rate))
}

#[cfg(test)]
mod tests {
    use observer_model::{Allocation, Body, MemoryKind, MemoryTotals, Pid};

    use crate::fixture::{MIB, RecordStream, holding};
    use crate::summary::FindingKind;

    fn freeing(frees: u64, kind: MemoryKind) -> RecordStream {
        let totals = MemoryTotals { allocations: frees, frees, ..holding(MIB) };
        let made = Allocation { pid: Pid(1), tid: 1, kind, ordinal: None, address: 1, bytes: MIB };
        let mut stream = RecordStream::new(true);
        stream.process(1, "job").add(Body::Allocation(made));
        stream.at(100.0).totals(1, totals, MemoryTotals::default());
        stream
    }

    #[test]
    fn fifty_plain_frees_a_second_are_churn() {
        let finding = freeing(5000, MemoryKind::Plain).finding(FindingKind::AllocationChurn);
        assert_eq!(finding.metrics["frees_per_second"], 50);
    }

    #[test]
    fn a_pool_or_a_slower_pace_is_not() {
        assert_eq!(freeing(5000, MemoryKind::Pool).findings(FindingKind::AllocationChurn), []);
        assert_eq!(freeing(1500, MemoryKind::Plain).findings(FindingKind::AllocationChurn), []);
    }
}
