//! What was marked and could not be kept: how much of it, and the first examples.

use std::collections::BTreeMap;

use observer_model::secrets::redact;
use observer_model::{Health, HealthState};

/// The examples share one line of the summary.
const MAX_EXAMPLES: usize = 3;
/// Enough to find the statement that wrote the line.
const EXCERPT_CHARS: usize = 48;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LossCause {
    Malformed,
    OverLimit,
    Unmatched,
    Mistimed,
    TooManyPhases,
    Flood,
    MatchesLost,
    OutputLost,
    Unreadable,
}

impl LossCause {
    pub fn error(self, what: impl Into<String>) -> MarkerError {
        MarkerError { cause: self, what: what.into() }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Malformed => "markers_malformed",
            Self::OverLimit => "markers_over_limit",
            Self::Unmatched => "markers_unmatched",
            Self::Mistimed => "markers_mistimed",
            Self::TooManyPhases => "phases_dropped",
            Self::Flood => "marker_bytes_skipped",
            Self::MatchesLost => "output_matches_lost",
            Self::OutputLost => "output_bytes_lost",
            Self::Unreadable => "marker_files_unread",
        }
    }
}

/// What is wrong with a line.
#[derive(Debug)]
pub(super) struct MarkerError {
    pub(super) cause: LossCause,
    /// The words that follow the line in a sentence.
    pub(super) what: String,
}

#[derive(Default)]
pub(super) struct MarkerLosses {
    counts: BTreeMap<LossCause, u64>,
    examples: Vec<String>,
    has_changed: bool,
}

impl MarkerLosses {
    /// Counts a loss. Only the first of each cause is described, by `words`.
    pub fn note(&mut self, cause: LossCause, amount: u64, words: impl FnOnce() -> String) {
        if !self.counts.contains_key(&cause) && self.examples.len() < MAX_EXAMPLES {
            self.examples.push(words());
            self.has_changed = true;
        }
        let count = self.counts.entry(cause).or_default();
        *count = count.saturating_add(amount);
    }

    pub fn note_line(&mut self, line: &[u8], problem: MarkerError) {
        self.note(problem.cause, 1, || {
            let text = redact(&[String::from_utf8_lossy(line).into()]);
            let mut chars = text.trim().chars().filter(|character| !character.is_control());
            let excerpt: String = chars.by_ref().take(EXCERPT_CHARS).collect();
            let more = if chars.next().is_some() { "..." } else { "" };
            format!("the line `{excerpt}{more}` {}", problem.what)
        });
    }

    pub fn take_health(&mut self) -> Option<Health> {
        std::mem::take(&mut self.has_changed).then(|| Health {
            source: "markers".into(),
            state: HealthState::Degraded,
            detail: Some(self.examples.join("; ")),
        })
    }

    pub fn counts(&self) -> impl Iterator<Item = (String, u64)> {
        self.counts.iter().map(|(cause, &count)| (cause.name().into(), count))
    }
}
