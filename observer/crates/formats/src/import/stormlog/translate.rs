//! Turns Stormlog's events, in order of time, into the records that say the same.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use observer_journal::SessionStatus;
use observer_model::*;

use super::event::{EventDetail, EventOrigin, ImportedEvent, MemoryFigures, PhaseScope};

/// As many as the analysis lists.
const MAX_PROCESSES: usize = 2048;
const MAX_DEVICES: usize = 64;
const MAX_OPEN_PHASES: usize = 4096;
/// A tracker that is silent for this many of its intervals, and this long, has left a gap.
const GAP_INTERVALS: u64 = 10;
const GAP_NS: u64 = 5 * SECOND_NS;
/// A bundle is written right after its OOM and is dated to the second, so it is at most this far
/// from the event.
const BUNDLE_NS: u64 = 10 * SECOND_NS;

pub(super) struct EventTranslator<'a, F> {
    id: &'a str,
    failed_requests: &'a [(u64, u64)],
    out: RecordEmitter<F>,
    processes: Vec<TrackerProcess>,
    /// The position in `processes` of the last event's process.
    current: usize,
    /// The device indices that have been given out.
    indices: BTreeSet<u32>,
    phases: u64,
    open: Vec<(Pid, PhaseScope, Phase)>,
}

struct RecordEmitter<F> {
    each: F,
    now_ns: u64,
}

impl<F: FnMut(Record)> RecordEmitter<F> {
    fn emit(&mut self, body: Body) {
        (self.each)(Record { timestamp_ns: self.now_ns, body });
    }
}

/// One tracked process.
struct TrackerProcess {
    origin: Arc<EventOrigin>,
    pid: Pid,
    last_event_ns: u64,
    spacing_ns: u64,
    /// By the process's own number for each device. `None` is the CPU.
    devices: BTreeMap<Option<u32>, TrackerDevice>,
}

#[derive(Default)]
struct TrackerDevice {
    index: u32,
    written: Option<(u64, MemoryFigures)>,
    peak_allocated: u64,
    peak_reserved: Option<u64>,
}

impl<'a, F: FnMut(Record)> EventTranslator<'a, F> {
    pub fn new(id: &'a str, failed_requests: &'a [(u64, u64)], each: F) -> Self {
        let (processes, current, indices, phases, open) = Default::default();
        Self {
            id,
            failed_requests,
            out: RecordEmitter { each, now_ns: 0 },
            processes,
            current,
            indices,
            phases,
            open,
        }
    }

    pub fn now_ns(&self) -> u64 {
        self.out.now_ns
    }

    pub fn push(&mut self, event: ImportedEvent) {
        self.out.now_ns = event.at_ns;
        if !self.select_process(&event.origin) {
            return;
        }
        self.emit_gap_if_silent();
        self.figures(&event);
        let pid = self.processes[self.current].pid;
        match event.detail.map(|detail| *detail) {
            None | Some(EventDetail::Stop) => {}
            Some(EventDetail::Enter(scope)) => self.enter(pid, event.origin.rank, scope),
            Some(EventDetail::Exit(scope)) => self.exit(pid, &scope),
            Some(EventDetail::Alert { level, message }) => {
                self.out.emit(Body::Alert(Alert { pid, level, message }.into()));
            }
            Some(EventDetail::Health(state, detail)) => {
                self.out.emit(Body::Health(Health { source: "stormlog".into(), state, detail }));
            }
            Some(EventDetail::Oom { reason, .. }) if reason == "host_oom_kill" => {
                self.out.emit(Body::OomKill(OomKill { pid }));
            }
            Some(EventDetail::Oom { reason, requested_bytes }) => {
                let distance = |request: &&(u64, u64)| request.0.abs_diff(event.at_ns);
                let near =
                    self.failed_requests.iter().filter(|request| distance(request) < BUNDLE_NS);
                let oom = AllocatorOom {
                    pid,
                    ordinal: event.device,
                    requested_bytes: requested_bytes
                        .or(near.min_by_key(distance).map(|request| request.1)),
                    allocated_bytes: event.figures.allocated,
                    reserved_bytes: event.figures.reserved,
                    is_foreign: !reason.starts_with("torch"),
                    ..AllocatorOom::default()
                };
                self.out.emit(Body::AllocatorOom(oom.into()));
            }
        }
    }

    /// Returns false if there was no event.
    pub fn finish(mut self, status: SessionStatus) -> bool {
        if status == SessionStatus::Completed && !self.processes.is_empty() {
            self.out.emit(Body::SessionEnd(SessionEnd::from(EndReason::Signal)));
        }
        !self.processes.is_empty()
    }

