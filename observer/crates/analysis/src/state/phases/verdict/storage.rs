//! `disk` and `ram`, from the job's own IO and waiting.

use observer_model::DiskKind;
use observer_model::units::{bytes, count, percent};

use super::cpu::{CpuEvidence, NOTABLE};
use super::{LimitVerdict, sure_from};
use crate::state::phases::tally::Quantity::*;
use crate::state::phases::tally::{NamedList, Quantity, TallySubject};
use crate::state::phases::view::PhaseView;
use crate::summary::{Confidence, PhaseLimit};

/// Less IO than this, in all or in each second, is incidental: a log, or a library's code.
const LEAST_BYTES: f64 = (1 << 20) as f64;
const LEAST_FAULTS: f64 = 50.0;
/// The most that the kernel takes to move a byte, and to serve a major fault, also under a
/// hypervisor. On a fast disk that is most of the wait, and more system time has other causes.
const BYTE_NS: f64 = 4.0;
const FAULT_NS: f64 = 100_000.0;
/// Storage is the limit from this share of the time. Rereading is pure waste, so it needs less.
const STALLED: f64 = 0.4;
const STALLED_AGAIN: f64 = 0.15;
/// This many faults a second show mapped data. With a large readahead a few bring gigabytes.
const FAULTS_AT_WORK: f64 = 10.0;
/// With stalls below this share of the threads' active time, a few threads prefetch for the rest.
const STALLED_OF_ACTIVE: f64 = 0.25;
/// From here the verdict is plain.
const CLEARLY_STALLED: f64 = 0.6;
/// Refaults of this share of the bytes read show rereading. It is low, as cgroups are sampled late.
const READ_AGAIN: f64 = 0.3;
/// Refaults beyond this many times the job's reads are mostly its neighbours'.
const NEIGHBOURS_REFAULT: f64 = 2.0;
/// Any idle process may have less than this in swap.
const SWAP_BYTES: f64 = 16.0 * LEAST_BYTES;
/// A phase of which the IO cannot be told from start-up's.
const SHORTEST_NS: u64 = 250_000_000;

pub(crate) struct StorageEvidence<'a> {
    view: PhaseView<'a>,
    read: f64,
    written: f64,
    faults: f64,
    /// The share of writes in its IO.
    pub writing: f64,
    /// The system time that its IO can explain, in threads' worth.
    pub kernel_share: f64,
}

impl<'a> StorageEvidence<'a> {
    pub fn of(view: PhaseView<'a>) -> Self {
        let [read, written, faults] =
            [Read, Written, MajorFaults].map(|quantity| view.sum(quantity));
        let writing = written / (read + written).max(1.0);
        let mut this = Self { view, read, written, faults, writing, kernel_share: 0.0 };
        // A hypervisor can serve a request while the thread seems to run.
        let most_ns = (read + written) * BYTE_NS + faults * FAULT_NS + this.request_ns();
        this.kernel_share = view.sum(SystemTime).min(most_ns) / view.ns();
        this
    }

    /// The time that its requests took. Without the block probes, its share of the disk's.
    fn request_ns(&self) -> f64 {
        let view = self.view;
        if view.topology.sees_block_io {
            return (0..view.topology.disks.len() as u16).map(|id| view.requests(id, Time)).sum();
        }
        self.host_disk(|_| true).map_or(0.0, |id| {
            let get = |quantity| view.tally.get(TallySubject::Disk(id), quantity);
            let by_bytes = (self.read + self.written) / (get(Read) + get(Written));
            get(Time) * by_bytes.max(self.faults / get(Count).max(1.0)).min(1.0)
        })
    }

    fn is_active(&self) -> bool {
        let reaches = |amount: f64, least| amount.min(self.view.per_second(amount)) >= least;
        self.view.duration_ns >= SHORTEST_NS
            && (reaches(self.read + self.written, LEAST_BYTES)
                || reaches(self.faults, LEAST_FAULTS))
    }

    /// In threads' worth. Without the scheduler's probes, it is what the disk's pace implies.
    fn asleep(&self, cpu: &CpuEvidence) -> f64 {
        let view = self.view;
        if view.topology.measures(ReadWait) {
            return view.share(ReadWait) + view.share(WriteWait);
        }
        (self.request_ns() / view.ns()).min(cpu.demand().ceil().max(1.0) - cpu.demand())
    }

