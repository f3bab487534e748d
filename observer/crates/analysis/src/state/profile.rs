//! Where the sampled threads were.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use observer_model::text::clipped;
use observer_model::{Body, Frame, HealthState, PROFILER, Pid, Record, blame};

use crate::numbers::{share, total};
use crate::summary::{ProcessProfile, ProfileEntry, ProfileStack, ProfileSummary, Summary};

/// How many of the busiest processes keep their profile, also after they have left the process table.
const PROCESSES: usize = 32;
/// How many entries of each of a process's lists are shown, and how many are kept at least.
const ENTRIES: (usize, usize) = (10, 256);
/// The same for stacks.
const STACKS: (usize, usize) = (5, 32);
/// Of each of those, the innermost. The records have them all.
const FRAMES: usize = 16;
/// For code that is in no file, such as a compiler makes at run time.
const UNKNOWN: &str = "unknown code";

/// CPU time by key: its own, and with what it called.
#[derive(Debug, Default)]
struct CpuTimeByKey<K>(BTreeMap<K, (u64, u64)>);

#[derive(Debug, Default)]
struct ProcessSamples {
    samples: u64,
    cpu_ns: u64,
    threads: CpuTimeByKey<String>,
    python_functions: CpuTimeByKey<String>,
    python_lines: CpuTimeByKey<String>,
    own_lines: CpuTimeByKey<String>,
    native_functions: CpuTimeByKey<String>,
    stacks: CpuTimeByKey<[Vec<String>; 2]>,
}

#[derive(Debug, Default)]
pub(crate) struct ProfileState {
    health: Option<(HealthState, Option<String>)>,
    samples: u64,
    lost: u64,
    processes: BTreeMap<Pid, ProcessSamples>,
    is_cut: bool,
}

impl ProfileState {
    pub fn push(&mut self, record: &Record) {
        match &record.body {
            Body::Health(health) if health.source == PROFILER => {
                self.health = Some((health.state, health.detail.as_deref().map(clipped)));
            }
            Body::Profile(profile) => {
                self.lost = total([self.lost, profile.lost]);
                self.samples =
                    total(profile.stacks.iter().map(|stack| stack.count).chain([self.samples]));
                self.is_cut |= self.processes.entry(profile.pid).or_default().add(profile);
                if self.processes.len() > PROCESSES {
                    // A newcomer has had no time to gain weight.
                    let others = self.processes.iter().filter(|(pid, _)| **pid != profile.pid);
                    let lightest = others.map(|(&pid, samples)| (samples.cpu_ns, pid)).min();
                    self.is_cut |=
                        lightest.and_then(|(_, pid)| self.processes.remove(&pid)).is_some();
                }
            }
            _ => {}
        }
    }

    pub fn summary(&self, summary: &Summary) -> Option<ProfileSummary> {
        let (state, problem) = self.health.clone()?;
        let rank = |pid| summary.processes.iter().find(|process| process.pid == pid)?.rank;
        let mut processes: Vec<_> =
            self.processes.iter().map(|(&pid, samples)| samples.summary(pid, rank(pid))).collect();
        processes.sort_by_key(|process| Reverse(process.cpu_ns));
        Some(ProfileSummary {
            perturbed: state != HealthState::Unsupported,
            problem,
            samples: self.samples,
            lost_samples: self.lost,
            processes,
            truncated: self.is_cut,
        })
    }
}

