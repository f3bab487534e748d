//! One process's CPU time, waits, faults and IO.

use std::collections::BTreeMap;
use std::sync::Arc;

use observer_model::{Body, DiskIo, FileFaults, Pid, Process, ProcessSample, Usage};

use super::calls::CallMeter;
use super::memory::MemoryMeter;
use super::process_gpus::ProcessGpus;
use super::{CumulativeCounters, POLL_NS, grow};
use crate::state::phases::change::{ChangeQueue, MoveCause, TimeSpan};
use crate::state::phases::rank_group::RankGroup;
use crate::state::phases::tally::Quantity::*;
use crate::state::phases::tally::{NamedList, Quantity, TallySubject};

/// Files whose faults are followed. The kernel's table has room for no more in all.
const FILES: usize = 8192;
/// Threads whose last reading is kept: those of several samples.
const THREADS: usize = 16;
/// CPU time comes in ticks of 10 ms, so a shorter span gives no pace to go on with.
const LEAST_PACE_NS: f64 = 200e6;
/// Children that were never seen are taken to have used this many cores at most. The true figure
/// can hold the whole life of one whose exit is not known yet.
const UNSEEN_CHILD_CORES: u32 = 2;

/// Turns one process's cumulative counters into changes.
#[derive(Clone, Debug, Default)]
pub(super) struct ProcessMeter {
    pub born_ns: u64,
    pub introduced_ns: Option<u64>,
    pub parent: Option<Pid>,
    pub group: RankGroup,
    /// Whether it is a root or a rank, and not a helper of one.
    pub leads: bool,
    /// Whether it is older than the attach.
    pub predates: Option<bool>,
    /// The guess at that, until its first sample comes.
    pub may_predate: bool,
    pub gpus: ProcessGpus,
    calls: CallMeter,
    memory: MemoryMeter,
    counters: CumulativeCounters,
    sampled_ns: Option<u64>,
    /// When procfs or eBPF last gave the counters that both have.
    counted_ns: u64,
    traced_ns: u64,
    /// The span of the last of those, for the files and disks that come with it.
    counted: Option<TimeSpan>,
    uninterruptible_ns: u64,
    /// The share of writes in its latest IO.
    writing: f64,
    /// Its latest use of the CPUs, in cores.
    pace: CpuAmounts,
    threads: Vec<(u32, Arc<str>, u64)>,
    children_ns: u64,
    /// The CPU time that was counted for children that have exited since the last sample.
    exited: (f64, u32),
    counted_cpu_ns: f64,
    files: BTreeMap<Arc<str>, u64>,
    disks: BTreeMap<u16, CumulativeCounters>,
}

#[derive(Clone, Debug, Default)]
struct CpuAmounts {
    sums: Vec<(Quantity, f64)>,
    names: Vec<(NamedList, Arc<str>, f64)>,
}

impl CpuAmounts {
    fn times(&self, factor: f64) -> Self {
        let sums = self.sums.iter().map(|&(quantity, ns)| (quantity, ns * factor)).collect();
        let names = self.names.iter().map(|(list, name, ns)| (*list, name.clone(), ns * factor));
        Self { sums, names: names.collect() }
    }
}

impl ProcessMeter {
    pub fn new(born_ns: u64) -> Self {
        let (counted_ns, traced_ns) = (born_ns, born_ns);
        let (calls, memory) = (CallMeter::new(born_ns), MemoryMeter::new(born_ns));
        let gpus = ProcessGpus::new(born_ns);
        Self { born_ns, counted_ns, traced_ns, leads: true, calls, memory, gpus, ..Self::default() }
    }

    /// Whether it works the GPU or takes part in collectives, so that its children only feed it.
    pub fn drives(&self) -> bool {
        self.calls.drives
    }

    pub fn move_to(&mut self, queue: &mut ChangeQueue, group: RankGroup, at_ns: u64) {
        if group != self.group {
            self.memory.transfer(queue, [self.group, group], at_ns);
            self.group = group;
        }
    }

    pub fn introduce(
        &mut self,
        queue: &mut ChangeQueue,
        at_ns: u64,
        process: &Process,
        group: RankGroup,
    ) {
        self.move_to(queue, group, at_ns);
        (self.introduced_ns, self.parent) = (Some(at_ns), process.parent);
        self.gpus.variables.clone_from(&process.device_variables);
    }

