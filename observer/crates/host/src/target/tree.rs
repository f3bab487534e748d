//! Finding processes and their descendants in `/proc`.

use std::collections::BTreeMap;
use std::fs;

use observer_model::Pid;
use procfs::process::{Process, StatFlags};

use super::{ProcView, TargetError};
use crate::clock::{boottime_ns, tick_ns};
use crate::text;

/// In another pid namespace's `/proc`, our pids would name other processes.
pub fn require_own_proc() -> Result<(), TargetError> {
    let is_own = fs::read_link("/proc/self").ok() == Some(std::process::id().to_string().into());
    if is_own { Ok(()) } else { Err(TargetError::ForeignProc) }
}

/// The process that a user means by `id`, which may be one of its threads.
pub fn process_of(id: Pid) -> Result<Pid, TargetError> {
    require_own_proc()?;
    let missing = || TargetError::NoSuchProcess(id);
    let status = ProcView::main_thread(id).read("status", 4096).map_err(|_| missing())?;
    let group = text::field(&String::from_utf8_lossy(&status), "Tgid");
    let pid = Pid(group.ok_or_else(missing)? as u32);
    let flags = stat(pid).ok_or_else(missing)?.flags;
    if pid.0 == std::process::id() || flags & StatFlags::PF_KTHREAD.bits() != 0 {
        return Err(TargetError::NotObservable(pid));
    }
    ProcView::live(pid).map(|_| pid).ok_or_else(missing)
}

pub fn parent_of(pid: Pid) -> Option<Pid> {
    Some(Pid(stat(pid)?.ppid as u32))
}

/// In clock ticks since boot.
pub fn start_ticks(pid: Pid) -> Option<u64> {
    Some(stat(pid)?.starttime)
}

pub fn started_ago_ns(pid: Pid) -> Option<u64> {
    boottime_ns().checked_sub(start_ticks(pid)? * tick_ns())
}

fn stat(pid: Pid) -> Option<procfs::process::Stat> {
    Process::new(pid.0.try_into().ok()?).ok()?.stat().ok()
}

/// Every process but this one.
pub fn all_pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| pid != std::process::id()).map(Pid)
}

/// Remembers each process's parent, so that looking again reads only the new ones.
#[derive(Default)]
pub struct Descendants {
    parents: BTreeMap<Pid, Pid>,
}

impl Descendants {
    /// The running children of known processes that are not known themselves, with their parents.
    pub fn children(&mut self, known: impl Fn(Pid) -> bool) -> Vec<(Pid, Pid)> {
        let parent = |pid| self.parents.get(&pid).copied().or_else(|| parent_of(pid));
        self.parents = all_pids().filter_map(|pid| Some((pid, parent(pid)?))).collect();
        (self.parents.iter().map(|(&child, &parent)| (child, parent)))
            .filter(|&(child, parent)| {
                // What we remember may be of an earlier holder of the pid.
                let is_still_so = || parent_of(child) == Some(parent);
                known(parent) && !known(child) && is_still_so() && ProcView::live(child).is_some()
            })
            .collect()
    }
}