impl ProcessSamples {
    /// True if anything was dropped for it.
    fn add(&mut self, profile: &observer_model::Profile) -> bool {
        let name = |frame: Frame| blame::place(&[frame]).unwrap_or_default();
        let lines: Vec<_> = profile.frames.iter().cloned().map(name).collect();
        let functions: Vec<_> = profile
            .frames
            .iter()
            .map(|frame| name(Frame { line: None, ..frame.clone() }))
            .collect();
        for stack in &profile.stacks {
            let named = |indices: &[u32], names: &[String]| -> Vec<String> {
                indices.iter().filter_map(|&index| names.get(index as usize).cloned()).collect()
            };
            let (python, mut native) = (named(&stack.python, &lines), named(&stack.native, &lines));
            if native.is_empty() {
                native.push(UNKNOWN.into());
            }
            let cpu_ns = stack.cpu_ns;
            (self.samples, self.cpu_ns) =
                (total([self.samples, stack.count]), total([self.cpu_ns, cpu_ns]));
            self.threads.add(&[clipped(&stack.thread)], cpu_ns);
            self.python_functions.add(&named(&stack.python, &functions), cpu_ns);
            self.python_lines.add(&python, cpu_ns);
            let frames =
                stack.python.iter().filter_map(|&index| profile.frames.get(index as usize));
            self.own_lines
                .add(blame::place(&frames.cloned().collect::<Vec<_>>()).as_slice(), cpu_ns);
            self.native_functions.add(&native, cpu_ns);
            self.stacks.add(
                &[[python, native].map(|frames| frames.into_iter().take(FRAMES).collect())],
                cpu_ns,
            );
        }
        let lists = [
            &mut self.threads,
            &mut self.python_functions,
            &mut self.python_lines,
            &mut self.own_lines,
            &mut self.native_functions,
        ];
        lists.map(|list| list.prune(ENTRIES.1)).contains(&true) | self.stacks.prune(STACKS.1)
    }

    fn summary(&self, pid: Pid, rank: Option<u32>) -> ProcessProfile {
        let part = |ns| (share(ns, self.cpu_ns).unwrap_or(0.0) * 1e4).round() / 1e4;
        let entries = |tally: &CpuTimeByKey<String>| {
            let entry = |(name, own_ns, total_ns): (&String, _, _)| ProfileEntry {
                name: name.clone(),
                share: part(own_ns),
                total_share: part(total_ns),
            };
            // Those that spend the time themselves, and then the callers that it is spent under.
            let own = tally
                .by(|(own_ns, _)| own_ns)
                .into_iter()
                .take(ENTRIES.0)
                .filter(|timed| timed.1 > 0);
            let own: Vec<_> = own.collect();
            let callers = tally
                .by(|(_, total_ns)| total_ns)
                .into_iter()
                .filter(|caller| !own.contains(caller));
            own.iter().copied().chain(callers.take(ENTRIES.0)).map(entry).collect()
        };
        let stacks = self.stacks.by(|(own_ns, _)| own_ns).into_iter().take(STACKS.0);
        let stacks = stacks.map(|([python, native], ns, _)| ProfileStack {
            share: part(ns),
            python: python.clone(),
            native: native.clone(),
        });
        ProcessProfile {
            pid,
            rank,
            samples: self.samples,
            cpu_ns: self.cpu_ns,
            threads: entries(&self.threads),
            python_functions: entries(&self.python_functions),
            python_lines: entries(&self.python_lines),
            own_lines: entries(&self.own_lines),
            native_functions: entries(&self.native_functions),
            stacks: stacks.collect(),
        }
    }
}

impl<K: Ord + Clone> CpuTimeByKey<K> {
    /// A function that calls itself counts once.
    fn add(&mut self, innermost_first: &[K], cpu_ns: u64) {
        for key in innermost_first.iter().collect::<BTreeSet<_>>() {
            let (own_ns, total_ns) = self.0.entry(key.clone()).or_default();
            *total_ns = total_ns.saturating_add(cpu_ns);
            if Some(key) == innermost_first.first() {
                *own_ns = own_ns.saturating_add(cpu_ns);
            }
        }
    }

    /// The heaviest first.
    fn by(&self, weight: impl Fn((u64, u64)) -> u64) -> Vec<(&K, u64, u64)> {
        let mut entries: Vec<_> =
            self.0.iter().map(|(key, times)| (key, times.0, times.1)).collect();
        entries.sort_by_key(|&(_, own_ns, total_ns)| Reverse(weight((own_ns, total_ns))));
        entries
    }

