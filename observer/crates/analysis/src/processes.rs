//! Which process a record belongs to, and which processes are worth keeping.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;

use observer_model::{Body, Gap, Pid, Record};

use super::live::ProcessCounters;
use super::process::{MeasuredSignals, ProcessState};
use super::subject::ProcessView;
use super::summary::{
    OtherProcesses, Summary, {self},
};

/// How many ended processes stay listed. Twice as many may gather, so that pruning is rare.
pub(super) const ENDED: usize = 256;
/// The same for running ones: above the ranks and data loaders of the largest host.
pub(super) const RUNNING: usize = 2048;
/// How many pids of summed processes are remembered at least. Seconds' worth in a fork storm,
/// which is far longer than any record is late.
pub(super) const REMEMBERED: usize = 16_384;

#[derive(Debug, Default)]
pub(super) struct ProcessTable {
    roots: BTreeSet<Pid>,
    /// The latest holder of each pid.
    current: BTreeMap<Pid, Box<ProcessState>>,
    /// Earlier holders.
    replaced: Vec<ProcessState>,
    ended: usize,
    /// Slurm numbers the launchers that it starts, whose workers then have ranks in a larger world.
    /// A place in a world of up to this size is no rank.
    launchers: u32,
    others: OtherProcesses,
    /// The counters of the same processes.
    pub retired: ProcessCounters,
    others_had_gaps: bool,
    /// The host memory of the running processes together, now and at its highest.
    host_bytes: u128,
    peak_host_bytes: u64,
    summed: EvictedPids,
}

impl ProcessTable {
    pub fn set_roots(&mut self, roots: &[Pid]) {
        self.roots = roots.iter().copied().collect();
    }

    pub fn push(&mut self, pid: Pid, record: &Record) {
        let Some(process) = self.owner(pid, record) else { return };
        let (was_running, old_seat) = (process.end_ns.is_none(), process.seat());
        let bytes_before = process.host_bytes();
        process.push(record);
        let (has_ended, bytes) = (was_running && process.end_ns.is_some(), process.host_bytes());
        if process.seat() != old_seat {
            self.reseat(pid);
        }
        self.host_bytes = self.host_bytes + bytes - bytes_before;
        self.peak_host_bytes =
            self.peak_host_bytes.max(self.host_bytes.try_into().unwrap_or(u64::MAX));
        if has_ended {
            self.ended += 1;
        }

        if self.ended > 2 * ENDED {
            self.prune(ENDED, |process| process.end_ns.is_some());
        }
        if self.current.len() + self.replaced.len() - self.ended > 2 * RUNNING {
            self.prune(RUNNING, |process| process.end_ns.is_none());
        }
    }

    fn reseat(&mut self, pid: Pid) {
        let parent = self.current.get(&pid).and_then(|it| it.identity.as_ref()?.parent);
        let inherited = parent.and_then(|it| self.current.get(&it)?.seat());
        let Some(process) = self.current.get_mut(&pid) else { return };
        let seat = process.seat();
        process.leads_rank = seat.is_some() && seat != inherited;
        if let Some((seat, outer)) = seat.zip(inherited)
            && seat.size > outer.size
        {
            self.launchers = self.launchers.max(outer.size);
        }
    }

    /// `None` when the record is about a process that was summed, or an earlier holder of the pid.
    fn owner(&mut self, pid: Pid, record: &Record) -> Option<&mut ProcessState> {
        let at_ns = record.timestamp_ns;
        let succeeds = |end_ns: Option<u64>| {
            matches!(record.body, Body::Process(_)) && end_ns.is_some_and(|end_ns| at_ns > end_ns)
        };
        let reused = match self.current.get(&pid) {
            Some(holder) if succeeds(holder.end_ns) => true,
            Some(holder) if at_ns < holder.not_before_ns => return None,
            Some(_) => return self.current.get_mut(&pid).map(Box::as_mut),
            None => match self.summed.end_of(pid) {
                Some(end_ns) if succeeds(end_ns) => true,
                Some(None) if matches!(record.body, Body::Exit(_)) => {
                    self.summed.insert(pid, Some(at_ns));
                    return None;
                }
                Some(_) => return None,
                None if at_ns < self.summed.complete_from_ns => return None,
                None => false,
            },
        };
        let not_before_ns = if reused { at_ns } else { self.summed.complete_from_ns };
        let process = ProcessState::new(pid, at_ns, reused, not_before_ns);
        let earlier = self.current.insert(pid, Box::new(process));
        self.replaced.extend(earlier.map(|earlier| *earlier));
        self.current.get_mut(&pid).map(Box::as_mut)
    }

