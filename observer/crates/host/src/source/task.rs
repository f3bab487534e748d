//! Finding a watched process under `/proc`, and making sure that it is the same one.

use std::path::{Path, PathBuf};

use observer_model::Pid;
use procfs::FromRead;

use super::watch::WatchedProcess;
use crate::clock::tick_ns;
use crate::text;

/// Bounds the work on a target that leaks descriptors. GPUs are opened early, so they come first.
const MAX_DESCRIPTORS: usize = 4096;

/// The figures that we use from a `stat` file.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct TaskStat {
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

impl TaskStat {
    pub fn read(directory: &Path) -> Option<Self> {
        let text = text::read(directory.join("stat"));
        let stat = procfs::process::Stat::from_read(text.as_bytes()).ok()?;
        let parent = Pid(stat.ppid.try_into().ok()?);
        let is_forked = stat.flags & libc::PF_FORKNOEXEC as u32 != 0;
        let time_ns = |ticks: u64| ticks.saturating_mul(tick_ns());
        Some(Self {
            has_exited: matches!(stat.state, 'Z' | 'X'),
            minor_faults: stat.minflt,
            major_faults: stat.majflt,
            reaped_faults: stat.cminflt.wrapping_add(stat.cmajflt),
            user_ns: time_ns(stat.utime),
            system_ns: time_ns(stat.stime),
            reaped_cpu_ns: time_ns(stat.cutime.saturating_add(stat.cstime).try_into().ok()?),
            thread_count: stat.num_threads.try_into().ok()?,
            start_ticks: stat.starttime,
            resident_pages: stat.rss,
            parent,
            is_forked,
            is_held: is_forked && parent.0 == std::process::id(),
        })
    }
}

/// A watched process that still exists.
pub(super) struct ProcEntry {
    pub stat: TaskStat,
    /// Where to read about it: `/proc/PID`, or a live thread's `/proc/TID` once the main thread is
    /// gone, because memory, files and cgroups can only be seen through a live one.
    pub directory: PathBuf,
    /// It has ended, and waits to be reaped.
    pub is_zombie: bool,
}

pub(super) fn find(proc: &Path, watched: &WatchedProcess) -> Option<ProcEntry> {
    let directory = proc.join(watched.pid.to_string());
    let stat = TaskStat::read(&directory).filter(|stat| stat.start_ticks <= watched.since_ticks)?;
    if !stat.has_exited {
        return Some(ProcEntry { stat, directory, is_zombie: false });
    }
    let worker = text::numbered(directory.join("task"), "").into_iter().find(|tid| {
        TaskStat::read(&directory.join(format!("task/{tid}"))).is_some_and(|stat| !stat.has_exited)
    });
    let directory = worker.map_or(directory, |tid| proc.join(tid.to_string()));
    Some(ProcEntry { stat, directory, is_zombie: worker.is_none() })
}

/// The descriptors, of the process in `directory`, whose path starts with `prefix`.
pub(super) fn descriptors(directory: &Path, prefix: &str) -> Vec<u32> {
    let entries = std::fs::read_dir(directory.join("fd")).into_iter().flatten().flatten();
    let matching = entries.take(MAX_DESCRIPTORS).filter(|entry| {
        entry.path().read_link().is_ok_and(|target| target.to_string_lossy().starts_with(prefix))
    });
    matching.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