    pub fn push(&mut self, queue: &mut ChangeQueue, at_ns: u64, body: &Body, parent_drives: bool) {
        let group = self.group;
        match body {
            Body::ProcessSample(sample) if self.sampled_ns < Some(at_ns) => {
                // Counters start at the attach, and no process is born without a fault.
                self.predates.get_or_insert(sample.minor_faults == Some(0));
                self.sample(queue, at_ns, sample, parent_drives && !self.leads && !self.drives());
            }
            Body::Usage(usage) => self.usage(queue, at_ns, usage),
            Body::FileFaults(faults) => self.file(queue, at_ns, faults),
            Body::DiskIo(io) => self.disk(queue, at_ns, io),
            _ => self.calls.push(queue, group, at_ns, body),
        }
        self.memory.push(queue, group, at_ns, body, self.predates.unwrap_or(self.may_predate));
        self.gpus.push(queue, group, at_ns, body);
    }

    fn sample(
        &mut self,
        queue: &mut ChangeQueue,
        at_ns: u64,
        sample: &ProcessSample,
        is_worker: bool,
    ) {
        let before_ns = self.sampled_ns.replace(at_ns).unwrap_or(self.born_ns);
        let since_ns = at_ns.saturating_sub(before_ns) as f64;
        let shared = [sample.major_faults, sample.read_bytes, sample.written_bytes];
        let queued_ns = sample.run_queue_ns;
        let user = self.counters.step(UserTime, sample.cpu_user_ns).1;
        let system = self.counters.step(SystemTime, sample.cpu_system_ns).1;
        let own_ns = user.unwrap_or(0.0) + system.unwrap_or(0.0);
        let (period_ns, least_ns) = (POLL_NS.max(queue.interval_ns), own_ns as u64);
        self.count(queue, at_ns, shared, queued_ns, least_ns);
        let Some((user_ns, system_ns)) = user.zip(system) else { return };

        let unseen_ns = self.unseen_children(sample.children_cpu_ns, since_ns);
        let span = TimeSpan::polled(before_ns, at_ns, period_ns, least_ns.max(unseen_ns as u64));
        let worker_ns = if is_worker { own_ns + unseen_ns } else { 0.0 };
        let mut sums =
            vec![(UserTime, user_ns + unseen_ns), (SystemTime, system_ns), (WorkerTime, worker_ns)];
        if let Some(threads) = sample.busy_thread_count {
            sums.extend([
                (PoolTime, span.ns()),
                (PoolThreads, span.ns() * f64::from(threads)),
                (PoolSquares, span.ns() * f64::from(threads).powi(2)),
            ]);
        }
        let mut used = CpuAmounts { sums, names: Vec::new() };
        for thread in sample.busiest_threads.iter().take(THREADS) {
            let known = self.threads.iter().position(|known| known.0 == thread.tid);
            let (_, name, mut highest) = known.map_or_else(
                || (0, queue.topology.name(&format!("{} ({})", thread.tid, thread.name)), 0),
                |place| self.threads.remove(place),
            );
            // One that was not among the busiest lately has older time to show as well.
            let ns = grow(&mut highest, thread.cpu_ns).min(span.ns());
            used.names.push((NamedList::Threads, name.clone(), ns));
            self.threads.insert(0, (thread.tid, name, highest));
        }
        self.threads.truncate(THREADS);
        let cpus = sample.allowed_cpus.as_ref().filter(|_| own_ns + unseen_ns > 0.0);
        used.names.extend(
            cpus.map(|cpus| (NamedList::Cpus, queue.topology.name(cpus), own_ns + unseen_ns)),
        );
        if span.ns() >= LEAST_PACE_NS {
            self.pace = used.times(1.0 / span.ns());
        }
        self.spend(queue, span, &used);
    }

    fn spend(&mut self, queue: &mut ChangeQueue, span: TimeSpan, used: &CpuAmounts) {
        let sums = used.sums.iter().map(|&(quantity, ns)| (quantity, Some(ns)));
        queue.sums(self.group, span, TallySubject::Lane(self.group), sums);
        for (list, name, ns) in &used.names {
            queue.named(*list, self.group, span, name, *ns);
        }
        let own = used.sums.iter().filter(|sum| sum.0 != WorkerTime);
        self.counted_cpu_ns += own.map(|sum| sum.1).sum::<f64>();
    }

    /// The CPU time of reaped children that their own samples did not show.
    fn unseen_children(&mut self, reading: Option<u64>, since_ns: f64) -> f64 {
        let reaped_ns = grow(&mut self.children_ns, reading.unwrap_or(0));
        if reaped_ns == 0.0 {
            return 0.0;
        }
        let (seen_ns, count) = std::mem::take(&mut self.exited);
        self.counted_cpu_ns += seen_ns;
        (reaped_ns - seen_ns).clamp(0.0, since_ns * f64::from(count.max(UNSEEN_CHILD_CORES)))
    }

