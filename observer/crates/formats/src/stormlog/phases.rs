//! Phases as Stormlog's `phase_enter` and `phase_exit` events.
//!
//! Stormlog keeps a stack for each rank and thread, and has no phase of a whole job. So such a
//! phase is entered for every rank, as a thread apart from the rank's own phases.

use std::collections::{BTreeMap, BTreeSet};

use observer_model::rate_limit::{RecentNames, TokenBucket};
use observer_model::{Phase, Rank, SECOND_NS};
use serde_json::json;

use super::event::SinkEvent;
use super::memory::{MemoryByRank, RankMemory, RankMemoryMap};

/// A phase takes two lines for each rank. This rate costs as much as one rank's samples.
const PHASE_RATE: TokenBucket = TokenBucket::new(4096, 2 * SECOND_NS);
/// More than can be open, unless ends were lost on the way here.
const MAX_OPEN: usize = 8192;

#[derive(Debug)]
pub(super) struct PhaseEvents {
    /// How many phases were left out of the sink. They are still in the journal.
    pub dropped: u64,
    /// By id, so each comes after the one that it is nested in.
    open: BTreeMap<u64, EnteredPhase>,
    rate: TokenBucket,
    /// By rank, of which a session has a bounded number.
    recent_names: BTreeMap<Option<u32>, RecentNames>,
    sequence: u64,
}

#[derive(Debug)]
struct EnteredPhase {
    phase: Phase,
    path: Vec<String>,
    entered: BTreeSet<u32>,
}

impl Default for PhaseEvents {
    fn default() -> Self {
        let (dropped, open, recent_names, sequence) = Default::default();
        Self { dropped, open, rate: PHASE_RATE, recent_names, sequence }
    }
}

impl PhaseEvents {
    /// `latest` has the figures for a rank that has none of its own.
    pub fn apply(
        &mut self,
        at: u64,
        phase: &Phase,
        memory: &MemoryByRank,
        latest: &RankMemory,
        events: &mut Vec<SinkEvent>,
    ) {
        let reading = |readings: &RankMemoryMap, rank| {
            let own =
                readings.iter().find(|((of, _), _)| *of == rank).map(|(_, memory)| memory.clone());
            own.unwrap_or_else(|| RankMemory { rank: identity(rank, memory), ..latest.clone() })
        };
        if let Some(end_ns) = phase.end_ns {
            let Some(open) = self.open.remove(&phase.id) else { return };
            let readings = memory.peek(at);
            for &rank in &open.entered {
                events.push(open.event(
                    Some(end_ns),
                    &reading(&readings, rank),
                    &mut self.sequence,
                ));
            }
            return;
        }
        let parent = phase.parent.map(|id| self.open.get(&id));
        let is_rare = self.recent_names.entry(phase.rank).or_default().is_rare(&phase.name, at);
        if matches!(parent, Some(None))
            || self.open.len() >= MAX_OPEN
            || !self.rate.take_by_rarity(at, is_rare)
        {
            self.dropped += 1;
            return;
        }
        let mut path = parent.flatten().map_or(Vec::new(), |parent| parent.path.clone());
        path.push(phase.name.clone());
        let (readings, first) = (memory.peek(at), phase.rank.unwrap_or(0));
        let open = EnteredPhase { phase: phase.clone(), path, entered: [first].into() };
        events.push(open.event(None, &reading(&readings, first), &mut self.sequence));
        self.open.insert(phase.id, open);
        self.include_ranks(at, &readings, events);
    }

    /// Enters the phases of the whole job for the ranks that are not in them yet.
    pub fn include_ranks(
        &mut self,
        at: u64,
        readings: &RankMemoryMap,
        events: &mut Vec<SinkEvent>,
    ) {
        for open in self.open.values_mut().filter(|open| open.phase.rank.is_none()) {
            for (&(rank, _), reading) in readings {
                if open.entered.insert(rank) {
                    self.rate.spend(at, 1);
                    events.push(open.event(None, reading, &mut self.sequence));
                }
            }
        }
    }
}

/// A job can mark a rank that no launcher gave it, and Stormlog needs a world size above that rank.
fn identity(rank: u32, memory: &MemoryByRank) -> Rank {
    let made_up = Rank { rank, local_rank: rank, world_size: rank.saturating_add(1) };
    memory.rank(rank).unwrap_or(made_up)
}

impl EnteredPhase {
    fn event(&self, end_ns: Option<u64>, reading: &RankMemory, sequence: &mut u64) -> SinkEvent {
        let Self { phase, path, .. } = self;
        let (kind, action) = end_ns.map_or(("phase_enter", "enter"), |_| ("phase_exit", "exit"));
        let scope_id = |id| format!("{id}:{}", reading.rank.rank);
        *sequence += 1;
        let scope = json!({
            "action": action,
            "name": phase.name,
            "path": path,
            "depth": path.len(),
            "scope_id": scope_id(phase.id),
            "parent_scope_id": phase.parent.map(scope_id),
            "thread_id": u8::from(phase.rank.is_some()),
            "thread_name": if phase.rank.is_some() { "rank" } else { "job" },
            "sequence": sequence,
            "attributes": {"source": phase.source},
        });
        SinkEvent::new(kind, end_ns.unwrap_or(phase.start_ns), reading).with("phase_scope", scope)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phase_for_each_step_is_cut_in_whole_pairs_and_leaves_room_for_another() {
        let (mut phases, mut events) = (PhaseEvents::default(), Vec::new());
        for (id, name) in (0..).zip(std::iter::repeat_n("step", 3000).chain(["eval"])) {
            for end_ns in [None, Some(0)] {
                let phase = Phase { id, name: name.into(), end_ns, ..Phase::default() };
                phases.apply(
                    0,
                    &phase,
                    &MemoryByRank::default(),
                    &RankMemory::default(),
                    &mut events,
                );
            }
        }
        assert_eq!((events.len(), phases.dropped), (2 * 2049, 3001 - 2049));
        assert!(
            events
                .chunks(2)
                .all(|pair| [pair[0].kind, pair[1].kind] == ["phase_enter", "phase_exit"])
        );
        assert_eq!(events[events.len() - 1].metadata["phase_scope"]["name"], "eval");
    }
}
