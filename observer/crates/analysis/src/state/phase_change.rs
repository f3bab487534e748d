//! What the steps tell the phases of a job that marks none.

use observer_model::SECOND_NS;

/// A change is known this long after it happened: stack samples come in records of up to 8 s.
pub(super) const JOIN_DELAY_NS: u64 = 10 * SECOND_NS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum InferredPhase {
    #[default]
    StartUp,
    Compilation,
    Training,
    Evaluation,
    Checkpoint,
    /// Regular work that is not known to train, or all of a job that shows no evidence.
    Steady,
    /// A long time without steps.
    Pause,
    /// A short pause that ends with the job's exit.
    Shutdown,
}

impl InferredPhase {
    pub fn name(self) -> &'static str {
        match self {
            Self::StartUp => "start-up",
            Self::Compilation => "compilation",
            Self::Training => "training",
            Self::Evaluation => "evaluation",
            Self::Checkpoint => "checkpoint",
            Self::Steady => "steady",
            Self::Pause => "no steps",
            Self::Shutdown => "shutdown",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PhaseChange {
    pub at_ns: u64,
    pub phase: InferredPhase,
    /// Whether the process was seen to import modules before its work began.
    pub saw_start: bool,
}
