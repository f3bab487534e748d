//! What limits a phase. The first rule that holds gives the verdict.

pub(crate) mod cpu;
pub(crate) mod gpu;
mod ranks;
pub(crate) mod storage;

use observer_model::SECOND_NS;
use observer_model::units::{duration, number, percent};

use self::cpu::CpuEvidence;
use self::gpu::GpuEvidence;
use self::storage::StorageEvidence;
use super::tally::Quantity;
use super::view::PhaseView;
use crate::summary::{Confidence, PhaseLimit};

/// NVML and the CPU's clock ticks say little of less.
const SHORTEST_NS: u64 = SECOND_NS;
/// Counters are read some milliseconds after a marker, and count CPU time in tens of them.
const SHORTEST_OCCURRENCE_NS: u64 = SECOND_NS / 25;
/// With counters only once a second, shorter occurrences have much of their neighbours in them.
const UNMIXED_OCCURRENCE_NS: u64 = 3 * SECOND_NS;

#[derive(Clone, Debug)]
pub(super) struct LimitVerdict {
    pub limit: PhaseLimit,
    pub confidence: Confidence,
    pub why: String,
}

impl LimitVerdict {
    fn new(limit: PhaseLimit, confidence: Confidence, why: String) -> Self {
        Self { limit, confidence, why }
    }

    fn at_most(self, confidence: Confidence) -> Self {
        Self { confidence: self.confidence.min(confidence), ..self }
    }

    fn but(self, confidence: Confidence, caveat: &str) -> Self {
        Self { why: format!("{} {caveat}", self.why), ..self.at_most(confidence) }
    }
}

pub(super) fn of(view: PhaseView) -> LimitVerdict {
    let least_ns = if view.is_sampled { SHORTEST_OCCURRENCE_NS } else { SHORTEST_NS };
    if let Some(each_ns) = view.interleaved_ns.filter(|&ns| ns < least_ns) {
        let (count, each) = (number(view.count), duration(each_ns));
        return too_short(format!(
            "It came {count} times for {each} each, too briefly for counters to tell it from what \
             came between."
        ));
    }
    let ranks = view.ranks();
    let verdict = if ranks.len() > 1 { ranks::combine(view, &ranks) } else { alone(view) };
    match view.rank.filter(|&rank| !view.topology.has_processes(rank)) {
        _ if verdict.limit == PhaseLimit::TooShort => verdict,
        Some(rank) => verdict.but(
            Confidence::Low,
            &format!("No process is known as rank {rank}, so this is of all that have no rank."),
        ),
        None if !view.is_sampled
            && view.interleaved_ns.is_some_and(|ns| ns < UNMIXED_OCCURRENCE_NS) =>
        {
            verdict
                .but(Confidence::Low, "Its figures are mixed with those of the phases around it.")
        }
        None if !view.topology.ebpf => verdict.at_most(Confidence::Medium),
        None => verdict,
    }
}

fn too_short(why: String) -> LimitVerdict {
    LimitVerdict::new(PhaseLimit::TooShort, Confidence::Low, why)
}

/// For one rank, or a job that has no more than one.
fn alone(view: PhaseView) -> LimitVerdict {
    let (cpu, gpu, storage) =
        (CpuEvidence::of(view), GpuEvidence::of(view), StorageEvidence::of(view));
    // Whatever else the host waits for, it keeps such a GPU fed.
    let saturated = gpu.saturated(&cpu);
    let starved = storage.verdict(&cpu).filter(|_| saturated.is_none());
    if view.duration_ns < SHORTEST_NS {
        let why = format!("It lasted {}, and a verdict takes 1 s.", duration(view.duration_ns));
        return starved
            .map_or_else(|| too_short(why), |verdict| verdict.at_most(Confidence::Medium));
    }
    let on_host = |verdict| gpu.qualify(verdict);
    (starved.or_else(|| gpu.throttled()))
        .or_else(|| gpu.imbalance())
        .or(saturated)
        .or_else(|| cpu.contention().map(on_host))
        .or_else(|| gpu.partly_busy(&cpu))
        .or_else(|| cpu.busy().map(on_host))
        .or_else(|| storage.in_flight())
        .or_else(|| gpu.lightly_used(&cpu))
        .unwrap_or_else(|| on_host(idle(view, &cpu)))
}

fn idle(view: PhaseView, cpu: &CpuEvidence) -> LimitVerdict {
    if !view.topology.measures(Quantity::UserTime) {
        return LimitVerdict::new(
            PhaseLimit::Unknown,
            Confidence::Low,
            "Its CPU time was not measured.".into(),
        );
    }
    let blocked = view.share(Quantity::CollectiveTime).min(1.0);
    let cause = match blocked >= cpu::NOTABLE {
        true => format!("was blocked in collectives {} of the time", percent(blocked)),
        false => "mostly slept, with no notable wait for a disk or a GPU".into(),
    };
    let confidence = if cpu.computing < cpu::NOTABLE { Confidence::High } else { Confidence::Low };
    LimitVerdict::new(
        PhaseLimit::Idle,
        confidence,
        format!("It used {} and {cause}.", cores(cpu.computing)),
    )
}

fn cores(cores: f64) -> String {
    if cores < 0.995 {
        format!("{} of a core", percent(cores))
    } else {
        format!("{cores:.1} cores")
    }
}

/// High from `clear` upwards, and else medium.
fn sure_from(clear: f64, value: f64) -> Confidence {
    if value >= clear { Confidence::High } else { Confidence::Medium }
}
