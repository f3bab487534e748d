//! Processes that the kernel killed for lack of host memory.
//!
//! With eBPF the kernel names its victim. Without, a rise in a cgroup's counter is matched to a
//! process in it that died at about that time.

use std::cmp::Reverse;
use std::collections::VecDeque;

use observer_model::text::clipped;
use observer_model::units::{bytes, count, duration};
use observer_model::{Body, CgroupSample, Pid, Pool, Process, Record, SECOND_NS};

use super::{AlarmQueue, OomAlarm, OomContext, OomSource, explain};
use crate::bounded::TopMap;
use crate::code::PoolHolders;
use crate::finding::who;
use crate::layers::MemoryLevel;
use crate::{Confidence, Finding, Severity};

/// Of kills, and of the deaths and rises that wait for each other.
const KEPT: usize = 16;
/// As many as a session samples.
const CGROUPS: usize = 64;
/// A sample lists no more of its processes than this, so a full list rules nobody out.
const LISTED_PIDS: usize = 16;
/// How many processes are named as holders.
const HOLDERS: usize = 4;
/// How late, beyond one interval, a counter may be read.
const POLL_NS: u64 = 3 * SECOND_NS;
/// A victim with hundreds of GiB takes this long to give them back and exit.
const TEARDOWN_NS: u64 = 15 * SECOND_NS;

#[derive(Debug, Default)]
pub(super) struct OomKills {
    /// The first are kept, since later ones follow from them.
    kills: Vec<OomVictim>,
    /// Deaths that may have been kills.
    suspects: VecDeque<OomVictim>,
    rises: VecDeque<KillCountRise>,
    cgroups: TopMap<String, KillCgroup, CGROUPS>,
    /// Available and total.
    host_bytes: Option<(u64, u64)>,
    cut: bool,
}

#[derive(Clone, Debug)]
struct KillCgroup {
    path: String,
    is_ancestor: bool,
    /// The last that it had.
    pids: Vec<Pid>,
    used_bytes: Option<u64>,
    limit_bytes: Option<u64>,
    kills: u64,
}

#[derive(Debug)]
struct KillCountRise {
    at_ns: u64,
    count: u64,
    cgroup: KillCgroup,
}

#[derive(Debug)]
struct OomVictim {
    at_ns: u64,
    process: Process,
    confidence: Confidence,
    /// The kernel named it, so no counter was needed.
    was_named: bool,
    history: Vec<(u64, MemoryLevel)>,
    lines: PoolHolders,
    /// The job's other processes that held the most, with their ranks.
    holders: Vec<(Pid, Option<u32>, u64)>,
    /// Of those that limit it, the fullest.
    cgroup: Option<KillCgroup>,
    host_bytes: Option<(u64, u64)>,
}

impl KillCgroup {
    fn may_hold(&self, process: &Process) -> bool {
        self.pids.len() >= LISTED_PIDS
            || self.pids.iter().any(|&pid| pid == process.pid || Some(pid) == process.parent)
    }
}

impl KillCountRise {
    fn may_be_of(&self, death: &OomVictim, known: &OomContext) -> bool {
        let earliest_ns = self.at_ns.saturating_sub(POLL_NS.saturating_add(known.interval_ns));
        (earliest_ns..=self.at_ns.saturating_add(TEARDOWN_NS)).contains(&death.at_ns)
            && self.cgroup.may_hold(&death.process)
    }

    fn is_explained(&self, kills: &[OomVictim], known: &OomContext) -> bool {
        kills.iter().filter(|kill| self.may_be_of(kill, known)).count() as u64 >= self.count
    }
}

impl OomKills {
    pub fn push(&mut self, record: &Record, known: &OomContext, alarms: &mut AlarmQueue) {
        let at_ns = record.timestamp_ns;
        match &record.body {
            Body::HostSample(host) => {
                self.host_bytes = host.memory_available_bytes.zip(host.memory_total_bytes);
            }
            Body::CgroupSample(sample) => {
                self.sample(at_ns, sample, known);
                self.match_up(known, alarms);
            }
            Body::OomKill(kill) => {
                if let Some(death) = self.death(at_ns, kill.pid, Confidence::High, known) {
                    self.confirm(OomVictim { was_named: true, ..death }, known, alarms);
                }
            }
            Body::Exit(exit) if !known.sees_kills && exit.code.is_none() => {
                let confidence = match exit.signal {
                    Some(libc::SIGKILL) => Confidence::High,
                    Some(_) => return,
                    None => Confidence::Medium,
                };
                let death = self.death(at_ns, exit.pid, confidence, known);
                death.into_iter().for_each(|death| add(&mut self.suspects, death));
                self.match_up(known, alarms);
            }
            _ => {}
        }
    }

