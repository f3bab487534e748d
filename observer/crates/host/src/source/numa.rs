//! Where each watched process may run, and on which NUMA nodes its memory is.
//!
//! Reads `status` and `numa_maps` under `/proc/PID`, and gives [`Numa`].
//!
//! Reading `numa_maps` walks the target's page tables under its mmap lock, which holds up its every
//! `mmap` meanwhile. So it is read seldom, only where there are several nodes, and never of a large
//! process. For those, the cgroup's figure by node has to do.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use observer_model::{Body, NodeMemory, Numa, Pid};

use super::health::SourceCondition;
use super::pace::{ChangeFilter, IntervalTimer};
use super::polling::{NextPoll, Poll, PollOutcome, PolledSource};
use super::task;
use super::task::ProcEntry;
use super::watch::PerWatchedProcess;
use crate::text;

/// Jobs pin themselves early and seldom again. One process at most is walked in each period.
const PERIOD: Duration = Duration::from_secs(10);

/// How often one process is walked, or its unchanged record repeated.
const WALK_PERIOD: Duration = Duration::from_secs(300);

/// The lock is held for a whole mapping at a time, and this is half a million small pages: some
/// tens of milliseconds, should they all be in one.
const MAX_WALK_BYTES: u64 = 2 << 30;

/// A walk that takes longer is given up, and that process is not walked again.
const MAX_WALK_TIME: Duration = Duration::from_millis(100);

pub(super) struct NumaSource {
    root: PathBuf,
    /// Each node with its CPUs, once read.
    nodes: Option<Vec<(u32, Vec<u32>)>>,
    tracked: PerWatchedProcess<NumaProcess>,
}

#[derive(Default)]
struct NumaProcess {
    was_seen: bool,
    walked: IntervalTimer,
    is_too_slow: bool,
    changes: ChangeFilter<Numa>,
}

impl NumaSource {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), nodes: None, tracked: PerWatchedProcess::default() }
    }
}

impl PolledSource for NumaSource {
    const NAME: &'static str = "numa";
    const FOLLOWS_PROCESSES: bool = true;

    fn subject(&self) -> String {
        "/proc/PID/numa_maps".into()
    }

    fn poll(&mut self, poll: &Poll) -> PollOutcome {
        let nodes = self.nodes.get_or_insert_with(|| nodes(&self.root));
        let mut may_walk = nodes.len() > 1 && !poll.is_early && !poll.is_last;
        for (watched, tracked) in self.tracked.follow(&poll.hub.watched) {
            let was_seen = std::mem::replace(&mut tracked.was_seen, true);
            if was_seen && poll.is_early {
                continue;
            }
            let found = task::find(&self.root.join("proc"), watched);
            let Some(found) = found.filter(|found| !found.is_zombie) else { continue };
            let mut numa = allowed(watched.pid, &found.directory, nodes);
            let has_changed = tracked.changes.admit(poll, &numa, WALK_PERIOD);
            // At first sight a process has hardly any memory yet.
            if may_walk && was_seen && tracked.wants_walk(poll, &found) {
                may_walk = false;
                numa.resident = tracked.walk(poll, &found.directory).unwrap_or_default();
            }
            if has_changed || !numa.resident.is_empty() {
                poll.hub.emit_for(watched, Body::Numa(numa));
            }
        }
        let period = PERIOD.max(poll.hub.interval);
        let next =
            if self.tracked.is_empty() { NextPoll::WhenNeeded } else { NextPoll::Tick(period) };
        PollOutcome::new(SourceCondition::HEALTHY, next)
    }
}

impl NumaProcess {
    fn wants_walk(&self, poll: &Poll, found: &ProcEntry) -> bool {
        // `stat` counts no memory for a process whose main thread is gone, so ask the worker.
        let pages =
            task::TaskStat::read(&found.directory).map_or(u64::MAX, |stat| stat.resident_pages);
        let is_small = pages <= MAX_WALK_BYTES / text::page_bytes();
        is_small && !self.is_too_slow && self.walked.is_due(poll.now, WALK_PERIOD)
    }

