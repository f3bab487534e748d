//! From Stormlog's events, in order, to the records that say the same.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use observer_model::*;

use super::event::{Event, Figures, News, Scope, Who};
use crate::Status;

/// As many as the analysis lists.
const MEMBERS: usize = 2048;
const DEVICES: usize = 64;
const OPEN_PHASES: usize = 4096;
/// A tracker that is silent for this many of its intervals, and this long, has left a gap.
const GAP_INTERVALS: u64 = 10;
const GAP_NS: u64 = 5 * SECOND_NS;
/// A bundle is written at once, and dated to the second.
const BUNDLE_NS: u64 = 10 * SECOND_NS;

pub(super) struct Translator<'a, F> {
    id: &'a str,
    requests: &'a [(u64, u64)],
    out: Out<F>,
    members: Vec<Member>,
    /// That of the last event.
    current: usize,
    indices: BTreeSet<u32>,
    phases: u64,
    open: Vec<(Pid, Scope, Phase)>,
}

struct Out<F> {
    each: F,
    now_ns: u64,
}

impl<F: FnMut(Record)> Out<F> {
    fn emit(&mut self, body: Body) {
        (self.each)(Record { timestamp_ns: self.now_ns, body });
    }
}

/// One tracked process.
struct Member {
    who: Arc<Who>,
    pid: Pid,
    heard_ns: u64,
    spacing_ns: u64,
    /// By its own number for each. `None` is the CPU.
    gauges: BTreeMap<Option<u32>, Gauge>,
}

#[derive(Default)]
struct Gauge {
    index: u32,
    written: Option<(u64, Figures)>,
    peak_allocated: u64,
    peak_reserved: Option<u64>,
}

impl<'a, F: FnMut(Record)> Translator<'a, F> {
    pub fn new(id: &'a str, requests: &'a [(u64, u64)], each: F) -> Self {
        let (members, current, indices, phases, open) = Default::default();
        Self { id, requests, out: Out { each, now_ns: 0 }, members, current, indices, phases, open }
    }

    pub fn now_ns(&self) -> u64 {
        self.out.now_ns
    }

    pub fn push(&mut self, event: Event) {
        self.out.now_ns = event.at_ns;
        if !self.choose_member(&event.who) {
            return;
        }
        self.note_silence();
        self.figures(&event);
        let pid = self.members[self.current].pid;
        match event.news.map(|it| *it) {
            None | Some(News::Stop) => {}
            Some(News::Enter(scope)) => self.enter(pid, event.who.rank, scope),
            Some(News::Exit(scope)) => self.exit(pid, &scope),
            Some(News::Alert { level, message }) => {
                self.out.emit(Body::Alert(Alert { pid, level, message }.into()));
            }
            Some(News::Health(state, detail)) => {
                self.out.emit(Body::Health(Health { source: "stormlog".into(), state, detail }));
            }
            Some(News::Oom { reason, .. }) if reason == "host_oom_kill" => {
                self.out.emit(Body::OomKill(OomKill { pid }));
            }
            Some(News::Oom { reason, requested_bytes }) => {
                let distance = |it: &&(u64, u64)| it.0.abs_diff(event.at_ns);
                let near = self.requests.iter().filter(|it| distance(it) < BUNDLE_NS);
                let oom = AllocatorOom {
                    pid,
                    ordinal: event.device,
                    requested_bytes: requested_bytes.or(near.min_by_key(distance).map(|it| it.1)),
                    allocated_bytes: event.figures.allocated,
                    reserved_bytes: event.figures.reserved,
                    is_foreign: !reason.starts_with("torch"),
                    ..AllocatorOom::default()
                };
                self.out.emit(Body::AllocatorOom(oom.into()));
            }
        }
    }

    /// False if there was no event.
    pub fn finish(mut self, status: Status) -> bool {
        if status == Status::Completed && !self.members.is_empty() {
            self.out.emit(Body::SessionEnd(SessionEnd::from(EndReason::Signal)));
        }
        !self.members.is_empty()
    }

    /// False if there is no room for it.
    fn choose_member(&mut self, who: &Arc<Who>) -> bool {
        if self.members.get(self.current).is_some_and(|it| Arc::ptr_eq(&it.who, who)) {
            return true;
        }
        let is_same = |it: &Member| (it.who.pid, it.who.rank) == (who.pid, who.rank);
        if let Some(at) = self.members.iter().position(is_same) {
            (self.current, self.members[at].who) = (at, who.clone());
            return true;
        }
        if self.members.len() == MEMBERS {
            return false;
        }
        // Ranks on several hosts, or in containers, can have the same pid.
        let own = who.pid.map(Pid).filter(|&pid| self.members.iter().all(|it| it.pid != pid));
        let pid = own.unwrap_or(Pid::unknown(self.members.len() as u32));
        if self.members.is_empty() {
            self.out.emit(Body::SessionStart(Box::new(SessionStart {
                session_id: self.id.into(),
                host: who.host.clone().unwrap_or_default(),
                roots: vec![pid],
                interval_ms: who.interval_ms,
                job_id: who.job_id.clone(),
                collector: Some(who.collector.clone().unwrap_or_else(|| "stormlog".into())),
                ..SessionStart::default()
            })));
        }
        let process =
            Process { pid, rank: who.rank, job_id: who.job_id.clone(), ..Process::default() };
        self.out.emit(Body::Process(process.into()));
        let (heard_ns, gauges) = (self.out.now_ns, BTreeMap::new());
        self.current = self.members.len();
        self.members.push(Member { who: who.clone(), pid, heard_ns, spacing_ns: 0, gauges });
        true
    }