    fn sample(&mut self, at_ns: u64, sample: &CgroupSample, known: &OomContext) {
        let path = clipped(&sample.path);
        let earlier = self.cgroups.take(&path);
        let kills = sample.oom_kills.unwrap_or(0);
        // The first sample of a journal whose start was removed has kills from any time.
        let count = earlier.as_ref().map_or(0, |earlier| kills.saturating_sub(earlier.kills));
        let pids = match earlier {
            // The victim has left by now.
            Some(earlier) if sample.pids.is_empty() || count > 0 => {
                earlier.pids.into_iter().chain(sample.pids.clone()).collect()
            }
            _ => sample.pids.clone(),
        };
        let mut cgroup = KillCgroup {
            path: path.clone(),
            is_ancestor: sample.ancestor,
            pids,
            used_bytes: sample.memory_bytes,
            limit_bytes: sample.memory_limit_bytes,
            kills,
        };
        cgroup.pids.sort();
        cgroup.pids.dedup();
        cgroup.pids.truncate(LISTED_PIDS);
        let rise = KillCountRise { at_ns, count, cgroup: cgroup.clone() };
        for death in self.kills.iter_mut().chain(&mut self.suspects) {
            if cgroup.limit_bytes.is_none() || !rise.may_be_of(death, known) {
                continue;
            }
            // A job that dies young is sampled only afterwards, when its memory is gone.
            death.cgroup.get_or_insert_with(|| KillCgroup { used_bytes: None, ..cgroup.clone() });
        }
        if count > 0 && !known.sees_kills {
            add(&mut self.rises, rise);
        }
        self.cgroups.put(path, at_ns, cgroup);
    }

    /// `None` for a death that is already known.
    fn death(
        &self,
        at_ns: u64,
        pid: Pid,
        confidence: Confidence,
        known: &OomContext,
    ) -> Option<OomVictim> {
        let victim = known.processes.holder(pid, at_ns)?;
        let is_repeat = |it: &OomVictim| it.process.pid == pid && it.at_ns >= victim.start_ns;
        if self.kills.iter().chain(&self.suspects).any(is_repeat) {
            return None;
        }
        let others = known.processes.running().filter(|it| it.pid != pid);
        let mut holders: Vec<_> =
            others.filter_map(|it| Some((it.pid, it.rank(), it.resident_bytes()?))).collect();
        holders.sort_by_key(|&(.., bytes)| Reverse(bytes));
        holders.truncate(HOLDERS - 1);
        let process = victim.who();
        let limiters = self.cgroups.values().filter(|it| it.may_hold(&process));
        let room =
            |it: &KillCgroup| Some(it.limit_bytes?.saturating_sub(it.used_bytes.unwrap_or(0)));
        let fullest = limiters.filter_map(|it| Some((room(it)?, it))).min_by_key(|&(room, _)| room);
        Some(OomVictim {
            at_ns,
            confidence,
            was_named: false,
            history: victim.resident_history(),
            lines: victim.code.holders(Pool::HostTensors),
            holders,
            cgroup: fullest.map(|(_, it)| it.clone()),
            host_bytes: self.host_bytes,
            process,
        })
    }

    fn match_up(&mut self, known: &OomContext, alarms: &mut AlarmQueue) {
        loop {
            let open = self.rises.iter().filter(|rise| !rise.is_explained(&self.kills, known));
            let fits = |death: &OomVictim| open.clone().any(|rise| rise.may_be_of(death, known));
            // The kernel picks the largest.
            let likeliest = (self.suspects.iter().enumerate().filter(|(_, death)| fits(death)))
                .max_by_key(|(_, death)| (death.confidence, death.level().held_bytes));
            let Some((position, _)) = likeliest else { return };
            let Some(death) = self.suspects.remove(position) else { return };
            self.confirm(death, known, alarms);
        }
    }

    fn confirm(&mut self, kill: OomVictim, known: &OomContext, alarms: &mut AlarmQueue) {
        if self.kills.len() >= KEPT {
            self.cut = true;
            return;
        }
        alarms.raise(kill.at_ns, None, || OomAlarm {
            at_ns: kill.at_ns,
            process: kill.process.clone(),
            witness: OomSource::Kernel,
            place: None,
            is_hip: false,
            usable_bytes: None,
            total_bytes: kill.cgroup.as_ref().and_then(|it| it.limit_bytes),
            level: kill.level(),
            history: kill.history.clone(),
            finding: kill.finding(known.start_ns),
        });
        self.kills.push(kill);
    }

    pub fn findings(&self, known: &OomContext) -> Vec<Finding> {
        // A cgroup without a limit, or one further up, is shared with who knows what.
        let unexplained = self.rises.iter().find(|rise| {
            let is_the_jobs = rise.cgroup.limit_bytes.is_some() && !rise.cgroup.is_ancestor;
            is_the_jobs && !self.kills.iter().any(|kill| rise.may_be_of(kill, known))
        });
        let kills = self.kills.iter().map(|kill| kill.finding(known.start_ns));
        kills.chain(unexplained.map(|rise| rise.finding(known.start_ns))).collect()
    }