    /// Makes the event's process the current one. Returns false if there is no room for another.
    fn select_process(&mut self, origin: &Arc<EventOrigin>) -> bool {
        if self
            .processes
            .get(self.current)
            .is_some_and(|process| Arc::ptr_eq(&process.origin, origin))
        {
            return true;
        }
        let is_same = |process: &TrackerProcess| {
            (process.origin.pid, process.origin.rank) == (origin.pid, origin.rank)
        };
        if let Some(at) = self.processes.iter().position(is_same) {
            (self.current, self.processes[at].origin) = (at, origin.clone());
            return true;
        }
        if self.processes.len() == MAX_PROCESSES {
            return false;
        }
        // Ranks on several hosts, or in containers, can have the same pid.
        let own = origin
            .pid
            .map(Pid)
            .filter(|&pid| self.processes.iter().all(|process| process.pid != pid));
        let pid = own.unwrap_or(Pid::unknown(self.processes.len() as u32));
        if self.processes.is_empty() {
            self.out.emit(Body::SessionStart(Box::new(SessionStart {
                session_id: self.id.into(),
                host: origin.host.clone().unwrap_or_default(),
                roots: vec![pid],
                interval_ms: origin.interval_ms,
                job_id: origin.job_id.clone(),
                collector: Some(origin.collector.clone().unwrap_or_else(|| "stormlog".into())),
                ..SessionStart::default()
            })));
        }
        let process =
            Process { pid, rank: origin.rank, job_id: origin.job_id.clone(), ..Process::default() };
        self.out.emit(Body::Process(process.into()));
        let (last_event_ns, devices) = (self.out.now_ns, BTreeMap::new());
        self.current = self.processes.len();
        self.processes.push(TrackerProcess {
            origin: origin.clone(),
            pid,
            last_event_ns,
            spacing_ns: 0,
            devices,
        });
        true
    }

    fn emit_gap_if_silent(&mut self) {
        let (tracker, now_ns) = (&mut self.processes[self.current], self.out.now_ns);
        let silence_ns = now_ns - tracker.last_event_ns;
        // The legacy form has no interval, so there the longest spacing so far stands for it.
        let usual_ns = match tracker.origin.interval_ms {
            0 => tracker.spacing_ns,
            interval_ms => interval_ms.saturating_mul(1_000_000),
        };
        if usual_ns > 0 && silence_ns > usual_ns.saturating_mul(GAP_INTERVALS).max(GAP_NS) {
            self.out.emit(Body::Gap(Gap {
                signal: "samples".into(),
                pid: Some(tracker.pid),
                start_ns: tracker.last_event_ns,
                end_ns: Some(now_ns),
                reason: "the tracker wrote nothing".into(),
            }));
        }
        (tracker.last_event_ns, tracker.spacing_ns) = (now_ns, tracker.spacing_ns.max(silence_ns));
    }

    fn figures(&mut self, &ImportedEvent { at_ns, device, figures, .. }: &ImportedEvent) {
        let TrackerProcess { pid, devices, .. } = &mut self.processes[self.current];
        let (pid, out) = (*pid, &mut self.out);
        if !devices.contains_key(&device) {
            if devices.len() == MAX_DEVICES {
                return;
            }
            // Each rank may call its own GPU 0, and nothing tells whether two mean the same one.
            let free =
                device.and_then(|own| (own..=u32::MAX).find(|&index| self.indices.insert(index)));
            if let Some(index) = free {
                let pid = Some(pid);
                out.emit(Body::DeviceProcess(DeviceProcess { index, pid, ..Default::default() }));
            }
            devices.insert(
                device,
                TrackerDevice { index: free.unwrap_or(0), ..TrackerDevice::default() },
            );
        }
        let Some(state) = devices.get_mut(&device) else { return };
        // A tracker writes several events for one reading.
        let before =
            state.written.filter(|written| at_ns - written.0 < SECOND_NS).map(|written| written.1);
        if figures == MemoryFigures::default() || before == Some(figures) {
            return;
        }
        state.written = Some((at_ns, figures));

        let MemoryFigures { allocated, reserved, used, free, total } = figures;
        if device.is_none() {
            let sample =
                ProcessSample { pid, anonymous_bytes: allocated.or(used), ..Default::default() };
            return out.emit(Body::ProcessSample(sample.into()));
        }
        if used.or(total).is_some() {
            out.emit(Body::DeviceSample(Box::new(DeviceSample {
                index: state.index,
                used_bytes: used,
                free_bytes: free,
                total_bytes: total,
                utilization_percent: None,
            })));
        }
        let Some(allocated_bytes) = allocated else { return };
        state.peak_allocated = state.peak_allocated.max(allocated_bytes);
        state.peak_reserved = state.peak_reserved.max(reserved);
        out.emit(Body::Allocator(Box::new(Allocator {
            pid,
            ordinal: device,
            allocated_bytes,
            reserved_bytes: reserved,
            low_bytes: allocated_bytes,
            high_bytes: allocated_bytes,
            peak_allocated_bytes: state.peak_allocated,
            peak_reserved_bytes: state.peak_reserved,
            ..Allocator::default()
        })));
    }

    fn enter(&mut self, pid: Pid, rank: Option<Rank>, scope: PhaseScope) {
        if self.open.len() == MAX_OPEN_PHASES {
            return;
        }
        self.phases += 1;
        let outer =
            self.open.iter().rfind(|open| (open.0, open.1.thread_id) == (pid, scope.thread_id));
        let phase = Phase {
            id: self.phases,
            name: scope.name.clone(),
            parent: outer.map(|open| open.2.id),
            rank: rank.map(|rank| rank.rank),
            start_ns: self.out.now_ns,
            ..Phase::default()
        };
        self.out.emit(Body::Phase(phase.clone().into()));
        self.open.push((pid, scope, phase));
    }

    fn exit(&mut self, pid: Pid, scope: &PhaseScope) {
        let is_same_scope =
            |open: &(Pid, PhaseScope, Phase)| open.0 == pid && open.1.scope_id == scope.scope_id;
        if let Some(at) = self.open.iter().rposition(is_same_scope) {
            let phase = Phase { end_ns: Some(self.out.now_ns), ..self.open.remove(at).2 };
            self.out.emit(Body::Phase(phase.into()));
        }
    }
}