    /// Of the processes in `class`, keeps the `keep` most important and sums the rest.
    fn prune(&mut self, keep: usize, class: fn(&ProcessState) -> bool) {
        let mut ranked: Vec<_> = self
            .all()
            .filter(|process| class(process))
            .map(|p| (Reverse((self.is_root(p), p.importance())), p.start_ns, p.pid))
            .collect();
        ranked.sort_unstable();
        let surplus: BTreeSet<_> =
            ranked.iter().skip(keep).map(|&(_, start_ns, pid)| (start_ns, pid)).collect();
        let goes = |process: &ProcessState| surplus.contains(&(process.start_ns, process.pid));

        let mut gone: Vec<_> = self.replaced.extract_if(.., |process| goes(process)).collect();
        for (pid, process) in self.current.extract_if(.., |_, process| goes(process)) {
            self.summed.insert(pid, process.end_ns);
            gone.push(*process);
        }
        for process in gone {
            self.ended -= usize::from(process.end_ns.is_some());
            self.host_bytes -= process.host_bytes();
            self.others_had_gaps |= process.gaps.iter().next().is_some();
            self.retired.add(&ProcessCounters::of(&process, false));
            self.others.add(&process.summary(false, &MeasuredSignals::default()));
        }
    }

    /// The process that had this pid at that time, unless another has had it since.
    pub fn holder(&self, pid: Pid, at_ns: u64) -> Option<&ProcessState> {
        self.current.get(&pid).map(Box::as_ref).filter(|it| at_ns >= it.not_before_ns)
    }

    pub fn holder_mut(&mut self, pid: Pid, at_ns: u64) -> Option<&mut ProcessState> {
        self.current.get_mut(&pid).map(Box::as_mut).filter(|it| at_ns >= it.not_before_ns)
    }

    pub fn running(&self) -> impl Iterator<Item = &ProcessState> {
        self.current.values().map(Box::as_ref).filter(|process| process.end_ns.is_none())
    }

    pub fn all(&self) -> impl Iterator<Item = &ProcessState> {
        self.replaced.iter().chain(self.current.values().map(Box::as_ref))
    }

    fn is_root(&self, process: &ProcessState) -> bool {
        !process.reused && self.roots.contains(&process.pid)
    }

    /// A launcher has none.
    pub fn rank_of(&self, process: &ProcessState) -> Option<u32> {
        process.seat().filter(|it| it.size > self.launchers).map(|it| it.rank)
    }

    /// A summary that has only what is known here.
    pub fn outline(&self, context: &MeasuredSignals) -> Summary {
        Summary {
            processes: self.summaries(context),
            other_processes: self.others,
            peak_host_bytes: Some(self.peak_host_bytes).filter(|&bytes| bytes > 0),
            ..Summary::default()
        }
    }

    fn summaries(&self, context: &MeasuredSignals) -> Vec<summary::ProcessSummary> {
        let summary = |process: &ProcessState| {
            let summary = process.summary(self.is_root(process), context);
            match process.seat().is_some_and(|it| it.size <= self.launchers) {
                true => summary::ProcessSummary { rank: None, leads_rank: false, ..summary },
                false => summary,
            }
        };
        let mut all: Vec<_> = self.all().map(summary).collect();
        all.sort_by_key(|process| (!process.root, process.start_ns, process.pid));
        all
    }

    /// Each of the listed processes, with what its summary leaves out.
    pub fn subjects<'a>(&'a self, summary: &'a Summary, interval_ns: u64) -> Vec<ProcessView<'a>> {
        let states: HashMap<_, _> = self.all().map(|p| ((p.pid, p.start_ns), p)).collect();
        let subject = |process: &'a summary::ProcessSummary| {
            let history = &states.get(&(process.pid, process.start_ns))?.history;
            Some(ProcessView { summary, process, history, interval_ns })
        };
        summary.processes.iter().filter_map(subject).collect()
    }

    /// The processes' job id, unless they disagree.
    pub fn job_id(&self) -> Option<String> {
        let mut ids = self.all().filter_map(|process| process.identity.as_ref()?.job_id.as_ref());
        ids.next().filter(|first| ids.all(|id| id == *first)).cloned()
    }

    pub fn gaps(&self) -> impl Iterator<Item = &Gap> {
        self.all().flat_map(|process| process.gaps.iter())
    }

    pub fn gaps_are_cut(&self) -> bool {
        self.others_had_gaps || self.all().any(|process| process.gaps.is_cut())
    }
}

/// The pids of summed processes and when each ended, so that a repeated or late record does not
/// count one twice. When the newer half is full, the older is forgotten.
#[derive(Debug, Default)]
struct EvictedPids {
    newer: HashMap<Pid, Option<u64>>,
    older: HashMap<Pid, Option<u64>>,
    /// Every forgotten process ended before this.
    complete_from_ns: u64,
}

impl EvictedPids {
    fn insert(&mut self, pid: Pid, end_ns: Option<u64>) {
        if self.newer.len() >= REMEMBERED {
            let ends = self.older.drain().filter_map(|(_, end_ns)| end_ns?.checked_add(1));
            self.complete_from_ns = ends.fold(self.complete_from_ns, u64::max);
            mem::swap(&mut self.newer, &mut self.older);
        }
        self.newer.insert(pid, end_ns);
    }

    /// `Some(None)` for one that was summed while it ran.
    fn end_of(&self, pid: Pid) -> Option<Option<u64>> {
        self.newer.get(&pid).or_else(|| self.older.get(&pid)).copied()
    }
}
