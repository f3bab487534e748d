//! A thread that polls one [`Source`], and can be seen from outside to be stuck.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{
    Thread, {self},
};
use std::time::{Duration, Instant};

use observer_model::Gap;

use super::health::Condition;
use super::hub::{Hub, lock};
use super::watch::Watched;
use crate::Clock;

/// At the session's end there is no later chance to notice a hang, so less counts as one.
const FINAL_PATIENCE: Duration = Duration::from_secs(1);

/// Something that is read again and again, and may block.
pub(super) trait Source: Send + 'static {
    /// The name in [`Health`](observer_model::Health) records. Several lanes can share one.
    const NAME: &'static str;
    /// Whether a newly watched process brings an early poll.
    const FOLLOWS_PROCESSES: bool = false;
    /// A poll that takes longer is stuck. Sound ones take milliseconds, even on a loaded machine.
    const PATIENCE: Duration = Duration::from_secs(3);

    /// What it reads, as the subject of "... does not answer".
    fn subject(&self) -> String;

    fn poll(&mut self, poll: &Poll) -> Outcome;
}

/// The circumstances of one poll.
pub(super) struct Poll<'a> {
    pub hub: &'a Arc<Hub>,
    pub now: Instant,
    /// Ahead of its time, for the sake of a newly watched process. The others need no sample.
    pub is_early: bool,
    /// The session is ending: leave nothing for later, and be quick.
    pub is_last: bool,
    /// Ahead of its time, for the sake of the boundaries after this one.
    pub after_boundary: Option<u64>,
}

impl Poll<'_> {
    /// Whether a process that has been sampled before needs it now.
    pub fn concerns(&self, watched: &Watched) -> bool {
        let has_boundary = |seen| watched.boundary.load(Ordering::SeqCst) > seen;
        !self.is_early && self.after_boundary.is_none_or(has_boundary)
    }
}

pub(super) struct Outcome {
    /// `None` leaves the source's health to its other lanes.
    pub condition: Option<Condition>,
    pub next: Next,
}

