//! The job's phases, and what limits each.
//!
//! The meters turn cumulative records into changes over spans of time. `totals` shares each
//! change among the phases that overlap it: the marked ones, or else the time slices from which
//! phases are inferred. A phase is then a tally, and its verdict is read from that.

mod change;
mod describe;
mod infer;
mod marked;
mod meters;
mod rank_group;
mod slices;
mod steps;
mod stopwatch;
mod tally;
#[cfg(test)]
mod tests;
mod topology;
mod totals;
mod verdict;
mod view;

use observer_model::{Body, EndReason, Record, SECOND_NS};

use self::change::ChangeQueue;
use self::meters::SessionMeters;
use self::slices::{SliceHistory, TimeSlice};
use self::totals::PhaseTotals;
use self::view::PhaseView;
use super::table::per_process::Attribution;
use crate::bounded::names_of_cut;
use crate::summary::{PhaseSummary, Summary};

/// Changes wait this long for the markers that tell whose they are, and for the driver to say who
/// is on a GPU.
const DELAY_NS: u64 = 2 * SECOND_NS;
/// In a flood of allocations they wait less.
const PENDING: usize = 4096;

#[derive(Clone, Debug, Default)]
pub(crate) struct PhaseState {
    meters: SessionMeters,
    queue: ChangeQueue,
    totals: PhaseTotals,
    now_ns: u64,
}

impl PhaseState {
    pub fn push(&mut self, record: &Record, attribution: &Attribution) {
        self.now_ns = self.now_ns.max(record.timestamp_ns);
        match &record.body {
            Body::Phase(phase) => {
                self.totals.marked.push(record.timestamp_ns, phase);
                self.totals.history = SliceHistory::default();
                self.totals.start_ns.get_or_insert(record.timestamp_ns);
            }
            Body::Gap(gap)
                if gap.hides_everything()
                    && (gap.signal != "journal"
                        || self
                            .totals
                            .start_ns
                            .is_some_and(|start_ns| start_ns < gap.start_ns)) =>
            {
                self.queue.unseen = gap.start_ns..gap.end_ns.unwrap_or(u64::MAX);
            }
            // The totals before it are of a time that cannot be told apart.
            Body::Gap(gap) if gap.signal == "journal" => {
                self.apply(u64::MAX, false);
                self.totals.restart(self.now_ns);
            }
            body if body.is_detail() && !self.totals.is_marked() => return,
            _ => self.meters.push(&mut self.queue, record, attribution, &self.totals.marked),
        }
        self.meters.processes.remove_departed(&mut self.queue, record, attribution);
        self.totals.start_ns = self.totals.start_ns.or(self.meters.processes.began_ns);
        self.apply(self.now_ns.saturating_sub(DELAY_NS), false);
    }

    fn apply(&mut self, until_ns: u64, is_ending: bool) {
        let ChangeQueue { pending, topology, .. } = &mut self.queue;
        loop {
            let is_full = pending.len() > PENDING;
            let Some(change) =
                pending.pop_front_if(|change| is_full || change.span.to_ns <= until_ns)
            else {
                return;
            };
            self.totals.apply(topology, change, is_ending);
        }
    }

    /// `None` when no process was seen.
    pub fn summary(&self, summary: &Summary) -> Option<Vec<PhaseSummary>> {
        let start_ns = self.totals.start_ns?;
        let has_exited = summary.session.end_reason == Some(EndReason::Exited);
        let end_ns = self.meters.processes.ended_ns().unwrap_or(self.now_ns).max(start_ns);
        let mut all = self.clone();
        all.meters.finish(&mut all.queue, end_ns);
        all.apply(u64::MAX, has_exited);
        all.totals.finish(&all.queue.topology, end_ns);

        let (topology, processes) = (&all.queue.topology, &all.meters.processes);
        let mut phases = match all.totals.is_marked() {
            true => all.marked(None, 0, end_ns),
            // Memory alone does not tell phases apart.
            false if summary.session.collector.is_some() => return None,
            false => {
                let saw_birth = processes.saw_birth && processes.began_ns == Some(start_ns);
                let life = infer::JobLifetime { end_ns, saw_birth, has_exited };
                let inferred = infer::phases(&all.totals.history, topology, life);
                let describe = |(name, slice): (&str, TimeSlice)| {
                    let view = PhaseView::whole(
                        topology,
                        &slice.tally,
                        slice.to_ns.saturating_sub(slice.from_ns),
                    );
                    PhaseSummary {
                        inferred: true,
                        ..describe::phase(&view, name, [slice.from_ns, slice.to_ns])
                    }
                };
                inferred.into_iter().map(describe).collect()
            }
        };
        let cut = names_of_cut([
            ("phases", all.totals.marked.is_cut()),
            ("occurrences", summary.coverage.loss_causes.contains_key("phases_dropped")),
            ("ranks", topology.ranks_are_cut),
            ("processes", summary.other_processes.unfinished > 0),
        ]);
        let cut: Vec<_> = cut.collect();
        for phase in &mut phases {
            phase.truncated.extend(&cut);
        }
        Some(phases)
    }

    /// The entries directly in `parent` by their start, each followed by those in it.
    fn marked(&self, parent: Option<usize>, depth: u32, end_ns: u64) -> Vec<PhaseSummary> {
        let entries = &self.totals.marked.entries;
        let mut inside: Vec<_> =
            entries.iter().enumerate().filter(|phase| phase.1.parent == parent).collect();
        inside.sort_by_key(|(_, entry)| entry.stopwatch.first_ns());
        let mut phases = Vec::new();
        for (place, entry) in inside {
            let (stopwatch, first_ns) = (&entry.stopwatch, entry.stopwatch.first_ns());
            let last_ns = stopwatch.last_ns().max(if stopwatch.is_running() { end_ns } else { 0 });
            let view =
                PhaseView::whole(&self.queue.topology, &entry.tally, stopwatch.reading(last_ns))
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
}
