//! Keeps a sampler on each thread of the job, and adds the Python frames to each sample.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use observer_model::{Body, Health, HealthState, PROFILER, Pid, Record};
use rustix::event::epoll;
use rustix::event::epoll::{CreateFlags, EventData, EventFlags};

use super::interpreter::InterpreterSlot;
use super::{PERIOD_NS, STACK_BYTES, SampleTarget, ThreadSample};
use crate::Clock;
use crate::queue::QueueSender;
use crate::target::ProcView;
use crate::threads::sampler::StackSampler;
use crate::threads::status::ThreadStatus;

/// Each takes 132 KiB of the kernel's memory. Past this, threads that run replace those that idle.
const MAX_THREADS: usize = 512;
/// How often new threads are looked for, unless that would take more than one part in twenty of the
/// time.
const SCAN: (Duration, u32) = (Duration::from_millis(25), 20);
/// The period of the costlier checks: renamed threads, the sample rate, and threads that have no
/// sampler.
const REVIEW: Duration = Duration::from_secs(1);
/// Samples a second, over all threads. Above it the period doubles, and well below it halves again.
const MAX_RATE: u64 = 1000;

pub(super) struct SampleCollector {
    clock: Clock,
    epoll: OwnedFd,
    taken: QueueSender<ThreadSample>,
    records: Sender<Record>,
}

struct SampledThread {
    pid: Pid,
    inner_tid: u64,
    /// Read at a sample, since a thread is mostly named just after it starts.
    name: Option<Arc<str>>,
    sampler: StackSampler,
    sampled: Instant,
}

#[derive(Default)]
struct CollectorState {
    processes: BTreeMap<Pid, InterpreterSlot>,
    threads: BTreeMap<u32, SampledThread>,
    /// How often the period has been doubled.
    slowed: u32,
    samples: u64,
    has_reported_degraded: bool,
}

impl SampleCollector {
    pub fn new(
        clock: Clock,
        taken: QueueSender<ThreadSample>,
        records: Sender<Record>,
    ) -> io::Result<Self> {
        Ok(Self { clock, epoll: epoll::create(CreateFlags::CLOEXEC)?, taken, records })
    }

