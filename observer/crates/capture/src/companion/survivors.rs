//! The processes of a job that are alive when its observer has gone.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use observer_host::target::{Invocation, ProcView, all_pids, start_ticks};
use observer_model::Pid;
use procfs::process::Process;
use rustix::process::{Signal, kill_process};

use super::CompanionSetup;
use crate::markers;

/// The command, any process that has its marker file in its environment, and their descendants.
pub(super) struct SurvivingProcesses<'a> {
    setup: &'a CompanionSetup,
    /// With the time of its start, by which it is told from a later holder of the pid.
    known: BTreeMap<Pid, u64>,
}

impl<'a> SurvivingProcesses<'a> {
    pub fn find(setup: &'a CompanionSetup) -> Self {
        let mut survivors = Self { setup, known: [(setup.command, setup.start_ticks)].into() };
        survivors.rescan();
        survivors
    }

    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    /// It reads all of `/proc` only when the known ones have gone.
    pub fn remain(&mut self) -> bool {
        if !self.known.iter().any(|(&pid, &ticks)| is_alive(pid, ticks)) {
            self.rescan();
        }
        !self.is_empty()
    }

    pub fn rescan(&mut self) {
        self.known.retain(|&pid, &mut ticks| is_alive(pid, ticks));
        let stats = all_pids().filter_map(|pid| Process::new(pid.0 as i32).ok()?.stat().ok());
        let mut stats =
            Vec::from_iter(stats.filter(|stat| stat.starttime >= self.setup.start_ticks));
        // So that parents come before their children.
        stats.sort_by_key(|stat| (stat.starttime, stat.pid));
        for stat in stats {
            let pid = Pid(stat.pid as u32);
            let is_child = self.known.contains_key(&Pid(stat.ppid as u32));
            if ProcView::live(pid).is_some_and(|view| is_child || self.names_our_markers(view)) {
                self.known.insert(pid, stat.starttime);
            }
        }
    }

    pub fn signal(&self, signal: Signal) {
        for (pid, _) in self.known.iter().filter(|(pid, ticks)| is_alive(**pid, **ticks)) {
            if let Some(pid) = rustix::process::Pid::from_raw(pid.0 as i32) {
                // It may have exited.
                let _ = kill_process(pid, signal);
            }
        }
    }

    fn names_our_markers(&self, view: ProcView) -> bool {
        self.setup.markers.as_deref().is_some_and(|path| {
            Invocation::of(view).variable(markers::VARIABLE).map(OsStr::new) == Some(path)
        })
    }
}

fn is_alive(pid: Pid, ticks: u64) -> bool {
    start_ticks(pid) == Some(ticks) && ProcView::live(pid).is_some()
}