    pub(super) fn verdict(&self, cpu: &CpuEvidence) -> Option<LimitVerdict> {
        if !self.is_active() {
            return self.reclaiming();
        }
        let stalled = self.asleep(cpu) + self.kernel_share;
        let working = (cpu.computing - self.kernel_share).max(0.0);
        let is_hidden = (cpu.has_a_thread_flat_out() && working >= 1.0 - STALLED_OF_ACTIVE)
            || stalled < STALLED_OF_ACTIVE * (stalled + working);
        // A fault stops the thread that needs the page, and a pool spins until that one is done.
        let faults_at_work = self.view.per_second(self.faults) >= FAULTS_AT_WORK
            && self.view.share(WorkerTime) < NOTABLE;
        let (confidence, time) = (sure_from(CLEARLY_STALLED, stalled), percent(stalled.min(1.0)));
        let effect = format!("spent {time} of the time on that");
        match self.swapping().or_else(|| self.rereading()) {
            Some((sure, cause)) if stalled >= STALLED_AGAIN && (faults_at_work || !is_hidden) => {
                Some(LimitVerdict::new(
                    PhaseLimit::Ram,
                    sure.min(confidence),
                    format!("{cause}, and {effect}."),
                ))
            }
            _ if stalled >= STALLED && !is_hidden => Some(self.on_disk(confidence, &effect)),
            _ => self.reclaiming(),
        }
    }

    /// For a job that sleeps on IO which it submitted without blocking.
    pub(super) fn in_flight(&self) -> Option<LimitVerdict> {
        let depth = self.request_ns() / self.view.ns();
        let effect = format!("slept with {depth:.1} requests in flight on average");
        (self.is_active() && depth >= CLEARLY_STALLED)
            .then(|| self.on_disk(Confidence::Medium, &effect))
    }

    fn on_disk(&self, confidence: Confidence, effect: &str) -> LimitVerdict {
        let (name, kind) = self.device();
        let rate = bytes(self.view.per_second(self.read + self.written) as u64);
        let what = match self.writing > 0.5 {
            true => format!("wrote {} to {name}", bytes(self.written as u64)),
            false => format!("read {} from {name}", bytes(self.read as u64)),
        };
        let why = format!("It {what} at {rate}/s{}, and {effect}.", self.faults_in_file());
        LimitVerdict::new(PhaseLimit::Disk(kind), confidence, why)
    }

    fn faults_in_file(&self) -> String {
        let files = self.view.named(NamedList::Files);
        let top = files.first().filter(|file| file.1 >= 1.0 && file.1 >= NOTABLE * self.faults);
        let said = top.map(|(path, faults)| {
            format!(", with {} in {path}", count(faults.round() as u64, "major fault"))
        });
        said.unwrap_or_default()
    }

    /// The name and kind of what served its IO.
    fn device(&self) -> (String, DiskKind) {
        let (view, disks) = (self.view, &self.view.topology.disks);
        let own = |id: u16| view.requests(id, Read) + view.requests(id, Written);
        let submitted = (0..disks.len() as u16).max_by(|&a, &b| own(a).total_cmp(&own(b)));
        let submitted = submitted.filter(|&id| own(id) > NOTABLE * (self.read + self.written));
        // A job submits its own reads to a real disk, but the kernel may do its writes, and those
        // below a stacked device.
        let is_virtual = |kind| matches!(kind, Some(DiskKind::Stacked | DiskKind::Memory));
        let may_be_any = !view.topology.sees_block_io || self.writing > 0.5;
        let Some(id) = submitted.or_else(|| self.host_disk(|kind| may_be_any || is_virtual(kind)))
        else {
            return (
                "a file system with no disk of this host's behind it".into(),
                DiskKind::Network,
            );
        };
        let disk = &disks[usize::from(id)];
        let below = || disks[usize::from(self.host_disk(|kind| !is_virtual(kind))?)].kind;
        let kind = match disk.backing_kind.or(disk.kind) {
            Some(DiskKind::Stacked) => below(),
            kind => kind,
        };
        (disk.name.clone(), kind.unwrap_or(DiskKind::Virtual))
    }