impl Outcome {
    pub fn new(condition: impl Into<Option<Condition>>, next: Next) -> Self {
        Self { condition: condition.into(), next }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Next {
    /// At the next multiple of this period.
    Tick(Duration),
    After(Duration),
    /// When there is a process to watch.
    WhenNeeded,
    Never,
}

pub(super) struct Lane {
    pub source: &'static str,
    subject: String,
    patience: Duration,
    follows_processes: bool,
    thread: OnceLock<Thread>,
    nudged: AtomicBool,
    hurried: AtomicBool,
    status: Mutex<Status>,
    /// While it is known to be stuck.
    gap: Mutex<Option<Gap>>,
}

#[derive(Default)]
struct Status {
    condition: Option<Condition>,
    polling_since: Option<Instant>,
    has_answered: bool,
    has_ended: bool,
}

/// Polls `source` on a new thread, which is never joined.
pub(super) fn spawn<S: Source>(hub: &Arc<Hub>, mut source: S) {
    let lane = Arc::new(Lane {
        source: S::NAME,
        subject: source.subject(),
        patience: S::PATIENCE,
        follows_processes: S::FOLLOWS_PROCESSES,
        thread: OnceLock::new(),
        nudged: AtomicBool::new(false),
        hurried: AtomicBool::new(false),
        status: Mutex::default(),
        gap: Mutex::default(),
    });
    hub.add(lane.clone());
    let spawned = thread::Builder::new().name(format!("poll-{}", S::NAME)).spawn({
        let (hub, lane) = (hub.clone(), lane.clone());
        move || {
            let panic = catch_unwind(AssertUnwindSafe(|| lane.run(&hub, &mut source))).err();
            lane.end(&hub, panic.map(|_| format!("reading {} hit a bug", lane.subject)));
        }
    });
    if let Err(error) = spawned {
        lane.end(hub, Some(format!("cannot start a thread: {error}")));
    }
}

impl Lane {
    fn run(&self, hub: &Arc<Hub>, source: &mut impl Source) {
        // A wake-up from before this line is not lost: the first poll comes after it.
        self.thread.get_or_init(thread::current);
        let (mut due, mut may_hurry, mut seen) = (None, false, 0);
        loop {
            let (now, is_last) = (Instant::now(), hub.is_stopping());
            let is_hurried = self.hurried.swap(false, Ordering::SeqCst) && may_hurry;
            let is_ahead = !is_last && due.is_some_and(|due| now < due);
            let is_early = is_ahead && !is_hurried;
            let after_boundary = (is_ahead && is_hurried).then_some(seen);
            seen = if is_early { seen } else { hub.boundaries() };
            self.nudged.store(false, Ordering::SeqCst);
            lock(&self.status).polling_since = Some(now);
            let Outcome { condition, next } =
                source.poll(&Poll { hub, now, is_early, is_last, after_boundary });
            *lock(&self.status) = Status { condition, has_answered: true, ..Status::default() };
            // A lane that has chosen to rest is too costly to be hurried.
            may_hurry = if is_early { may_hurry } else { matches!(next, Next::Tick(_)) };
            due = match next {
                _ if is_last => return,
                Next::Never => return,
                Next::WhenNeeded => None,
                _ if is_early => due,
                Next::Tick(period) => next_tick(hub.epoch, period, Instant::now()),
                Next::After(delay) => Instant::now().checked_add(delay),
            };
            self.sleep(hub, due, may_hurry);
        }
    }

    fn sleep(&self, hub: &Hub, until: Option<Instant>, may_hurry: bool) {
        let is_hurried = || may_hurry && self.hurried.load(Ordering::SeqCst);
        while !hub.is_stopping() && !self.nudged.load(Ordering::SeqCst) && !is_hurried() {
            match until.map(|until| until.saturating_duration_since(Instant::now())) {
                Some(Duration::ZERO) => return,
                Some(left) => thread::park_timeout(left),
                None => thread::park(),
            }
        }
    }

    fn end(&self, hub: &Hub, failure: Option<String>) {
        let mut status = lock(&self.status);
        let condition = failure.map(Condition::failed).or(status.condition.take());
        *status = Status { condition, polling_since: None, has_answered: true, has_ended: true };
        drop(status);
        hub.announce_lane_ended();
    }

    pub fn nudge(&self) {
        if self.follows_processes {
            self.nudged.store(true, Ordering::SeqCst);
            self.wake();
        }
    }

    pub fn hurry(&self) {
        self.hurried.store(true, Ordering::SeqCst);
        self.wake();
    }

    pub fn wake(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    pub fn has_ended(&self) -> bool {
        lock(&self.status).has_ended
    }

    /// An open gap once a poll is stuck, and the same with its end once that has returned.
    pub fn gap(&self, clock: Clock) -> Option<Gap> {
        let polling = lock(&self.status).polling_since.map(|since| since.elapsed());
        let mut gap = lock(&self.gap);
        let Some(stuck) = polling.filter(|&it| it > self.patience) else {
            return gap.take().map(|it| Gap { end_ns: Some(clock.now_ns()), ..it });
        };
        let new = || Gap {
            signal: self.source.into(),
            start_ns: clock.now_ns().saturating_sub(stuck.as_nanos() as u64),
            reason: format!("{} did not answer", self.subject),
            ..Gap::default()
        };
        gap.is_none().then(|| gap.insert(new()).clone())
    }

    /// What its last poll found, unless the present one is stuck.
    pub fn condition(&self, now: Instant, is_final: bool) -> Option<Condition> {
        let status = lock(&self.status);
        let patience = if is_final { FINAL_PATIENCE } else { self.patience };
        if status.polling_since.is_some_and(|since| now.duration_since(since) > patience) {
            Some(Condition::failed(format!("{} does not answer", self.subject)))
        } else if is_final && !status.has_answered {
            Some(Condition::degraded(format!("{} had not answered by the end", self.subject)))
        } else {
            status.condition.clone()
        }
    }
}

/// Ticks that were missed are skipped, not made up for.
fn next_tick(epoch: Instant, period: Duration, now: Instant) -> Option<Instant> {
    let into_period = now.duration_since(epoch).as_nanos() % period.as_nanos();
    now.checked_add(period - Duration::from_nanos_u128(into_period))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use observer_model::HealthState;

    use super::super::fixture::{AMPLE, Bench};
    use super::*;

    /// Says when a poll begins, and ends it when told what comes next.
    struct Puppet(Sender<()>, Receiver<Next>);

    impl Source for Puppet {
        const NAME: &'static str = "puppet";
        const FOLLOWS_PROCESSES: bool = true;
        const PATIENCE: Duration = Duration::ZERO;

        fn subject(&self) -> String {
            "the puppet".into()
        }

        fn poll(&mut self, _: &Poll) -> Outcome {
            self.0.send(()).unwrap();
            Outcome::new(Condition::HEALTHY, self.1.recv().unwrap())
        }
    }

    fn puppet(hub: &Arc<Hub>) -> (Receiver<()>, Sender<Next>) {
        let ((began, has_begun), (answer, answers)) = (channel(), channel());
        spawn(hub, Puppet(began, answers));
        has_begun.recv().unwrap();
        (has_begun, answer)
    }

    #[test]
    fn a_hung_lane_is_failed_holds_up_nothing_and_recovers() {
        let hub = Bench::new().hub;
        let (_has_begun, answer) = puppet(&hub);
        hub.stop();
        hub.wait_for_lanes(Duration::from_millis(1));
        assert_eq!(hub.conditions(false)[0].1, Condition::failed("the puppet does not answer"));
        let open = hub.gaps().remove(0);
        assert_eq!((&*open.signal, open.end_ns, hub.gaps()), ("puppet", None, vec![]));
        answer.send(Next::Never).unwrap();
        hub.wait_for_lanes(AMPLE);
        let closed = hub.gaps().remove(0);
        assert!(closed.start_ns == open.start_ns && closed.end_ns > Some(open.start_ns));
        assert_eq!(hub.conditions(true)[0].1, Condition::HEALTHY);
    }

    #[test]
    fn a_nudge_during_a_poll_is_not_lost() {
        let hub = Bench::new().hub;
        let (has_begun, answer) = puppet(&hub);
        hub.nudge();
        answer.send(Next::WhenNeeded).unwrap();
        has_begun.recv_timeout(AMPLE).unwrap();
        answer.send(Next::Never).unwrap();
    }

    #[test]
    fn a_boundary_brings_a_poll_long_before_the_tick() {
        let hub = Bench::new().hub;
        let (has_begun, answer) = puppet(&hub);
        hub.mark_boundary(&[Puppet::NAME], &[]);
        answer.send(Next::Tick(1000 * AMPLE)).unwrap();
        has_begun.recv_timeout(AMPLE).unwrap();
        answer.send(Next::Never).unwrap();
    }

    #[test]
    fn a_panic_fails_the_source() {
        let hub = Bench::new().hub;
        drop(puppet(&hub));
        hub.wait_for_lanes(AMPLE);
        assert_eq!(hub.conditions(false)[0].1.state, HealthState::Failed);
    }

    #[test]
    fn missed_ticks_are_skipped() {
        let (epoch, ms) = (Instant::now(), Duration::from_millis);
        assert_eq!(next_tick(epoch, ms(100), epoch + ms(730)), Some(epoch + ms(800)));
    }
}
