//! `disk_reads` and `pageable_copies`: data that takes a slow way.

use observer_model::units::{bytes, count, duration, percent};

use super::{PhaseLimit, PhaseSummary};
use crate::{Confidence, Finding, Severity};

/// Less is a library's code or a template, read on first use.
const INFERENCE_READ_BYTES: u64 = 16 << 20;
/// As for a model that is read page by page, without readahead.
const INFERENCE_FAULTS: u64 = 1024;
/// Words that make a phase one of inference.
const INFERENCE_WORDS: [&str; 9] = [
    "decode",
    "decoding",
    "prefill",
    "infer",
    "inference",
    "generate",
    "generation",
    "serve",
    "serving",
];
/// Weights that are mapped for as long as they are used.
const MODEL_SUFFIX: &str = ".gguf";
/// Pinning would save a few tens of milliseconds on this much.
const PAGEABLE_BYTES: u64 = 256 << 20;

/// Each kind once, for the phase in which it is largest.
pub(super) fn of(phases: &[PhaseSummary]) -> Vec<Finding> {
    let read_bytes = |phase: &&PhaseSummary| phase.disk.map_or(0, |disk| disk.read_bytes);
    let reading = phases.iter().filter(|it| is_inference(it)).max_by_key(read_bytes);
    let copying = phases.iter().max_by_key(|it| it.copies.and_then(|copies| copies.pageable_bytes));
    reading.and_then(disk_reads).into_iter().chain(copying.and_then(pageable_copies)).collect()
}

fn top_file(phase: &PhaseSummary) -> Option<&crate::summary::FaultFile> {
    phase.fault_files.as_ref()?.first()
}

fn is_named_inference(phase: &PhaseSummary) -> bool {
    let name = phase.name.to_lowercase();
    name.split(|c: char| !c.is_alphabetic()).any(|word| INFERENCE_WORDS.contains(&word))
}

fn is_inference(phase: &PhaseSummary) -> bool {
    let maps_a_model = top_file(phase).is_some_and(|file| file.path.ends_with(MODEL_SUFFIX));
    is_named_inference(phase) || (maps_a_model && phase.limit == PhaseLimit::Ram)
}

fn title_of(phase: &PhaseSummary) -> String {
    let rank = phase.rank.map(|rank| format!(" of rank {rank}")).unwrap_or_default();
    format!("phase {}{rank}", phase.name)
}

fn disk_reads(phase: &PhaseSummary) -> Option<Finding> {
    let (read_bytes, faults) = (phase.disk?.read_bytes, phase.major_faults.unwrap_or(0));
    if read_bytes < INFERENCE_READ_BYTES && faults < INFERENCE_FAULTS {
        return None;
    }
    let (severity, effect, next_step) = match phase.limit {
        PhaseLimit::Ram => (
            Severity::Warning,
            "It reads the same data again for lack of memory, and that is what limits it.",
            "Give the job more memory than the model takes, or use a smaller model.",
        ),
        PhaseLimit::Disk(_) => (
            Severity::Warning,
            "That is what limits it.",
            "Read the weights in before the first request, or keep them on a faster disk.",
        ),
        _ => (
            Severity::Info,
            "Something else limits it, but each read holds up a request.",
            "If these are weights, read them in before the first request.",
        ),
    };
    let title =
        format!("{} read {} from storage during inference", title_of(phase), bytes(read_bytes));
    let file =
        top_file(phase).map(|it| format!(", most of them in {}", it.path)).unwrap_or_default();
    let (took, span) = (duration(phase.duration_ns), (phase.start_ns, phase.end_ns));
    let confidence = if is_named_inference(phase) { Confidence::High } else { Confidence::Medium };
    let finding = Finding::new("disk_reads", severity, confidence, title)
        .say(format!(
            "In {took} it read {} and took {}{file}.",
            bytes(read_bytes),
            count(faults, "major fault")
        ))
        .say(effect)
        .next_step(next_step)
        .evidence("process_sample", span, format!("{} read", bytes(read_bytes)));
    Some(
        finding
            .metric("read_bytes", read_bytes)
            .metric("major_faults", faults)
            .metric("rank", phase.rank),
    )
}

fn pageable_copies(phase: &PhaseSummary) -> Option<Finding> {
    let pageable_bytes = phase.copies?.pageable_bytes.filter(|&it| it >= PAGEABLE_BYTES)?;
    let (amount, copy_ns) = (bytes(pageable_bytes), phase.calls.and_then(|it| it.copy_ns));
    let cost = copy_ns.map(|ns| {
        let share = percent(ns as f64 / phase.duration_ns.max(1) as f64);
        format!("The host spent {} in copies, {share} of the phase.", duration(ns))
    });
    let title = format!("{} copied {amount} through pageable memory", title_of(phase));
    let finding = Finding::new("pageable_copies", Severity::Info, Confidence::High, title)
        .say(format!(
            "{amount} went between host and GPU in large copies whose host side is not page-locked. \
             The driver stages those in a buffer of its own, and the thread waits meanwhile."
        ))
        .say(cost.unwrap_or_default())
        .next_step("If the copies recur, pin their buffers: pin_memory=True, or cudaHostAlloc.")
        .evidence("calls", (phase.start_ns, phase.end_ns), format!("{amount} pageable"));
    Some(
        finding
            .metric("pageable_bytes", pageable_bytes)
            .metric("copy_ns", copy_ns)
            .metric("rank", phase.rank),
    )
}
