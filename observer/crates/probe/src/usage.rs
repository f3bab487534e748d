//! One process's faults, IO and waiting.

use std::collections::HashMap;
use std::path::Path;

use observer_ebpf::{Accounted, DiskCounters, Hook, Key, Timed, UsageCounters};
use observer_model::{Body, DiskIo, FileFaults, Pid, SECOND_NS, Waits};
use procfs::process::Process;

use super::Kit;
use super::load::{RECLAIM, SCHEDULER};
use super::sampled_waits::SampledWaits;

/// Container hosts have a few hundred mounts, on far fewer devices.
const MAX_DEVICES: usize = 1024;

pub(super) struct Usage {
    /// What its threads had done before the attach.
    baseline: Accounted,
    /// The faults of the whole process by then, with those of the threads that had ended.
    faults_before: [u64; 2],
    waits: SampledWaits,
    reported: UsageCounters,
    files: Vec<(Key, String, u64)>,
    disks: Vec<(Key, String, DiskCounters)>,
}

pub(super) fn waits(timed: Timed) -> Waits {
    Waits { count: timed.count, total_ns: timed.total_ns }
}

/// Of all its threads. 0 once it has gone.
pub(super) fn cpu_ns(pid: Pid) -> u64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both calls only write to what they are given.
    unsafe {
        if libc::clock_getcpuclockid(pid.0 as i32, &raw mut clock) == 0 {
            libc::clock_gettime(clock, &raw mut time);
        }
    }
    time.tv_sec as u64 * SECOND_NS + time.tv_nsec as u64
}

/// Minor and major.
fn faults(pid: Pid) -> Option<[u64; 2]> {
    Process::new(pid.0 as i32).and_then(|it| it.stat()).ok().map(|it| [it.minflt, it.majflt])
}

impl Usage {
    pub fn new(kit: &Kit, now_ns: u64) -> Self {
        let waits = SampledWaits::new(now_ns, kit.hooks.attached_ns(Hook::Scheduler).is_some());
        let (baseline, faults_before, reported, files, disks) = Default::default();
        Self { baseline, faults_before, waits, reported, files, disks }
    }

    /// Leaves out what the process has done so far.
    pub fn start_from_now(&mut self, pid: Pid) {
        self.faults_before = faults(pid).unwrap_or_default();
        let threads = Process::new(pid.0 as i32).and_then(|it| it.tasks());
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
    fn totals(&self, kit: &Kit, pid: Pid, at_ns: u64, counted: &UsageCounters) -> UsageCounters {
        let mut now = self.waits.estimate(counted, at_ns);
        let (total, baseline, reported) =
            (&mut now.accounted, self.baseline, self.reported.accounted);
        // A thread's counts are added up as it leaves its CPU, so they can be far behind.
        let is_sampled =
            kit.hooks.windowed(Hook::Scheduler, at_ns).is_some_and(|it| it.end_ns.is_none());
        let polled = is_sampled.then(|| faults(pid)).flatten().unwrap_or_default();
        let [minor, major] = [0, 1].map(|it| polled[it].saturating_sub(self.faults_before[it]));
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
    pub fn report(&mut self, kit: &mut Kit, pid: Pid, at_ns: u64, counted: &UsageCounters) {
        let now = self.totals(kit, pid, at_ns, counted);
        let before = std::mem::replace(&mut self.reported, now);
        if before != now {
            let Accounted { minor_faults, major_faults, read_bytes, written_bytes } = now.accounted;
            let measured = |signal, timed| kit.has(signal).then(|| waits(timed));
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
            kit.emit(at_ns, Body::Usage(usage.into()));
        }
        let any_faults = before.accounted.major_faults != now.accounted.major_faults;
        for (key, path, reported) in self.files.iter_mut().filter(|it| any_faults || it.2 == 0) {
            if let Some(major_faults) = kit.maps.files.get(*key).filter(|it| it != reported) {
                *reported = major_faults;
                kit.emit(
                    at_ns,
                    Body::FileFaults(FileFaults { pid, path: path.clone(), major_faults }),
                );
            }
        }
        for (key, name, reported) in &mut self.disks {
            if let Some(counters) = kit.maps.disks.get(*key).filter(|it| it != reported) {
                *reported = counters;
                let DiskCounters { read_bytes, written_bytes, requests, latency } = counters;
                let used = latency.iter().rposition(|&it| it != 0).map_or(0, |it| it + 1);
                let (disk, latency_histogram) = (name.clone(), latency[..used].to_vec());
                let io = DiskIo {
                    pid,
                    disk,
                    read_bytes,
                    written_bytes,
                    requests: waits(requests),
                    latency_histogram,
                };
                kit.emit(at_ns, Body::DiskIo(io.into()));
            }
        }
    }

    pub fn release(self, kit: &mut Kit) {
        self.files.iter().for_each(|(key, ..)| kit.maps.files.remove(*key));
        self.disks.iter().for_each(|(key, ..)| kit.maps.disks.remove(*key));
    }
}

/// Where each file system is mounted for the observer, by the kernel's number for its device.
#[derive(Default)]
pub(super) struct Mounts(HashMap<u64, Vec<(String, String)>>);

impl Mounts {
    /// From a path within a file system. It stays as it is where we have no mount that shows it.
    pub fn full_path(&mut self, device: u64, within: String) -> String {
        if self.0.len() >= MAX_DEVICES {
            self.0.clear();
        }
        let mounts = self.0.entry(device).or_insert_with(|| {
            let number = format!("{}:{}", device >> 20, device & 0xf_ffff);
            let mut mounts = observer_host::mounts::own().unwrap_or_default();
            mounts.retain(|mount| mount.device == number);
            let trimmed = |path: &Path| path.to_string_lossy().trim_end_matches('/').to_owned();
            mounts.iter().map(|mount| (trimmed(&mount.root), trimmed(&mount.point))).collect()
        });
        let through = |(root, point): &(String, String)| {
            let rest =
                within.strip_prefix(root).filter(|it| it.is_empty() || it.starts_with('/'))?;
            Some(format!("{point}{rest}"))
        };
        mounts.iter().find_map(through).unwrap_or(within)
    }
}