    /// Of the host's disks with enough traffic to be the job's, the one whose traffic is nearest.
    fn host_disk(&self, is_wanted: impl Fn(Option<DiskKind>) -> bool) -> Option<u16> {
        let (quantity, own): (Quantity, _) =
            if self.writing > 0.5 { (Written, self.written) } else { (Read, self.read) };
        let traffic = |id: u16| self.view.tally.get(TallySubject::Disk(id), quantity);
        let disks = (0..).zip(&self.view.topology.disks).filter(|disk| is_wanted(disk.1.kind));
        let fitting = disks.map(|disk| disk.0).filter(|&id| traffic(id) > NOTABLE * own);
        fitting.min_by(|&a, &b| (traffic(a) - own).abs().total_cmp(&(traffic(b) - own).abs()))
    }

    fn swapping(&self) -> Option<(Confidence, String)> {
        let swapped =
            self.view.tally.peak(self.view.holder(), Swap).filter(|&bytes| bytes >= SWAP_BYTES)?;
        let in_files: f64 = self.view.named(NamedList::Files).iter().map(|file| file.1).sum();
        let faults = self.faults - in_files;
        // Without the files behind faults, only swap that moves tells it from a mapped file.
        let is_in_use =
            self.view.topology.sees_fault_files || self.view.sum(SwapMoved) >= LEAST_BYTES;
        let is_swapping = is_in_use
            && faults >= self.faults / 2.0
            && self.view.per_second(faults) >= LEAST_FAULTS;
        let (swapped, faults) = (bytes(swapped as u64), count(faults as u64, "major fault"));
        is_swapping.then(|| {
            (
                Confidence::High,
                format!("It had up to {swapped} in swap, took {faults} to bring pages back"),
            )
        })
    }

    /// The kernel counts refaults by cgroup, so they are the job's only with a sign of its own.
    fn rereading(&self) -> Option<(Confidence, String)> {
        let (view, tally) = (self.view, self.view.tally);
        let in_cgroups = view.cgroups().filter(|cgroup| !cgroup.1.ancestor).map(|cgroup| cgroup.0);
        let counted: Vec<_> =
            in_cgroups.filter(|&cgroup| tally.peak(cgroup, PageCache).is_some()).collect();
        let counted = if counted.is_empty() { vec![TallySubject::Host] } else { counted };
        let refaults: f64 = counted.iter().map(|&subject| tally.get(subject, Refaults)).sum();
        let is_mostly_own = refaults <= NEIGHBOURS_REFAULT * self.read;
        let reclaims = view.sum(ReclaimTime) > 0.0;
        let limit = self.limit_reached();
        let is_host_short = tally.get(TallySubject::Host, Reclaimed) >= READ_AGAIN * self.read;
        let is_short = reclaims || (is_mostly_own && (limit.is_some() || is_host_short));
        if self.read < LEAST_BYTES
            || self.writing > 0.5
            || refaults < READ_AGAIN * self.read
            || !is_short
        {
            return None;
        }
        let cause = format!(
            "For lack of memory{} it read {} again{}",
            limit.unwrap_or_default(),
            bytes(refaults.min(self.read) as u64),
            self.faults_in_file(),
        );
        Some((if is_mostly_own { Confidence::High } else { Confidence::Low }, cause))
    }

    /// Words for the tightest limit that a cgroup of the job's ran into.
    fn limit_reached(&self) -> Option<String> {
        let get = |subject, quantity| self.view.tally.get(subject, quantity);
        let pressed = self
            .view
            .cgroups()
            .filter(|cgroup| get(cgroup.0, LimitHits) + get(cgroup.0, MemoryStall) > 0.0);
        let limit = pressed.filter_map(|(_, cgroup)| cgroup.memory_limit_bytes).min()?;
        Some(format!(" under its cgroup's limit of {}", bytes(limit)))
    }

    /// Short of memory without reading anything again, as above a cgroup's `memory.high`.
    fn reclaiming(&self) -> Option<LimitVerdict> {
        let view = self.view;
        let stalls = view.cgroups().filter(|cgroup| cgroup.1.memory_limit_bytes.is_some());
        let pressure =
            stalls.map(|cgroup| view.tally.get(cgroup.0, MemoryStall)).fold(0.0, f64::max);
        let held_ns = pressure.min(view.sum(ReadWait) + view.sum(WriteWait));
        let share = ((view.sum(ReclaimTime) + held_ns) / view.ns()).min(1.0);
        let limit = self.limit_reached().unwrap_or_default();
        let why =
            format!("It waited {} of the time for memory to be freed{limit}.", percent(share));
        (share >= STALLED && view.duration_ns >= SHORTEST_NS)
            .then(|| LimitVerdict::new(PhaseLimit::Ram, sure_from(CLEARLY_STALLED, share), why))
    }
}
