//! Turns markers into records. It reads no file and no clock.

mod stack;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use observer_model::rate_limit::TokenBucket;
use observer_model::{Body, Phase, PhaseSource, Record, SECOND_NS};

use self::stack::{OpenPhase, PhaseStack};
use self::steps::StepTracker;
use super::losses::{LossCause, MarkerError, MarkerLosses};
use super::marker::Marker;

/// Several times the ranks of one host.
const MAX_RANKS: usize = 256;
/// Five a second, each with its progress, come to some tens of MB of journal a day.
const PHASES_PER_SECOND: u64 = 5;
const PHASE_BURST: u64 = 4096;
/// Reading the counters at a boundary costs about as much CPU time and journal as a second of
/// observing.
const COUNTER_READS: TokenBucket = TokenBucket::new(128, 10 * SECOND_NS);
/// A `time_ns` further ahead of its line's arrival, or behind it, is of another clock or unit.
const MAX_AHEAD_NS: u64 = 60 * SECOND_NS;
const MAX_BEHIND_NS: u64 = 30 * 24 * 3600 * SECOND_NS;

/// When a line was read.
#[derive(Clone, Copy, Default)]
pub(super) struct ReadTime {
    pub now_ns: u64,
    pub wall_offset_ns: i64,
}

pub(super) struct MarkerTracker {
    pub losses: MarkerLosses,
    /// A boundary is waiting for fresh counters.
    pub wants_counters: bool,
    stacks: BTreeMap<Option<u32>, PhaseStack>,
    steps: BTreeMap<Option<u32>, StepTracker>,
    records: Vec<Record>,
    start_ns: u64,
    /// The time of the records that are being written: when their lines were read.
    now_ns: u64,
    begun: u64,
    phases: TokenBucket,
    boundary_progress: TokenBucket,
    counter_reads: TokenBucket,
    is_over: bool,
}

impl MarkerTracker {
    pub fn new(start_ns: u64) -> Self {
        let bucket = || TokenBucket::new(PHASE_BURST, SECOND_NS / PHASES_PER_SECOND);
        Self {
            losses: MarkerLosses::default(),
            wants_counters: false,
            stacks: BTreeMap::new(),
            steps: BTreeMap::new(),
            records: Vec::new(),
            start_ns,
            now_ns: start_ns,
            begun: 0,
            phases: bucket(),
            boundary_progress: bucket(),
            counter_reads: COUNTER_READS,
            is_over: false,
        }
    }

    pub fn line(&mut self, line: &[u8], read_time: ReadTime) {
        if self.is_over {
            return;
        }
        let result = Marker::parse(line).and_then(|marker| {
            marker.map_or(Ok(()), |marker| self.apply(&marker, PhaseSource::Marker, read_time))
        });
        result.unwrap_or_else(|problem| self.losses.note_line(line, problem));
    }

    /// A line of output has matched the rule for this phase.
    pub fn matched(&mut self, name: &str, time_ns: u64, read_time: ReadTime) {
        self.begin_at((name, PhaseSource::Output), time_ns, read_time);
    }

    pub fn begin_at(
        &mut self,
        (name, source): (&str, PhaseSource),
        time_ns: u64,
        read_time: ReadTime,
    ) {
        let marker =
            Marker { phase: Some(name.into()), time_ns: Some(time_ns), ..Marker::default() };
        if !self.is_over
            && let Err(problem) = self.apply(&marker, source, read_time)
        {
            self.losses.note_line(name.as_bytes(), problem);
        }
    }

    fn apply(
        &mut self,
        marker: &Marker,
        source: PhaseSource,
        read_time: ReadTime,
    ) -> Result<(), MarkerError> {
        let rank = marker.rank;
        if !self.stacks.contains_key(&rank) && rank.is_some() && self.ranks() >= MAX_RANKS {
            return Err(LossCause::OverLimit.error(format!("goes past {MAX_RANKS} ranks")));
        }
        self.now_ns = self.now_ns.max(read_time.now_ns);
        let (at_ns, mut result) = match time_of(marker, read_time) {
            Ok(at_ns) => (at_ns, Ok(())),
            Err(problem) => (read_time.now_ns, Err(problem)),
        };
        let at_ns = at_ns.max(self.start_ns).max(self.stack(rank).latest_ns);
        let phase = |name: &String| Phase {
            name: name.clone(),
            rank,
            source,
            start_ns: at_ns,
            ..Phase::default()
        };
        if let Some(name) = &marker.phase {
            // A log says the same thing many times, and so does a step that names its phase.
            let may_go_on = source == PhaseSource::Output || marker.has_progress();
            result = result.and(self.switch(phase(name), may_go_on));
        }
        if marker.has_progress() {
            let innermost = |rank| Some(&self.stacks.get(&rank)?.open.last()?.phase);
            let within =
                [None, rank].into_iter().filter_map(innermost).max_by_key(|phase| phase.start_ns);
            let steps = self.steps.entry(rank).or_insert_with(|| StepTracker::new(rank));
            result = result.and(steps.apply(marker, at_ns, within));
        }
        if let Some(name) = &marker.end {
            let depth = self.stack(rank).find(name);
            result = result
                .and(depth.map(|found| found.map_or((), |depth| self.close(rank, depth, at_ns))));
        }
        if let Some(name) = &marker.begin {
            result = result.and(self.begin(phase(name), false));
        }
        result
    }

