//! The steps, tokens and figures that the job reports.

use std::collections::BTreeMap;
use std::sync::Arc;

use observer_model::Progress;

use super::{CumulativeCounters, POLL_NS};
use crate::numbers::total;
use crate::state::phases::change::{ChangeKind, ChangeQueue, ChangeScope, TimeSpan};
use crate::state::phases::rank_group::{RankGroup, RankGroups};
use crate::state::phases::tally::{Quantity, TallySubject};

/// So a percentile is good to 4%.
const BINS_PER_DOUBLING: f64 = 16.0;
/// Of one rank.
const FIGURES: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct ProgressMeters(BTreeMap<RankGroup, ProgressMeter>);

#[derive(Clone, Debug, Default)]
struct ProgressMeter {
    at_ns: u64,
    counters: CumulativeCounters,
    figures: BTreeMap<Arc<str>, Option<f64>>,
}

impl ProgressMeters {
    /// A report comes before each boundary, so all of it belongs to the marked phases that are `open`.
    pub fn push(
        &mut self,
        queue: &mut ChangeQueue,
        [began_ns, at_ns]: [u64; 2],
        progress: &Progress,
        open: Option<TimeSpan>,
    ) {
        let group = queue.topology.group(progress.rank);
        let reporter = self.0.entry(group).or_default();
        if at_ns < reporter.at_ns || (progress.rank.is_some() && group == RankGroup::UNRANKED) {
            return;
        }
        let scope = if progress.rank.is_some() {
            group.into()
        } else {
            ChangeScope::Lanes(RankGroups::ALL)
        };
        let took_ns = total(progress.step_ns.iter().copied());
        let before_ns = std::mem::replace(&mut reporter.at_ns, at_ns).max(began_ns);
        let span = open.unwrap_or_else(|| TimeSpan::polled(before_ns, at_ns, POLL_NS, took_ns));
        let steps = reporter.counters.step(Quantity::Steps, progress.steps);
        let tokens = reporter.counters.step(Quantity::Tokens, progress.tokens);
        queue.sums(scope, span, TallySubject::Lane(group), [steps, tokens]);

        let weight = steps.1.unwrap_or(0.0) / progress.step_ns.len() as f64;
        let mut bins = BTreeMap::<_, f64>::new();
        for ns in progress.step_ns.iter().filter(|_| weight > 0.0).map(|&ns| ns as f64) {
            let bin = TallySubject::StepBin(group, (ns.log2() * BINS_PER_DOUBLING) as u16);
            *bins.entry((bin, Quantity::Count)).or_default() += weight;
            *bins.entry((bin, Quantity::Time)).or_default() += weight * ns;
        }
        if !bins.is_empty() {
            queue.put(scope, span, ChangeKind::Sums(bins.into_iter().collect()));
        }

        // An unchanged figure may be left over from an earlier phase.
        let finite = progress.figures.iter().map(|(name, &value)| (name, Some(value)));
        for (name, value) in
            finite.chain(progress.not_finite.iter().map(|name| (name, None))).take(FIGURES)
        {
            let name = queue.topology.name(name);
            if (reporter.figures.len() < FIGURES || reporter.figures.contains_key(&name))
                && reporter.figures.insert(name.clone(), value) != Some(value)
            {
                queue.put(scope, span, ChangeKind::Value((group, name), value));
            }
        }
    }
}