    pub fn run(self, wanted: &Receiver<Vec<SampleTarget>>) {
        let mut state = CollectorState::default();
        let (mut scan_at, mut reviewed) = (Instant::now(), Instant::now());
        let mut events = [const { MaybeUninit::uninit() }; 64];
        loop {
            match wanted.try_recv() {
                Ok(targets) => {
                    state.set_targets(&Vec::from_iter(targets.iter().map(|target| target.pid)))
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return,
            }
            let now = Instant::now();
            if now >= scan_at {
                let is_review = now - reviewed >= REVIEW;
                if is_review {
                    state.review(now - std::mem::replace(&mut reviewed, now));
                }
                self.scan(&mut state, is_review);
                scan_at = now + SCAN.0.max(now.elapsed() * SCAN.1).min(REVIEW);
            }
            let pause = scan_at.saturating_duration_since(Instant::now()).try_into().ok();
            // An interrupted wait only leads to another.
            let Ok((ready, _)) = epoll::wait(&self.epoll, &mut events, pause.as_ref()) else {
                continue;
            };
            for event in ready {
                let (tid, flags) = (event.data.u64() as u32, event.flags);
                self.take(&mut state, tid);
                if flags.contains(EventFlags::HUP) {
                    state.threads.remove(&tid);
                }
            }
        }
    }

    fn scan(&self, state: &mut CollectorState, is_review: bool) {
        for pid in state.processes.keys().copied().collect::<Vec<_>>() {
            for view in ProcView::threads(pid) {
                let is_full = state.threads.len() >= MAX_THREADS;
                if state.threads.contains_key(&view.tid) || is_full && !is_review {
                    continue;
                }
                let Some(status) = ThreadStatus::of(view) else { continue };
                let is_running = status.state.as_deref() == Some("running");
                let problem = match is_full {
                    true if !is_running => continue,
                    true if !state.drop_idle_thread() => format!("over {MAX_THREADS} threads run"),
                    _ => match self.follow(state, pid, view, status) {
                        Err(cause) if view.has_memory() => format!("pid {pid}: {cause}"),
                        _ => continue,
                    },
                };
                if !std::mem::replace(&mut state.has_reported_degraded, true) {
                    self.report_degraded(&problem);
                }
            }
        }
    }

    fn follow(
        &self,
        state: &mut CollectorState,
        pid: Pid,
        view: ProcView,
        status: ThreadStatus,
    ) -> io::Result<()> {
        let sampler = StackSampler::open(view.tid, PERIOD_NS << state.slowed, STACK_BYTES)?;
        epoll::add(&self.epoll, &sampler, EventData::new_u64(view.tid.into()), EventFlags::IN)?;
        let inner_tid = status.inner_tid;
        let followed =
            SampledThread { pid, inner_tid, name: None, sampler, sampled: Instant::now() };
        state.threads.insert(view.tid, followed);
        Ok(())
    }

    fn report_degraded(&self, problem: &str) {
        let detail = Some(format!("some threads are not sampled: {problem}"));
        let health = Health { source: PROFILER.into(), state: HealthState::Degraded, detail };
        // The session may have ended.
        let _ = self
            .records
            .send(Record { timestamp_ns: self.clock.now_ns(), body: Body::Health(health) });
    }

    fn take(&self, state: &mut CollectorState, tid: u32) {
        let Some(thread) = state.threads.get_mut(&tid) else { return };
        let stacks = state.processes.get_mut(&thread.pid).and_then(|slot| {
            slot.check();
            slot.stacks(ProcView { tid })
        });
        let python = stacks.map(|stacks| stacks.of(thread.inner_tid)).unwrap_or_default();
        thread.sampled = Instant::now();
        let read = || {
            ThreadStatus::of(ProcView { tid })
                .and_then(|status| status.name)
                .unwrap_or_default()
                .into()
        };
        let name = thread.name.get_or_insert_with(read).clone();
        while let Some(sample) = thread.sampler.take() {
            state.samples += 1;
            let (pid, lost, python) = (thread.pid, thread.sampler.lost, python.clone());
            let taken = ThreadSample { pid, tid, thread: name.clone(), sample, python, lost };
            thread.sampler.lost = if self.taken.push(taken) { 0 } else { lost + 1 };
        }
    }
}

impl CollectorState {
    fn set_targets(&mut self, pids: &[Pid]) {
        self.processes.retain(|pid, _| pids.binary_search(pid).is_ok());
        self.threads.retain(|_, thread| self.processes.contains_key(&thread.pid));
        for &pid in pids {
            self.processes.entry(pid).or_insert_with(InterpreterSlot::new);
        }
    }

    fn review(&mut self, elapsed: Duration) {
        let rate = (std::mem::take(&mut self.samples) as f64 / elapsed.as_secs_f64()) as u64;
        let slowed = match rate {
            _ if rate > MAX_RATE => {
                self.slowed + rate.div_ceil(MAX_RATE).next_power_of_two().ilog2()
            }
            _ if rate < MAX_RATE / 4 => self.slowed.saturating_sub(1),
            _ => self.slowed,
        };
        let has_changed = std::mem::replace(&mut self.slowed, slowed) != slowed;
        for thread in self.threads.values_mut() {
            if has_changed {
                thread.sampler.set_period(PERIOD_NS << slowed);
            }
            thread.name = None;
        }
    }

    fn drop_idle_thread(&mut self) -> bool {
        let idlest = self.threads.iter().map(|(&tid, thread)| (thread.sampled, tid)).min();
        idlest.is_some_and(|(at, tid)| at.elapsed() > REVIEW && self.threads.remove(&tid).is_some())
    }
}
