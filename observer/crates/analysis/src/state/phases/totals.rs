//! Gives each change to the phases in which it happened, by their share of its time.

use std::collections::BTreeMap;

use super::change::{ChangeKind, ChangeScope, MemoryMove, MeteredChange, MoveCause, TimeSpan};
use super::infer::InferredPhases;
use super::marked::MarkedPhases;
use super::rank_group::RankGroups;
use super::tally::{PhaseTally, TallyKey, TallySubject};
use super::topology::Topology;

/// The tallies of the marked phases, or of the inferred ones while there are none.
#[derive(Clone, Debug, Default)]
pub(super) struct PhaseTotals {
    pub marked: MarkedPhases,
    /// Kept until the first marker.
    pub inferred: InferredPhases,
    /// When phases begin: with the first process, or after a part of the journal that is gone.
    pub start_ns: Option<u64>,
    /// What the job and each rank group hold of each layer of memory, and since when.
    levels: BTreeMap<TallyKey, (f64, u64)>,
}

impl PhaseTotals {
    pub fn is_marked(&self) -> bool {
        !self.marked.entries.is_empty()
    }

    /// `is_ending` says that the job ends within moments.
    pub fn apply(&mut self, topology: &Topology, change: MeteredChange, is_ending: bool) {
        let scope = match change.scope {
            ChangeScope::Lanes(groups) => groups,
            ChangeScope::Gpu(index) => topology.users_of(index),
        };
        let span = self.marked.sharpen(change.span);
        let mut share_out =
            |span, give: &dyn Fn(&mut PhaseTally, f64)| self.share(topology, scope, span, give);
        match change.kind {
            ChangeKind::Sums(sums) => share_out(span, &|tally, share| {
                for &(key, amount) in &sums {
                    tally.add(key, amount * share);
                }
            }),
            ChangeKind::Named(list, key, amount) => {
                share_out(span, &|tally, share| tally.add_named(list, &key, amount * share));
            }
            ChangeKind::Peak(key, level) => share_out(span, &|tally, _| tally.raise(key, level)),
            ChangeKind::Value(key, value) => {
                let moment = TimeSpan::between(span.to_ns, span.to_ns);
                share_out(moment, &|tally, _| tally.note_figure(&key, [(span.to_ns, value); 2]));
            }
            ChangeKind::Move(movement) => {
                let counts = movement.cause == MoveCause::Work
                    || (movement.cause == MoveCause::Exit && !is_ending);
                self.shift(topology, span, movement, if counts { movement.by_bytes } else { 0.0 });
            }
        }
    }

    fn shift(
        &mut self,
        topology: &Topology,
        span: TimeSpan,
        movement: MemoryMove,
        change_bytes: f64,
    ) {
        for subject in [TallySubject::Job, TallySubject::Lane(movement.group)] {
            let key = (subject, movement.layer);
            let (old, since_ns) = self.levels.get(&key).copied().unwrap_or((0.0, span.from_ns));
            self.levels.insert(key, ((old + movement.by_bytes).max(0.0), span.to_ns.max(since_ns)));
            self.hold(topology, key, old, [since_ns, span.from_ns]);
            let peak = old + movement.by_bytes.max(movement.rise_bytes).max(0.0);
            self.share(topology, groups_of_subject(subject), span, &|tally, share| {
                tally.raise(key, peak);
                tally.add(key, change_bytes * share);
            });
        }
    }

    fn hold(&mut self, topology: &Topology, key: TallyKey, level: f64, [from_ns, to_ns]: [u64; 2]) {
        if from_ns < to_ns {
            let span = TimeSpan::between(from_ns, to_ns);
            self.share(topology, groups_of_subject(key.0), span, &|tally, _| {
                tally.raise(key, level)
            });
        }
    }

    fn share(
        &mut self,
        topology: &Topology,
        scope: RankGroups,
        span: TimeSpan,
        give: &dyn Fn(&mut PhaseTally, f64),
    ) {
        let Some(start_ns) = self.start_ns.filter(|_| scope != RankGroups::default()) else {
            return;
        };
        let phases = if self.is_marked() {
            &mut self.marked
        } else {
            self.inferred.begin(start_ns);
            &mut self.inferred.phases
        };
        for entry in &mut phases.entries {
            let overlap_ns = entry.stopwatch.overlap_ns(span.from_ns, span.to_ns);
            if overlap_ns > 0 && topology.groups_of(entry.rank).meets(scope) {
                give(&mut entry.tally, overlap_ns as f64 / span.ns());
            }
        }
    }

    /// Forgets all that came before, but for what is held.
    pub fn restart(&mut self, at_ns: u64) {
        (self.start_ns, self.inferred) = (Some(at_ns), InferredPhases::default());
        for entry in &mut self.marked.entries {
            (entry.tally, entry.count) =
                (PhaseTally::default(), entry.stopwatch.is_running().into());
            entry.unsampled = 0;
            entry.stopwatch.restart(at_ns);
        }
    }

    pub fn finish(&mut self, topology: &Topology, end_ns: u64) {
        for (key, (level, since_ns)) in std::mem::take(&mut self.levels) {
            self.hold(topology, key, level, [since_ns, end_ns]);
        }
        if let Some(start_ns) = self.start_ns.filter(|_| !self.is_marked()) {
            self.inferred.begin(start_ns);
        }
    }
}

fn groups_of_subject(subject: TallySubject) -> RankGroups {
    if let TallySubject::Lane(group) = subject { RankGroups::only(group) } else { RankGroups::ALL }
}
