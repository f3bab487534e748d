//! A job that exists only as a script. It stands in for the clock, the record source, the signals
//! and the processes of a session, so that an hour passes at once and nothing real is touched.

use std::cell::{RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::RawFd;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use observer_host::Clock;
use observer_host::threads::ProcessStacks;
use observer_host::threads::profile::Profiler;
use observer_model::{Body, Exit, Loss, Overhead, Pid, Record};
use rustix::process::Signal;

use crate::clock::LoopClock;
use crate::poller::Poller;
use crate::session::control::{ProcessControl, SignalSender};
use crate::session::stacks::StackSnapshot;
use crate::signals::{ReceivedSignal, SignalSource};
use crate::source::{Delivery, DeliveryQueue, DueTicks, RecordSource, TickSchedule};

const MS: u64 = 1_000_000;
/// A session that lasts longer than this has missed its end.
const LONGEST_MS: u64 = 3_600_000;

pub enum ScriptEvent {
    /// The kernel reports a record, which is this many milliseconds old.
    Record(Body, u64),
    /// The observer gets a signal.
    Signal(i32),
    /// The observer is stopped for this many milliseconds.
    Suspend(u64),
    /// The wall clock is set ahead by this many milliseconds.
    StepWallClock(i64),
    /// From now on the kernel has more events than we can take.
    Flood,
    /// The agent delivers to its session.
    Deliver(Arc<DeliveryQueue>, Box<Delivery>),
}

/// What the session has done to its surroundings. Times are milliseconds from its start.
#[derive(Clone, Default)]
pub struct ScriptLog {
    pub wakes: Vec<u64>,
    pub seconds: Vec<u64>,
    pub intervals: Vec<u64>,
    pub snapshots: Vec<u64>,
    /// Without SIGCONT, which follows each SIGTERM.
    pub signals: Vec<(u64, Pid, Signal)>,
}

#[derive(Clone)]
pub struct Script(Rc<RefCell<ScriptState>>);

struct ScriptState {
    clock: Clock,
    start_ns: u64,
    now_ns: u64,
    wall_offset_ns: i64,
    schedule: TickSchedule,
    /// By time.
    events: VecDeque<(u64, ScriptEvent)>,
    /// Reported by the kernel, and not drained yet.
    undrained: Vec<Record>,
    ready: Vec<Record>,
    signals: VecDeque<i32>,
    is_asked_to_stop: bool,
    is_flooded: bool,
    pids: BTreeSet<Pid>,
    /// A process dies of any signal but SIGCONT, unless it is listed as surviving it.
    survives: BTreeMap<Pid, Vec<Signal>>,
    stacks_hang: bool,
    /// Keeps the snapshots whose stacks hang from finishing.
    hung_readers: Vec<mpsc::Sender<(Pid, ProcessStacks)>>,
    log: ScriptLog,
}

impl Script {
    pub fn new(interval: Duration) -> Self {
        let clock = Clock::start();
        let start_ns = clock.now_ns();
        Self(Rc::new(RefCell::new(ScriptState {
            clock,
            start_ns,
            now_ns: start_ns,
            wall_offset_ns: 0,
            schedule: TickSchedule::new(start_ns, interval),
            events: VecDeque::new(),
            undrained: Vec::new(),
            ready: Vec::new(),
            signals: VecDeque::new(),
            is_asked_to_stop: false,
            is_flooded: false,
            pids: BTreeSet::new(),
            survives: BTreeMap::new(),
            stacks_hang: false,
            hung_readers: Vec::new(),
            log: ScriptLog::default(),
        })))
    }

    pub fn at(&self, ms: u64, event: ScriptEvent) -> &Self {
        let (at_ns, mut state) = (self.to_ns(ms), self.state());
        let index = state.events.partition_point(|(earlier_ns, _)| *earlier_ns <= at_ns);
        state.events.insert(index, (at_ns, event));
        let now_ns = state.now_ns;
        state.advance_to(now_ns);
        self
    }

    pub fn record(&self, ms: u64, body: Body) -> &Self {
        self.at(ms, ScriptEvent::Record(body, 0))
    }

    pub fn survives(&self, pid: Pid, signals: &[Signal]) -> &Self {
        self.state().survives.insert(pid, signals.into());
        self
    }

    /// Makes every read of a stack hang.
    pub fn hang_stacks(&self) -> &Self {
        self.state().stacks_hang = true;
        self
    }

    pub fn log(&self) -> ScriptLog {
        self.state().log.clone()
    }

    pub fn to_ns(&self, ms: u64) -> u64 {
        self.state().start_ns + ms * MS
    }

    pub fn to_ms(&self, timestamp_ns: u64) -> u64 {
        (timestamp_ns - self.state().start_ns) / MS
    }

    fn now_ms(&self) -> u64 {
        self.to_ms(self.now_ns())
    }

    fn state(&self) -> RefMut<'_, ScriptState> {
        self.0.borrow_mut()
    }
}