    pub fn is_cut(&self) -> bool {
        self.cut
    }
}

fn add<T>(recent: &mut VecDeque<T>, item: T) {
    if recent.len() >= KEPT {
        recent.pop_front();
    }
    recent.push_back(item);
}

impl OomVictim {
    fn level(&self) -> MemoryLevel {
        self.history.last().map(|&(_, level)| level).unwrap_or_default()
    }

    fn finding(&self, start_ns: u64) -> Finding {
        let (pid, rank) = (self.process.pid, self.process.rank.map(|it| it.rank));
        let title = format!("{} was killed for lack of host memory", who(pid, rank));
        let when = duration(self.at_ns.saturating_sub(start_ns));
        let held = self.history.last().map(|(_, level)| level.held_bytes);
        let others = self
            .holders
            .iter()
            .map(|&(pid, rank, n)| format!("{} held {}", who(pid, rank), bytes(n)));
        let holders: Vec<_> = held
            .map(|n| format!("it held {} of anonymous and shared memory", bytes(n)))
            .into_iter()
            .chain(others)
            .collect();
        let holders = match holders.is_empty() {
            true => "It died before its memory was sampled.".into(),
            false => format!("When last sampled, {}.", holders.join(", ")),
        };
        let (kind, evidence) = match self.was_named {
            true => ("oom_kill", "the kernel named it as its victim"),
            false => ("cgroup_sample", "it died as its cgroup's count of OOM kills rose"),
        };
        let limiter = self.cgroup.as_ref();
        let growing = self.lines.lines.iter().find(|line| line.bytes_per_second.is_some());
        let next_step = match (growing, limiter) {
            (Some(line), _) => format!("Find what keeps the memory from {} alive.", line.place),
            (None, Some(_)) => {
                "Raise the job's memory limit, or use fewer workers and smaller buffers.".into()
            }
            _ => "See what else used this host's memory (`dmesg` lists it), or use fewer workers."
                .into(),
        };
        let finding = Finding::new("host_oom_kill", Severity::Critical, self.confidence, title)
            .say(format!(
                "At {when}, the kernel's OOM killer ended `{}`.",
                short(&self.process.command)
            ))
            .say(self.limit())
            .say(holders)
            .say(explain::lines(&self.lines))
            .next_step(next_step)
            .evidence(kind, (self.at_ns, self.at_ns), evidence)
            .about(pid, rank)
            .metric("limit_bytes", limiter.and_then(|it| it.limit_bytes))
            .metric("process_bytes", held)
            .sites(self.lines.lines.clone());
        let last = self.history.last().copied().unwrap_or_default();
        explain::with_trend(finding, "process_sample", &self.history, last)
    }

    fn limit(&self) -> String {
        let host = self.host_bytes.map(|(available, total)| {
            format!("; the host had {} of {} available", bytes(available), bytes(total))
        });
        let host = host.unwrap_or_default();
        let Some(KillCgroup { path, used_bytes, limit_bytes: Some(limit), .. }) = &self.cgroup
        else {
            return format!("No cgroup limit was seen{host}.");
        };
        let used = used_bytes.map(|n| format!(", with {} last seen in use", bytes(n)));
        let used = used.unwrap_or_default();
        format!("Its cgroup {path} has a limit of {}{used}{host}.", bytes(*limit))
    }
}

/// The start of a command line.
fn short(command: &str) -> String {
    match command.split_at(command.floor_char_boundary(60)) {
        (whole, "") => whole.into(),
        (start, _) => format!("{start}..."),
    }
}

impl KillCountRise {
    fn finding(&self, start_ns: u64) -> Finding {
        let KillCgroup { path, limit_bytes, .. } = &self.cgroup;
        let title = "a process in the job's cgroup was killed for lack of host memory";
        let (when, limit) =
            (duration(self.at_ns.saturating_sub(start_ns)), limit_bytes.unwrap_or(0));
        Finding::new("host_oom_kill", Severity::Warning, Confidence::Low, title)
            .say(format!(
                "At {when}, the kernel killed in {path}, which has a limit of {}.",
                bytes(limit)
            ))
            .say("No observed process died then, so the victim was short-lived or not the job's.")
            .next_step("Observe with eBPF, which names the victim, or look in `dmesg`.")
            .evidence(
                "cgroup_sample",
                (self.at_ns, self.at_ns),
                format!("the cgroup counted {}", count(self.count, "OOM kill")),
            )
            .metric("limit_bytes", *limit_bytes)
    }
}
