//! What the session could not see: gaps, unhealthy sources and losses.

use observer_model::{Gap, Health, HealthState, Loss};

use crate::bounded::{TopMap, names_of_cut};
use crate::summary::{Coverage, GapSummary, SourceSummary};

/// Enough for a source that fails every few hours for a month.
const GAPS: usize = 256;
/// Several times as many as there are.
const SOURCES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct CoverageState {
    /// Those that name no process. A process keeps its own, so that they go when it does.
    pub gaps: GapList<GAPS>,
    pub loss: Loss,
    sources: TopMap<String, SourceSummary, SOURCES>,
}

impl CoverageState {
    pub fn health(&mut self, health: &Health) {
        let Health { source: name, state, detail } = health.clone();
        let earlier = self.sources.take(&name).and_then(|source| source.last_problem);
        let healthy = state == HealthState::Healthy;
        let last_problem =
            if healthy { earlier } else { detail.or_else(|| Some("no cause given".into())) };
        self.sources.put(
            name.clone(),
            u64::from(!healthy),
            SourceSummary { name, state, last_problem },
        );
    }

    pub fn lacks(&self, name: &str) -> bool {
        let is_out = |state| matches!(state, HealthState::Unsupported | HealthState::Failed);
        self.sources.values().any(|source| source.name == name && is_out(source.state))
    }

    pub fn summary<'a>(
        &'a self,
        ebpf: bool,
        last_ns: u64,
        process_gaps: impl Iterator<Item = &'a Gap>,
    ) -> Coverage {
        let close = |gap: &Gap| GapSummary {
            signal: gap.signal.clone(),
            pid: gap.pid,
            start_ns: gap.start_ns,
            end_ns: gap.end_ns.unwrap_or(last_ns).max(gap.start_ns),
            reason: gap.reason.clone(),
        };
        let mut gaps: Vec<_> = self.gaps.iter().chain(process_gaps).map(close).collect();
        gaps.sort_by(|a, b| (a.start_ns, a.pid, &a.signal).cmp(&(b.start_ns, b.pid, &b.signal)));
        Coverage {
            ebpf,
            lost_events: self.loss.lost_events,
            dropped_records: self.loss.dropped_records,
            loss_causes: self.loss.causes.clone(),
            gaps,
            sources: self.sources.values().cloned().collect(),
            truncated: names_of_cut([("sources", self.sources.is_cut())]).collect(),
        }
    }
}

/// The longest gaps of one process, or of the session, by signal, start and reason.
#[derive(Debug, Default)]
pub(crate) struct GapList<const LIMIT: usize>(TopMap<(String, u64, String), Gap, LIMIT>);

impl<const LIMIT: usize> GapList<LIMIT> {
    pub fn push(&mut self, gap: &Gap) {
        let key = (gap.signal.clone(), gap.start_ns, gap.reason.clone());
        match gap.end_ns.unwrap_or(u64::MAX).saturating_sub(gap.start_ns) {
            0 => drop(self.0.take(&key)),
            // The summary's zeros rest on there being no gap in GPU calls, so those go last,
            // with the journal's, which decide its status.
            _ if hides_gpu_calls(gap) || gap.signal == Gap::JOURNAL => {
                self.0.put(key, u64::MAX, gap.clone())
            }
            length_ns => self.0.put(key, length_ns, gap.clone()),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Gap> {
        self.0.values()
    }

    pub fn hide_gpu_calls(&self) -> bool {
        self.iter().any(hides_gpu_calls)
    }

    pub fn is_cut(&self) -> bool {
        self.0.is_cut()
    }
}

fn hides_gpu_calls(gap: &Gap) -> bool {
    matches!(gap.signal.as_str(), "cuda" | "hip")
}