    /// Lets twice as many gather, so that a newcomer has time to gain weight.
    fn prune(&mut self, keep: usize) -> bool {
        let is_full = self.0.len() > 2 * keep;
        if is_full {
            let heaviest = |weight: fn((u64, u64)) -> u64| self.by(weight).into_iter().take(keep);
            let kept = heaviest(|times| times.0).take(keep / 2).chain(heaviest(|times| times.1));
            self.0 =
                kept.map(|(key, own_ns, total_ns)| (key.clone(), (own_ns, total_ns))).collect();
        }
        is_full
    }
}

#[cfg(test)]
mod tests {
    use observer_model::testing::python_frame;
    use observer_model::{Health, SampledStack};

    use super::*;
    use crate::fixture::RecordStream;
    use crate::summary::{ProfileEntry, ProfileSummary};

    fn profiled(records: impl IntoIterator<Item = observer_model::Profile>) -> ProfileSummary {
        let mut stream = RecordStream::new(true);
        let state = HealthState::Healthy;
        stream.add(Body::Health(Health { source: PROFILER.into(), state, detail: None }));
        for profile in records {
            stream.add(Body::Profile(profile.into()));
        }
        stream.summary().profile.unwrap()
    }

    fn record(pid: u32, frames: Vec<Frame>, stacks: &[(&[u32], u64)]) -> observer_model::Profile {
        let stack = |&(python, cpu_ns): &(&[u32], u64)| SampledStack {
            python: python.into(),
            count: 1,
            cpu_ns,
            ..SampledStack::default()
        };
        observer_model::Profile {
            pid: Pid(pid),
            frames,
            stacks: stacks.iter().map(stack).collect(),
            ..Default::default()
        }
    }

    #[test]
    fn lines_add_up_to_functions_and_recursion_counts_once() {
        let frames =
            [(1, "f"), (2, "f"), (9, "main")].map(|(line, name)| python_frame("a.py", line, name));
        let profile = profiled([record(
            1,
            frames.into(),
            &[(&[0, 1, 2], 50), (&[1, 2], 25), (&[2, 77], 25)],
        )]);
        let shares = |list: &[ProfileEntry]| {
            list.iter().map(|entry| (entry.share, entry.total_share)).collect::<Vec<_>>()
        };
        let process = &profile.processes[0];
        assert_eq!(process.python_functions[0].name, "a.py in f");
        assert_eq!(shares(&process.python_functions), [(0.75, 0.75), (0.25, 1.0)]);
        assert_eq!(shares(&process.python_lines), [(0.5, 0.5), (0.25, 0.75), (0.25, 1.0)]);
        assert_eq!(shares(&process.own_lines), [(0.5, 0.5), (0.25, 0.25), (0.25, 0.25)]);
        assert!(profile.perturbed && !profile.truncated);
        let json = serde_json::to_string(&profile).unwrap();
        for key in
            json.split('"').collect::<Vec<_>>().windows(2).filter(|pair| pair[1].starts_with(':'))
        {
            let reference = include_str!("../../../../../docs/reference/cpu-profile.md");
            assert!(reference.contains(&format!("`{}`", key[0])), "the docs lack {}", key[0]);
        }
    }

    #[test]
    fn a_flood_of_rare_lines_and_processes_leaves_the_heavy_ones() {
        let one = |pid, line, cpu_ns| {
            record(pid, vec![python_frame("a.py", line, "f")], &[(&[0], cpu_ns)])
        };
        let flood = (2..2000).flat_map(|n| [one(1, n, 1), one(n, 1, 1)]);
        let profile = profiled([one(1, 1, u64::MAX)].into_iter().chain(flood));
        assert_eq!((profile.processes.len(), profile.truncated), (PROCESSES, true));
        assert_eq!(profile.processes[0].python_lines[0].name, "a.py:1 in f");
    }
}