impl ScriptState {
    fn advance_to(&mut self, now_ns: u64) {
        assert!(now_ns - self.start_ns < LONGEST_MS * MS, "the session does not end");
        self.now_ns = now_ns;
        while let Some((at_ns, event)) = self.events.pop_front_if(|event| event.0 <= self.now_ns) {
            match event {
                ScriptEvent::Record(body, age_ms) => {
                    self.undrained.push(Record { timestamp_ns: at_ns - age_ms * MS, body })
                }
                ScriptEvent::Signal(number) => self.signals.push_back(number),
                ScriptEvent::Suspend(ms) => self.now_ns += ms * MS,
                ScriptEvent::StepWallClock(ms) => self.wall_offset_ns += ms * MS as i64,
                ScriptEvent::Flood => self.is_flooded = true,
                ScriptEvent::Deliver(queue, delivery) => queue.deliver(*delivery, false),
            }
        }
    }
}

impl LoopClock for Script {
    fn now_ns(&self) -> u64 {
        self.state().now_ns
    }

    fn monotonic_ns(&self) -> u64 {
        self.now_ns() - self.to_ns(0)
    }

    fn wall_offset_ns(&self) -> i64 {
        self.state().wall_offset_ns
    }

    fn for_threads(&self) -> Clock {
        self.state().clock
    }

    fn sleep(&self, pause: Duration) {
        let until_ns = self.now_ns() + pause.as_nanos() as u64;
        self.state().advance_to(until_ns);
    }

    /// Every event of the script ends the wait, as a readable descriptor would.
    fn wait(&self, _poller: &Poller, pause_ns: Option<u64>) -> io::Result<bool> {
        let mut state = self.state();
        let now_ns = state.now_ns;
        let wakes_ns = [
            pause_ns.map(|pause_ns| now_ns + pause_ns),
            state.events.front().map(|(at_ns, _)| *at_ns),
            (!state.undrained.is_empty()).then_some(now_ns),
        ];
        state.advance_to(wakes_ns.into_iter().flatten().min().expect("the loop sleeps for ever"));
        let ms = (state.now_ns - state.start_ns) / MS;
        state.log.wakes.push(ms);
        Ok(!state.signals.is_empty())
    }
}

impl RecordSource for Script {
    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    fn due_ns(&self) -> Option<u64> {
        Some(self.state().schedule.due_ns())
    }

    fn drain(&mut self) -> bool {
        let mut state = self.state();
        for record in std::mem::take(&mut state.undrained) {
            match &record.body {
                Body::Process(process) => _ = state.pids.insert(process.pid),
                Body::Exit(exit) => _ = state.pids.remove(&exit.pid),
                _ => {}
            }
            state.ready.push(record);
        }
        if state.is_flooded {
            let done_ns = state.now_ns + 10 * MS;
            state.advance_to(done_ns);
        }
        state.is_flooded
    }

    fn take_ticks(&mut self, now_ns: u64) -> DueTicks {
        self.state().schedule.take(now_ns)
    }

    fn each_second(&mut self) {
        let ms = self.now_ms();
        self.state().log.seconds.push(ms);
    }

    fn each_interval(&mut self) {
        let ms = self.now_ms();
        self.state().log.intervals.push(ms);
    }

    fn take(&mut self, out: &mut Vec<Record>) -> Vec<Pid> {
        out.append(&mut self.state().ready);
        Vec::new()
    }

    fn pids(&self) -> Box<dyn Iterator<Item = Pid> + '_> {
        Box::new(self.state().pids.clone().into_iter())
    }

    fn contains(&self, pid: Pid) -> bool {
        self.state().pids.contains(&pid)
    }

    fn read_counters(&mut self) {}

    fn loss(&self) -> Loss {
        Loss::default()
    }

    fn overhead(&self) -> Overhead {
        Overhead::default()
    }
}

impl SignalSource for Script {
    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    fn next(&self) -> Option<ReceivedSignal> {
        let mut state = self.state();
        let number = state.signals.pop_front()?;
        let signal = ReceivedSignal { number, sender: 0, is_from_kernel: true };
        state.is_asked_to_stop |= signal.asks_to_stop();
        Some(signal)
    }

    fn take_stop_request(&self) -> bool {
        std::mem::take(&mut self.state().is_asked_to_stop)
    }
}

impl ProcessControl for Script {
    fn start_profiler(&self, _: Clock, _: bool) -> io::Result<Profiler> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn read_stacks(
        &self,
        began_ns: u64,
        pids: Vec<Pid>,
        _may_sample: bool,
        _pause: Duration,
    ) -> io::Result<StackSnapshot> {
        let (ms, (sender, results)) = (self.now_ms(), mpsc::channel());
        let mut state = self.state();
        state.log.snapshots.push(ms);
        if state.stacks_hang {
            state.hung_readers.push(sender);
        } else {
            for &pid in &pids {
                sender.send((pid, ProcessStacks::default())).unwrap();
            }
        }
        let readings = pids.into_iter().map(|pid| (pid, Vec::new())).collect();
        Ok(StackSnapshot { began_ns, readings, is_truncated: false, results, pause: None })
    }

    fn open(&self, pid: Pid, _spared: Option<rustix::process::Pid>) -> Option<SignalSender> {
        let script = self.clone();
        Some(Box::new(move |signal| {
            if signal == Signal::CONT {
                return;
            }
            let ms = script.now_ms();
            script.state().log.signals.push((ms, pid, signal));
            let survives = script.state().survives.get(&pid).cloned().unwrap_or_default();
            if !survives.contains(&signal) {
                script.record(
                    ms,
                    Body::Exit(Exit { pid, code: None, signal: Some(signal.as_raw()) }),
                );
            }
        }))
    }
}