    fn ranks(&self) -> usize {
        self.stacks.len() - usize::from(self.stacks.contains_key(&None))
    }

    fn stack(&mut self, rank: Option<u32>) -> &mut PhaseStack {
        self.stacks.entry(rank).or_default()
    }

    fn switch(&mut self, phase: Phase, may_go_on: bool) -> Result<(), MarkerError> {
        let stack = self.stack(phase.rank);
        if let Some(depth) = stack.plain() {
            if may_go_on && stack.open[depth].phase.name == phase.name {
                return Ok(());
            }
            self.close(phase.rank, depth, phase.start_ns);
        }
        self.begin(phase, true)
    }

    fn begin(&mut self, mut phase: Phase, is_plain: bool) -> Result<(), MarkerError> {
        let stack = self.stacks.entry(phase.rank).or_default();
        stack.make_room(is_plain)?;
        stack.latest_ns = phase.start_ns;
        let is_rare = stack.recent_names.is_rare(&phase.name, phase.start_ns);
        let is_recorded = self.phases.take_by_rarity(self.now_ns, is_rare);
        if is_recorded {
            self.begun += 1;
            (phase.id, phase.parent) = (self.begun, stack.parent());
            self.boundary(phase.clone(), is_rare);
        } else {
            self.losses.note(LossCause::TooManyPhases, 1, || {
                let name = &phase.name;
                format!("more than {PHASES_PER_SECOND} phases a second are not all kept, such as `{name}`")
            });
        }
        self.stack(phase.rank).open.push(OpenPhase { phase, is_plain, is_rare, is_recorded });
        Ok(())
    }

    fn close(&mut self, rank: Option<u32>, depth: usize, at_ns: u64) {
        let stack = self.stack(rank);
        stack.latest_ns = at_ns;
        for open in stack.close(depth).into_iter().filter(|open| open.is_recorded) {
            self.boundary(Phase { end_ns: Some(at_ns), ..open.phase }, open.is_rare);
        }
    }

    /// Progress comes first, so that each step falls on its own side of the boundary.
    fn boundary(&mut self, phase: Phase, is_rare: bool) {
        let timestamp_ns = self.now_ns;
        for (&rank, steps) in &mut self.steps {
            if (phase.rank.is_none() || rank.is_none() || rank == phase.rank)
                && !steps.is_written(timestamp_ns)
                && self.boundary_progress.take_by_rarity(self.now_ns, is_rare)
            {
                let body = Body::Progress(steps.write(timestamp_ns).into());
                self.records.push(Record { timestamp_ns, body });
            }
        }
        self.wants_counters =
            self.wants_counters || self.counter_reads.take_by_rarity(self.now_ns, is_rare);
        let phase = Phase { sampled: self.wants_counters, ..phase };
        self.records.push(Record { timestamp_ns, body: Body::Phase(phase.into()) });
    }

    /// Writes the progress that is due by `until_ns`.
    fn write_progress(&mut self, now_ns: u64, until_ns: u64) {
        let is_due =
            |steps: &&mut StepTracker| steps.due_ns().is_some_and(|due_ns| due_ns <= until_ns);
        self.now_ns = self.now_ns.max(now_ns);
        for steps in self.steps.values_mut().filter(is_due) {
            let body = Body::Progress(steps.write(self.now_ns).into());
            self.records.push(Record { timestamp_ns: self.now_ns, body });
        }
    }

    /// Call when all that has come is applied. Gives the time at which to call again.
    pub fn write_due_progress(&mut self, now_ns: u64) -> Option<u64> {
        self.write_progress(now_ns, now_ns);
        self.steps.values().filter_map(StepTracker::due_ns).min()
    }

    pub fn take(&mut self, now_ns: u64, out: &mut Vec<Record>) {
        out.append(&mut self.records);
        let health = self.losses.take_health().map(Body::Health);
        out.extend(health.map(|body| Record { timestamp_ns: now_ns, body }));
    }

    /// Ends every open phase. Later lines are ignored.
    pub fn finish(&mut self, now_ns: u64) {
        self.write_progress(now_ns, u64::MAX);
        for rank in Vec::from_iter(self.stacks.keys().copied()) {
            self.close(rank, 0, self.now_ns);
        }
        self.is_over = true;
    }
}

/// On the session's axis, and never in the future.
fn time_of(
    marker: &Marker,
    ReadTime { now_ns, wall_offset_ns }: ReadTime,
) -> Result<u64, MarkerError> {
    let Some(wall_ns) = marker.time_ns else { return Ok(now_ns) };
    let at_ns = wall_ns.saturating_sub_signed(wall_offset_ns);
    match (now_ns.saturating_sub(MAX_BEHIND_NS)..=now_ns + MAX_AHEAD_NS).contains(&at_ns) {
        true => Ok(at_ns.min(now_ns)),
        false => Err(LossCause::Mistimed
            .error("was timed on arrival, since its \"time_ns\" is not Unix time in nanoseconds")),
    }
}
