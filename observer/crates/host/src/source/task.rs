//! Finding a watched process under `/proc`, and making sure that it is the same one.

use std::path::{Path, PathBuf};

use observer_model::{Pid, SECOND_NS};
use rustix::param::clock_ticks_per_second;
use rustix::time::{ClockId, clock_gettime};

use super::text;
use super::watch::Watched;

/// Bounds the work on a target that leaks descriptors. GPUs are opened early, so they come first.
const MAX_DESCRIPTORS: usize = 4096;

/// The figures that we use from a `stat` file.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Stat {
    /// For a process, this is about its main thread alone.
    pub has_exited: bool,
    pub minor_faults: u64,
    pub major_faults: u64,
    /// Grows whenever it reaps a child, since no child lives without a fault.
    pub reaped_faults: u64,
    pub user_ns: u64,
    pub system_ns: u64,
    pub reaped_cpu_ns: u64,
    pub thread_count: u32,
    pub start_ticks: u64,
    pub resident_pages: u64,
    pub parent: Pid,
    /// It has not run `exec` since its fork, so it may share its parent's pages.
    pub is_forked: bool,
    /// A command of ours before its exec, whose memory is still a copy of ours.
    pub is_held: bool,
}

impl Stat {
    pub fn read(directory: &Path) -> Option<Self> {
        let text = text::read(directory.join("stat"));
        // The name before this can hold anything, brackets and spaces too.
        let fields: Vec<_> = text.rsplit_once(')')?.1.split_ascii_whitespace().take(22).collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        let parent = Pid(field(4)?.try_into().ok()?);
        let is_forked = field(9)? & libc::PF_FORKNOEXEC as u64 != 0;
        Some(Self {
            has_exited: matches!(*fields.first()?, "Z" | "X"),
            minor_faults: field(10)?,
            major_faults: field(12)?,
            reaped_faults: field(11)?.wrapping_add(field(13)?),
            user_ns: field(14)?.saturating_mul(tick_ns()),
            system_ns: field(15)?.saturating_mul(tick_ns()),
            reaped_cpu_ns: field(16)?.saturating_add(field(17)?).saturating_mul(tick_ns()),
            thread_count: field(20)?.try_into().ok()?,
            start_ticks: field(22)?,
            resident_pages: field(24)?,
            parent,
            is_forked,
            is_held: is_forked && parent.0 == std::process::id(),
        })
    }
}

/// A watched process that still exists.
pub(super) struct Found {
    pub stat: Stat,
    /// Where to read about it: `/proc/PID`, or a live thread's `/proc/TID` once the main thread is
    /// gone, because memory, files and cgroups can only be seen through a live one.
    pub directory: PathBuf,
    /// It has ended, and waits to be reaped.
    pub is_zombie: bool,
}

pub(super) fn find(proc: &Path, watched: &Watched) -> Option<Found> {
    let directory = proc.join(watched.pid.to_string());
    let stat = Stat::read(&directory).filter(|stat| stat.start_ticks <= watched.since_ticks)?;
    if !stat.has_exited {
        return Some(Found { stat, directory, is_zombie: false });
    }
    let worker = text::numbered(directory.join("task"), "").into_iter().find(|tid| {
        Stat::read(&directory.join(format!("task/{tid}"))).is_some_and(|stat| !stat.has_exited)
    });
    let directory = worker.map_or(directory, |tid| proc.join(tid.to_string()));
    Some(Found { stat, directory, is_zombie: worker.is_none() })
}

/// The descriptors, of the process in `directory`, whose path starts with `prefix`.
pub(super) fn descriptors(directory: &Path, prefix: &str) -> Vec<u32> {
    let entries = std::fs::read_dir(directory.join("fd")).into_iter().flatten().flatten();
    let matching = entries.take(MAX_DESCRIPTORS).filter(|entry| {
        entry.path().read_link().is_ok_and(|target| target.to_string_lossy().starts_with(prefix))
    });
    matching.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The unit of times in procfs.
pub(super) fn tick_ns() -> u64 {
    SECOND_NS / clock_ticks_per_second()
}

/// Now, on the scale of [`Stat::start_ticks`].
pub(super) fn ticks_since_boot() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    (time.tv_sec as u64 * SECOND_NS + time.tv_nsec as u64) / tick_ns()
}
