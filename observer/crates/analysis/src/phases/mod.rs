//! The job's phases, and what limits each.
//!
//! The meters turn cumulative records into changes over spans of time. The ledger shares each
//! change among the phases that overlap it: the marked ones, or else the stretches of a history
//! from which phases are inferred. A phase is then a tally, and its verdict is read from that.

mod change;
mod clock;
mod describe;
mod entry;
mod findings;
mod history;
mod infer;
mod ledger;
mod marked;
mod meters;
mod steps;
mod tally;
mod verdict;
mod view;
mod world;

#[cfg(test)]
mod tests;

use observer_model::{Body, EndReason, Record, SECOND_NS};

use self::change::ChangeQueue;
pub use self::entry::*;
use self::history::SliceHistory;
use self::ledger::PhaseTotals;
use self::meters::Meters;
pub use self::verdict::PhaseLimit;
use self::view::PhaseView;
use super::{Finding, Summary};

/// Changes wait this long for the markers that tell whose they are, and for the driver to say who
/// is on a GPU.
const DELAY_NS: u64 = 2 * SECOND_NS;
/// In a flood of allocations they wait less.
const PENDING: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct PhaseState {
    meters: Meters,
    sink: ChangeQueue,
    ledger: PhaseTotals,
    now_ns: u64,
}

impl PhaseState {
    pub fn push(&mut self, record: &Record) {
        self.now_ns = self.now_ns.max(record.timestamp_ns);
        match &record.body {
            Body::Phase(phase) => {
                self.ledger.marked.push(record.timestamp_ns, phase);
                self.ledger.history = SliceHistory::default();
                self.ledger.start_ns.get_or_insert(record.timestamp_ns);
            }
            Body::Gap(gap)
                if gap.hides_everything()
                    && (gap.signal != "journal"
                        || self.ledger.start_ns.is_some_and(|it| it < gap.start_ns)) =>
            {
                self.sink.unseen = gap.start_ns..gap.end_ns.unwrap_or(u64::MAX);
            }
            // The totals before it are of a time that cannot be told apart.
            Body::Gap(gap) if gap.signal == "journal" => {
                self.book(u64::MAX, false);
                self.ledger.restart(self.now_ns);
            }
            body if body.is_detail() && !self.ledger.is_marked() => return,
            _ => self.meters.push(&mut self.sink, record, &self.ledger.marked),
        }
        self.ledger.start_ns = self.ledger.start_ns.or(self.meters.family.began_ns);
        self.book(self.now_ns.saturating_sub(DELAY_NS), false);
    }

    fn book(&mut self, until_ns: u64, is_ending: bool) {
        let ChangeQueue { pending, world, .. } = &mut self.sink;
        loop {
            let is_full = pending.len() > PENDING;
            let Some(change) = pending.pop_front_if(|it| is_full || it.span.to_ns <= until_ns)
            else {
                return;
            };
            self.ledger.book(world, change, is_ending);
        }
    }

    /// `None` when no process was seen.
    pub fn summary(&self, summary: &Summary) -> Option<Vec<PhaseSummary>> {
        let start_ns = self.ledger.start_ns?;
        let has_exited = summary.session.end_reason == Some(EndReason::Exited);
        let end_ns = self.meters.family.ended_ns().unwrap_or(self.now_ns).max(start_ns);
        let mut all = self.clone();
        all.meters.finish(&mut all.sink, end_ns);
        all.book(u64::MAX, has_exited);
        all.ledger.finish(&all.sink.world, end_ns);

        let (world, family) = (&all.sink.world, &all.meters.family);
        let mut phases = match all.ledger.is_marked() {
            true => all.marked(None, 0, end_ns),
            // Memory alone does not tell phases apart.
            false if summary.session.collector.is_some() => return None,
            false => {
                let saw_birth = family.saw_birth && family.began_ns == Some(start_ns);
                let life = infer::JobLifetime { end_ns, saw_birth, has_exited };
                let inferred = infer::phases(&all.ledger.history, world, life);
                let describe = |(name, it): (&str, history::TimeSlice)| {
                    let view =
                        PhaseView::whole(world, &it.tally, it.to_ns.saturating_sub(it.from_ns));
                    PhaseSummary {
                        inferred: true,
                        ..describe::phase(&view, name, [it.from_ns, it.to_ns])
                    }
                };
                inferred.into_iter().map(describe).collect()
            }
        };
        let cut = super::bounded::names_of_cut([
            ("phases", all.ledger.marked.is_cut()),
            ("occurrences", summary.coverage.loss_causes.contains_key("phases_dropped")),
            ("ranks", world.ranks_are_cut),
            ("processes", family.is_cut),
        ]);
        let cut: Vec<_> = cut.collect();
        phases.iter_mut().for_each(|phase| phase.truncated.extend(&cut));
        Some(phases)
    }

    /// The entries directly in `parent` by their start, each followed by those in it.
    fn marked(&self, parent: Option<usize>, depth: u32, end_ns: u64) -> Vec<PhaseSummary> {
        let entries = &self.ledger.marked.entries;
        let mut inside: Vec<_> =
            entries.iter().enumerate().filter(|it| it.1.parent == parent).collect();
        inside.sort_by_key(|(_, entry)| entry.watch.first_ns());
        let mut phases = Vec::new();
        for (place, entry) in inside {
            let (watch, first_ns) = (&entry.watch, entry.watch.first_ns());
            let last_ns = watch.last_ns().max(if watch.is_running() { end_ns } else { 0 });
            let view = PhaseView::whole(&self.sink.world, &entry.tally, watch.reading(last_ns))
                .of_rank(entry.rank)
                .recurring(entry, last_ns - first_ns);
            phases.push(PhaseSummary {
                parent: parent.map(|place| entries[place].name.clone()),
                depth,
                ..describe::phase(&view, &entry.name, [first_ns, last_ns])
            });
            phases.extend(self.marked(Some(place), depth + 1, end_ns));
        }
        phases
    }

    pub fn findings(&self, summary: &Summary) -> Vec<Finding> {
        findings::of(summary.phases.as_deref().unwrap_or_default())
    }
}
