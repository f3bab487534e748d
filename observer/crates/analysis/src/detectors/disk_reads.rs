//! `disk_reads`: a model that is read from storage during inference.

use observer_model::units::{bytes, count, duration};

use super::input::DetectorInput;
use crate::summary::{
    Confidence, FaultFile, Finding, FindingKind, PhaseLimit, PhaseSummary, Severity,
};

/// Smaller reads are a library's code or a template, read on first use.
const INFERENCE_READ_BYTES: u64 = 16 << 20;
/// This many faults count too, as for a model that is read page by page without readahead.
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

/// At most one finding, for the phase of inference that reads the most.
pub(super) fn detect(input: &DetectorInput) -> Vec<Finding> {
    let phases = input.summary.phases.iter().flatten().filter(|phase| is_inference(phase));
    let reading = phases.max_by_key(|phase| phase.disk.map_or(0, |disk| disk.read_bytes));
    Vec::from_iter(reading.and_then(disk_reads))
}

fn top_file(phase: &PhaseSummary) -> Option<&FaultFile> {
    phase.fault_files.as_ref()?.first()
}

fn is_named_inference(phase: &PhaseSummary) -> bool {
    let name = phase.name.to_lowercase();
    name.split(|letter: char| !letter.is_alphabetic()).any(|word| INFERENCE_WORDS.contains(&word))
}

fn is_inference(phase: &PhaseSummary) -> bool {
    let maps_a_model = top_file(phase).is_some_and(|file| file.path.ends_with(MODEL_SUFFIX));
    is_named_inference(phase) || (maps_a_model && phase.limit == PhaseLimit::Ram)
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
        format!("{} read {} from storage during inference", phase.title(), bytes(read_bytes));
    let file =
        top_file(phase).map(|file| format!(", most of them in {}", file.path)).unwrap_or_default();
    let (took, span) = (duration(phase.duration_ns), (phase.start_ns, phase.end_ns));
    let confidence = if is_named_inference(phase) { Confidence::High } else { Confidence::Medium };
    let finding = Finding::new(FindingKind::DiskReads, severity, confidence, title)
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
