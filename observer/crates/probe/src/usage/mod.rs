//! One process's faults, IO and waiting.

mod sampled_waits;

use observer_ebpf::{Accounted, CountAndTime, DiskCounters, Hook, Key, UsageCounters};
use observer_model::{Body, DiskIo, FileFaults, Pid, SECOND_NS, Waits};
use procfs::process::Process;

use self::sampled_waits::SampledWaits;
use crate::context::ProbeContext;
use crate::ebpf::tracepoints::{RECLAIM, SCHEDULER};

pub(crate) struct UsageTracker {
    /// What its threads had done before the attach.
    baseline: Accounted,
    /// The faults of the whole process by then, with those of the threads that had ended.
    faults_before: [u64; 2],
    waits: SampledWaits,
    reported: UsageCounters,
    files: Vec<(Key, String, u64)>,
    disks: Vec<(Key, String, DiskCounters)>,
}

pub(crate) fn waits(timed: CountAndTime) -> Waits {
    Waits { count: timed.count, total_ns: timed.total_ns }
}

/// The CPU time of all the process's threads. This is 0 once it has gone.
pub(crate) fn cpu_ns(pid: Pid) -> u64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both calls only write to what they are given.
    unsafe {
        if libc::clock_getcpuclockid(pid.0 as i32, &raw mut clock) == 0 {
            libc::clock_gettime(clock, &raw mut time);
        }
    }
    time.tv_sec as u64 * SECOND_NS + time.tv_nsec as u64
}

/// The process's minor and major faults.
fn faults(pid: Pid) -> Option<[u64; 2]> {
    Process::new(pid.0 as i32)
        .and_then(|process| process.stat())
        .ok()
        .map(|stat| [stat.minflt, stat.majflt])
}

impl UsageTracker {
    pub fn new(context: &ProbeContext, now_ns: u64) -> Self {
        let waits = SampledWaits::new(now_ns, context.hooks.attached_ns(Hook::Scheduler).is_some());
        let (baseline, faults_before, reported, files, disks) = Default::default();
        Self { baseline, faults_before, waits, reported, files, disks }
    }

    /// Leaves out what the process has done so far.
    pub fn start_from_now(&mut self, pid: Pid) {
        self.faults_before = faults(pid).unwrap_or_default();
        let threads = Process::new(pid.0 as i32).and_then(|process| process.tasks());
        for thread in threads.into_iter().flatten().flatten() {
            if let Ok(stat) = thread.stat() {
                self.baseline.minor_faults += stat.minflt;
                self.baseline.major_faults += stat.majflt;
            }
            if let Ok(io) = thread.io() {
                self.baseline.read_bytes += io.read_bytes;
                self.baseline.written_bytes += io.write_bytes;
            }
        }
    }

    /// The scheduler's hooks have just been resumed, or paused.
    pub fn set_watched(&mut self, now: &UsageCounters, is_watched: bool, now_ns: u64) {
        self.waits.set_watched(now, is_watched, now_ns);
    }

    /// Since the attach, with what went on while the scheduler's hooks were paused.
    fn totals(
        &self,
        context: &ProbeContext,
        pid: Pid,
        at_ns: u64,
        counted: &UsageCounters,
    ) -> UsageCounters {
        let mut now = self.waits.estimate(counted, at_ns);
        let (total, baseline, reported) =
            (&mut now.accounted, self.baseline, self.reported.accounted);
        // A thread's counts are added up as it leaves its CPU, so they can be far behind.
        let is_sampled = context
            .hooks
            .windowed(Hook::Scheduler, at_ns)
            .is_some_and(|span| span.end_ns.is_none());
        let polled = is_sampled.then(|| faults(pid)).flatten().unwrap_or_default();
        let [minor, major] =
            [0, 1].map(|kind| polled[kind].saturating_sub(self.faults_before[kind]));
        *total = Accounted {
            minor_faults: total
                .minor_faults
                .saturating_sub(baseline.minor_faults)
                .max(minor.max(reported.minor_faults)),
            major_faults: total
                .major_faults
                .saturating_sub(baseline.major_faults)
                .max(major.max(reported.major_faults)),
            read_bytes: total.read_bytes.saturating_sub(baseline.read_bytes),
            written_bytes: total.written_bytes.saturating_sub(baseline.written_bytes),
        };
        now
    }

    pub fn add_file(&mut self, key: Key, path: String) {
        self.files.push((key, path, 0));
    }

    pub fn add_disk(&mut self, key: Key, name: String) {
        self.disks.push((key, name, DiskCounters::default()));
    }

    /// Writes what has changed.
    pub fn report(
        &mut self,
        context: &mut ProbeContext,
        pid: Pid,
        at_ns: u64,
        counted: &UsageCounters,
    ) {
        let now = self.totals(context, pid, at_ns, counted);
        let before = std::mem::replace(&mut self.reported, now);
        if before != now {
            let Accounted { minor_faults, major_faults, read_bytes, written_bytes } = now.accounted;
            let measured = |signal, timed| context.has(signal).then(|| waits(timed));
            let usage = observer_model::Usage {
                pid,
                minor_faults,
                major_faults,
                read_bytes,
                written_bytes,
                run_queue: measured(SCHEDULER, now.run_queue),
                off_cpu: measured(SCHEDULER, now.off_cpu),
                uninterruptible: measured(SCHEDULER, now.uninterruptible),
                reclaim: measured(RECLAIM, now.reclaim),
            };
            context.emit(at_ns, Body::Usage(usage.into()));
        }
        let any_faults = before.accounted.major_faults != now.accounted.major_faults;
        for (key, path, reported) in self.files.iter_mut().filter(|file| any_faults || file.2 == 0)
        {
            if let Some(major_faults) =
                context.maps.files.get(*key).filter(|faults| faults != reported)
            {
                *reported = major_faults;
                context.emit(
                    at_ns,
                    Body::FileFaults(FileFaults { pid, path: path.clone(), major_faults }),
                );
            }
        }
        for (key, name, reported) in &mut self.disks {
            if let Some(counters) =
                context.maps.disks.get(*key).filter(|counters| counters != reported)
            {
                *reported = counters;
                let DiskCounters { read_bytes, written_bytes, requests, latency } = counters;
                let used = latency.iter().rposition(|&count| count != 0).map_or(0, |last| last + 1);
                let (disk, latency_histogram) = (name.clone(), latency[..used].to_vec());
                let io = DiskIo {
                    pid,
                    disk,
                    read_bytes,
                    written_bytes,
                    requests: waits(requests),
                    latency_histogram,
                };
                context.emit(at_ns, Body::DiskIo(io.into()));
            }
        }
    }

    pub fn release(self, context: &mut ProbeContext) {
        for (key, ..) in &self.files {
            context.maps.files.remove(*key);
        }
        for (key, ..) in &self.disks {
            context.maps.disks.remove(*key);
        }
    }
}