    fn note_silence(&mut self) {
        let (member, now_ns) = (&mut self.members[self.current], self.out.now_ns);
        let silence_ns = now_ns - member.heard_ns;
        // The legacy form has no interval, so there the longest spacing so far stands for it.
        let usual_ns = match member.who.interval_ms {
            0 => member.spacing_ns,
            interval_ms => interval_ms.saturating_mul(1_000_000),
        };
        if usual_ns > 0 && silence_ns > usual_ns.saturating_mul(GAP_INTERVALS).max(GAP_NS) {
            self.out.emit(Body::Gap(Gap {
                signal: "samples".into(),
                pid: Some(member.pid),
                start_ns: member.heard_ns,
                end_ns: Some(now_ns),
                reason: "the tracker wrote nothing".into(),
            }));
        }
        (member.heard_ns, member.spacing_ns) = (now_ns, member.spacing_ns.max(silence_ns));
    }

    fn figures(&mut self, &Event { at_ns, device, figures, .. }: &Event) {
        let Member { pid, gauges, .. } = &mut self.members[self.current];
        let (pid, out) = (*pid, &mut self.out);
        if !gauges.contains_key(&device) {
            if gauges.len() == DEVICES {
                return;
            }
            // Each rank may call its own GPU 0, and nothing tells whether two mean the same one.
            let free = device.and_then(|own| (own..=u32::MAX).find(|&it| self.indices.insert(it)));
            if let Some(index) = free {
                let pid = Some(pid);
                out.emit(Body::DeviceProcess(DeviceProcess { index, pid, ..Default::default() }));
            }
            gauges.insert(device, Gauge { index: free.unwrap_or(0), ..Gauge::default() });
        }
        let Some(gauge) = gauges.get_mut(&device) else { return };
        // A tracker writes several events for one reading.
        let before = gauge.written.filter(|it| at_ns - it.0 < SECOND_NS).map(|it| it.1);
        if figures == Figures::default() || before == Some(figures) {
            return;
        }
        gauge.written = Some((at_ns, figures));

        let Figures { allocated, reserved, used, free, total } = figures;
        if device.is_none() {
            let sample =
                ProcessSample { pid, anonymous_bytes: allocated.or(used), ..Default::default() };
            return out.emit(Body::ProcessSample(sample.into()));
        }
        if used.or(total).is_some() {
            out.emit(Body::DeviceSample(Box::new(DeviceSample {
                index: gauge.index,
                used_bytes: used,
                free_bytes: free,
                total_bytes: total,
                utilization_percent: None,
            })));
        }
        let Some(allocated_bytes) = allocated else { return };
        gauge.peak_allocated = gauge.peak_allocated.max(allocated_bytes);
        gauge.peak_reserved = gauge.peak_reserved.max(reserved);
        out.emit(Body::Allocator(Box::new(Allocator {
            pid,
            ordinal: device,
            allocated_bytes,
            reserved_bytes: reserved,
            low_bytes: allocated_bytes,
            high_bytes: allocated_bytes,
            peak_allocated_bytes: gauge.peak_allocated,
            peak_reserved_bytes: gauge.peak_reserved,
            ..Allocator::default()
        })));
    }

    fn enter(&mut self, pid: Pid, rank: Option<Rank>, scope: Scope) {
        if self.open.len() == OPEN_PHASES {
            return;
        }
        self.phases += 1;
        let outer = self.open.iter().rfind(|it| (it.0, it.1.thread_id) == (pid, scope.thread_id));
        let phase = Phase {
            id: self.phases,
            name: scope.name.clone(),
            parent: outer.map(|it| it.2.id),
            rank: rank.map(|it| it.rank),
            start_ns: self.out.now_ns,
            ..Phase::default()
        };
        self.out.emit(Body::Phase(phase.clone().into()));
        self.open.push((pid, scope, phase));
    }

    fn exit(&mut self, pid: Pid, scope: &Scope) {
        let is_it = |it: &(Pid, Scope, Phase)| it.0 == pid && it.1.scope_id == scope.scope_id;
        if let Some(at) = self.open.iter().rposition(is_it) {
            let phase = Phase { end_ns: Some(self.out.now_ns), ..self.open.remove(at).2 };
            self.out.emit(Body::Phase(phase.into()));
        }
    }
}
