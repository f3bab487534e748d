//! The phases of a job that marks none, from the changes that its steps and stacks show.

use observer_model::{Phase, SECOND_NS};

use super::marked::{MarkedPhase, MarkedPhases};
use crate::state::phase_change::{InferredPhase, PhaseChange};
use crate::summary::JobSteps;

/// Counters come once a second, so a shorter start-up cannot be told from its neighbour.
const SHORTEST_NS: u64 = SECOND_NS;
/// A job that goes on for longer after its last step is doing something else.
const LONGEST_SHUTDOWN_NS: u64 = 10 * SECOND_NS;
/// Occurrences that are kept for charts. Past twice this many, the longest stay.
const SPANS: usize = 256;

#[derive(Clone, Debug, Default)]
pub(super) struct InferredPhases {
    pub phases: MarkedPhases,
    open: Option<Phase>,
    /// The first phase has no evidence of its own, and is named by what follows it.
    is_first_named: bool,
    spans: Vec<(String, u64, u64)>,
}

impl InferredPhases {
    /// Opens the first phase, unless that was done.
    pub fn begin(&mut self, start_ns: u64) {
        if self.open.is_none() {
            self.open(InferredPhase::Steady, start_ns);
        }
    }

    fn open(&mut self, phase: InferredPhase, start_ns: u64) {
        let id = self.open.as_ref().map_or(0, |before| before.id + 1);
        let phase = Phase { id, name: phase.name().into(), start_ns, ..Phase::default() };
        self.phases.push(start_ns, &phase);
        self.open = Some(phase);
    }

    /// `saw_birth` says that the job was observed from its first moment.
    pub fn change(&mut self, change: PhaseChange, saw_birth: bool) {
        let Some(open) = &self.open else { return };
        let at_ns = change.at_ns.max(open.start_ns);
        if !std::mem::replace(&mut self.is_first_named, true) {
            let has_started =
                (saw_birth || change.saw_start) && at_ns - open.start_ns >= SHORTEST_NS;
            self.rename_open(if has_started { InferredPhase::StartUp } else { change.phase });
        }
        let Some(open) = self.open.clone().filter(|open| open.name != change.phase.name()) else {
            return;
        };
        self.phases.push(at_ns, &Phase { end_ns: Some(at_ns), ..open.clone() });
        self.spans.push((open.name, open.start_ns, at_ns));
        if self.spans.len() > 2 * SPANS {
            self.spans.sort_by_key(|&(_, start_ns, end_ns)| std::cmp::Reverse(end_ns - start_ns));
            self.spans.truncate(SPANS);
        }
        self.open(change.phase, at_ns);
    }

    fn entry(&mut self, name: &str) -> Option<&mut MarkedPhase> {
        self.phases.entries.iter_mut().find(|entry| entry.name == name)
    }

    /// With its earlier occurrences.
    fn rename_open(&mut self, phase: InferredPhase) {
        let Some(open) = &mut self.open else { return };
        let old = std::mem::replace(&mut open.name, phase.name().into());
        let entries = self.phases.entries.iter_mut().map(|entry| &mut entry.name);
        for name in entries
            .chain(self.spans.iter_mut().map(|span| &mut span.0))
            .filter(|name| **name == old)
        {
            *name = phase.name().into();
        }
    }

    pub fn finish(&mut self, end_ns: u64, has_exited: bool, steps: Option<&JobSteps>) {
        let pause = self.entry(InferredPhase::Pause.name()).map(|entry| &entry.stopwatch);
        if has_exited
            && pause.is_some_and(|pause| {
                pause.is_running() && pause.reading(end_ns) < LONGEST_SHUTDOWN_NS
            })
        {
            self.rename_open(InferredPhase::Shutdown);
        }
        self.spans.extend(
            self.open.take().map(|open| (open.name, open.start_ns, end_ns.max(open.start_ns))),
        );
        // Samples can cut one of these in two, and miss a brief one.
        for (phase, count) in [
            (InferredPhase::Evaluation, steps.and_then(|steps| steps.evaluations)),
            (InferredPhase::Checkpoint, steps.and_then(|steps| steps.checkpoints)),
        ] {
            if let Some((entry, count)) = self.entry(phase.name()).zip(count) {
                entry.count = count.max(1);
            }
        }
    }

    pub fn spans_of(&self, name: &str) -> Vec<(u64, u64)> {
        self.spans.iter().filter(|span| span.0 == name).map(|span| (span.1, span.2)).collect()
    }
}