    fn walk(&mut self, poll: &Poll, directory: &Path) -> Option<Vec<NodeMemory>> {
        self.walked.restart(poll.now);
        let began = Instant::now();
        let mut by_node = BTreeMap::<u32, u64>::new();
        // A small buffer, because the kernel holds the lock for as long as one read takes.
        let maps = BufReader::with_capacity(512, File::open(directory.join("numa_maps")).ok()?);
        for line in maps.split(b'\n') {
            self.is_too_slow = began.elapsed() > MAX_WALK_TIME;
            let line = line.ok().filter(|_| !self.is_too_slow)?;
            let line = String::from_utf8_lossy(&line);
            let page_kib = line.rsplit_once(" kernelpagesize_kB=").map(|(_, kib)| kib.parse());
            let page_bytes = text::KIB.saturating_mul(page_kib.and_then(Result::ok).unwrap_or(0));
            for (node, pages) in per_node(&line) {
                let bytes = by_node.entry(node).or_default();
                *bytes = bytes.saturating_add(pages.saturating_mul(page_bytes));
            }
        }
        Some(by_node.into_iter().map(|(node, bytes)| NodeMemory { node, bytes }).collect())
    }
}

/// The pairs in words such as `N0=12`.
pub(super) fn per_node(line: &str) -> impl Iterator<Item = (u32, u64)> {
    line.split(' ').filter_map(|word| {
        let (node, amount) = word.strip_prefix('N')?.split_once('=')?;
        Some((node.parse().ok()?, amount.parse().ok()?))
    })
}

/// Each node, with its CPUs.
pub(super) fn nodes(root: &Path) -> Vec<(u32, Vec<u32>)> {
    let directory = root.join("sys/devices/system/node");
    let cpus = |node| text::list(&text::read(directory.join(format!("node{node}/cpulist"))));
    text::numbered(&directory, "node").into_iter().map(|node| (node, cpus(node))).collect()
}

fn allowed(pid: Pid, directory: &Path, nodes: &[(u32, Vec<u32>)]) -> Numa {
    let status = text::read(directory.join("status"));
    let allowed_cpus = text::line(&status, "Cpus_allowed_list");
    let cpus = text::list(allowed_cpus.unwrap_or_default());
    let is_allowed = |cpu: &u32| cpus.binary_search(cpu).is_ok();
    let cpu_nodes = nodes.iter().filter(|(_, cpus)| cpus.iter().any(is_allowed));
    Numa {
        pid,
        allowed_cpus: allowed_cpus.map(Into::into),
        allowed_cpu_count: allowed_cpus.map(|_| cpus.len() as u32),
        cpu_nodes: cpu_nodes.map(|&(node, _)| node).collect(),
        memory_nodes: text::list(text::line(&status, "Mems_allowed_list").unwrap_or_default()),
        resident: Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixture::{FakeMachine, only};
    use super::*;

    /// The records of three polls of one process.
    fn records(node_cpus: &[&str], resident_pages: u64) -> Vec<Numa> {
        let mut machine = FakeMachine::new();
        for (node, cpus) in node_cpus.iter().enumerate() {
            machine.write(&format!("sys/devices/system/node/node{node}/cpulist"), cpus);
        }
        machine.add_process(9);
        machine.write_stat("proc/9", 'S', &[(24, resident_pages)]);
        machine.write("proc/9/status", "Cpus_allowed_list:\t4-5,7\nMems_allowed_list:\t0-1\n");
        machine.write(
            "proc/9/numa_maps",
            b"1000 default file=/\xff N0=1 N1=2 kernelpagesize_kB=4\n2000 default\n\
              3000 bind:1 huge N1=1 kernelpagesize_kB=2048\n",
        );
        let mut source = NumaSource::new(machine.root());
        (0..3).flat_map(|_| only!(Numa, machine.poll(&mut source))).collect()
    }

    #[test]
    fn memory_is_summed_by_node_once() {
        let [first, second] = &records(&["0-3", "4-7"], 10)[..] else { panic!() };
        assert_eq!((first.allowed_cpu_count, &first.cpu_nodes[..]), (Some(3), &[1][..]));
        let bytes: Vec<_> = second.resident.iter().map(|node| node.bytes).collect();
        assert_eq!(bytes, [4096, 8192 + (2 << 20)]);
    }

    #[test]
    fn a_large_process_or_a_single_node_is_not_walked() {
        for records in [records(&["0-3", "4-7"], 1 << 30), records(&["0-7"], 10)] {
            assert!(records.len() == 1 && records[0].resident.is_empty());
        }
    }
}