    pub fn note_exit_of(&mut self, child: &Self) {
        self.exited.0 += child.counted_cpu_ns + child.exited.0;
        self.exited.1 = self.exited.1.saturating_add(1);
    }

    /// Each counter is the larger of what procfs and eBPF said.
    fn count(
        &mut self,
        queue: &mut ChangeQueue,
        at_ns: u64,
        [faults, read, written]: [Option<u64>; 3],
        queued_ns: Option<u64>,
        least_ns: u64,
    ) {
        let readings =
            [(MajorFaults, faults), (Read, read), (Written, written), (QueueTime, queued_ns)];
        let amounts = readings.map(|(quantity, reading)| self.counters.step(quantity, reading));
        let [_, read, written, queued_ns] = amounts.map(|amount| amount.1.unwrap_or(0.0));
        if read + written > 0.0 {
            self.writing = written / (read + written);
        }
        let period_ns = if queue.topology.ebpf { POLL_NS } else { POLL_NS.max(queue.interval_ns) };
        let span =
            TimeSpan::polled(self.counted_ns, at_ns, period_ns, least_ns.max(queued_ns as u64));
        self.counted_ns = self.counted_ns.max(at_ns);
        queue.sums(self.group, span, TallySubject::Lane(self.group), amounts);
    }

    fn usage(&mut self, queue: &mut ChangeQueue, at_ns: u64, usage: &Usage) {
        let shared = [usage.major_faults, usage.read_bytes, usage.written_bytes].map(Some);
        self.count(queue, at_ns, shared, usage.run_queue.map(|waits| waits.total_ns), 0);
        let asleep =
            usage.uninterruptible.map(|waits| grow(&mut self.uninterruptible_ns, waits.total_ns));
        let amounts = [
            (ReadWait, asleep.map(|ns| ns * (1.0 - self.writing))),
            (WriteWait, asleep.map(|ns| ns * self.writing)),
            self.counters.step(ReclaimTime, usage.reclaim.map(|waits| waits.total_ns)),
        ];
        if at_ns > self.traced_ns {
            let span =
                TimeSpan::polled(self.traced_ns, at_ns, POLL_NS, asleep.unwrap_or(0.0) as u64);
            (self.traced_ns, self.counted) = (at_ns, Some(span));
            queue.sums(self.group, span, TallySubject::Lane(self.group), amounts);
        }
    }

    fn span_of_usage(&self, at_ns: u64) -> TimeSpan {
        let alone = || TimeSpan::polled(self.traced_ns, at_ns, POLL_NS, 0);
        self.counted.filter(|span| span.to_ns == at_ns).unwrap_or_else(alone)
    }

    fn file(&mut self, queue: &mut ChangeQueue, at_ns: u64, faults: &FileFaults) {
        let path = queue.topology.name(&faults.path);
        if self.files.len() < FILES || self.files.contains_key(&path) {
            let count = grow(self.files.entry(path.clone()).or_default(), faults.major_faults);
            queue.named(NamedList::Files, self.group, self.span_of_usage(at_ns), &path, count);
        }
    }

    fn disk(&mut self, queue: &mut ChangeQueue, at_ns: u64, io: &DiskIo) {
        let Some(disk) = queue.topology.disk(&io.disk) else { return };
        let counters = self.disks.entry(disk).or_default();
        let readings =
            [(Read, io.read_bytes), (Written, io.written_bytes), (Time, io.requests.total_ns)];
        let amounts = readings.map(|(quantity, reading)| counters.step(quantity, reading));
        queue.sums(
            self.group,
            self.span_of_usage(at_ns),
            TallySubject::Requests(self.group, disk),
            amounts,
        );
    }

    pub fn exit(&mut self, queue: &mut ChangeQueue, at_ns: u64) {
        // Procfs gives no final reading, so a process is taken to have kept its pace since the last poll.
        let period_ns = POLL_NS.max(queue.interval_ns);
        let is_recent = |ns: &u64| *ns < at_ns && at_ns - ns <= period_ns.saturating_mul(6) / 5;
        if let Some(sampled_ns) = self.sampled_ns.filter(is_recent) {
            let span = TimeSpan::between(sampled_ns, at_ns);
            self.spend(queue, span, &self.pace.times(span.ns()));
        }
        self.gpus.settle(queue, self.group, at_ns);
        let cause = if self.leads { MoveCause::Visibility } else { MoveCause::Exit };
        self.memory.release(queue, self.group, at_ns, cause);
    }
}
