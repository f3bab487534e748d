//! The steps, tokens and figures that the job reports.

use std::collections::BTreeMap;
use std::sync::Arc;

use observer_model::Progress;

use super::{Counters, POLL_NS};
use crate::phases::change::{Audience, Sink, Span, What};
use crate::phases::tally::{Figure, Subject};
use crate::phases::world::{Lane, Lanes};
use crate::total;

/// So a percentile is good to 4%.
const BINS_PER_DOUBLING: f64 = 16.0;
/// Of one rank.
const FIGURES: usize = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Reports(BTreeMap<Lane, Reporter>);

#[derive(Clone, Debug, Default)]
struct Reporter {
    at_ns: u64,
    counters: Counters,
    figures: BTreeMap<Arc<str>, Option<f64>>,
}

impl Reports {
    /// A report comes before each boundary, so all of it belongs to the marked phases that are `open`.
    pub fn push(
        &mut self,
        sink: &mut Sink,
        [began_ns, at_ns]: [u64; 2],
        progress: &Progress,
        open: Option<Span>,
    ) {
        let lane = sink.world.lane(progress.rank);
        let reporter = self.0.entry(lane).or_default();
        if at_ns < reporter.at_ns || (progress.rank.is_some() && lane == Lane::UNRANKED) {
            return;
        }
        let audience =
            if progress.rank.is_some() { lane.into() } else { Audience::Lanes(Lanes::ALL) };
        let took_ns = total(progress.step_ns.iter().copied());
        let before_ns = std::mem::replace(&mut reporter.at_ns, at_ns).max(began_ns);
        let span = open.unwrap_or_else(|| Span::polled(before_ns, at_ns, POLL_NS, took_ns));
        let steps = reporter.counters.step(Figure::Steps, progress.steps);
        let tokens = reporter.counters.step(Figure::Tokens, progress.tokens);
        sink.sums(audience, span, Subject::Lane(lane), [steps, tokens]);

        let weight = steps.1.unwrap_or(0.0) / progress.step_ns.len() as f64;
        let mut bins = BTreeMap::<_, f64>::new();
        for ns in progress.step_ns.iter().filter(|_| weight > 0.0).map(|&ns| ns as f64) {
            let bin = Subject::StepBin(lane, (ns.log2() * BINS_PER_DOUBLING) as u16);
            *bins.entry((bin, Figure::Count)).or_default() += weight;
            *bins.entry((bin, Figure::Time)).or_default() += weight * ns;
        }
        if !bins.is_empty() {
            sink.put(audience, span, What::Sums(bins.into_iter().collect()));
        }

        // An unchanged figure may be left over from an earlier phase.
        let finite = progress.figures.iter().map(|(name, &value)| (name, Some(value)));
        for (name, value) in
            finite.chain(progress.not_finite.iter().map(|it| (it, None))).take(FIGURES)
        {
            let name = sink.world.name(name);
            if (reporter.figures.len() < FIGURES || reporter.figures.contains_key(&name))
                && reporter.figures.insert(name.clone(), value) != Some(value)
            {
                sink.put(audience, span, What::Value((lane, name), value));
            }
        }
    }
}
