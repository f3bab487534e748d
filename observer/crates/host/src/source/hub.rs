//! What the lanes and the session share. No lock here is held across a read of anything.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use observer_model::{Body, Gap, Pid, Record};

use super::health::Condition;
use super::lane::Lane;
use super::watch::WatchList;
use crate::Clock;

/// A few MiB at most, and over a minute of an eight-GPU job, should the session stall.
const QUEUE_RECORDS: usize = 8192;
/// A busy machine can make every thread of ours this late for a tick. Longer is a gap.
const LATE: Duration = Duration::from_secs(1);

pub(super) struct Hub {
    pub clock: Clock,
    /// The period of the cheap device samples.
    pub interval: Duration,
    /// Lanes count their periods from here, so that they wake a CPU together and not in turn.
    pub epoch: Instant,
    pub watched: WatchList,
    queue: Mutex<Vec<Record>>,
    /// When a lane or the session was last here.
    visited_ns: AtomicU64,
    dropped: AtomicU64,
    lanes: Mutex<Vec<Arc<Lane>>>,
    lane_ended: Condvar,
    stopping: AtomicBool,
    boundaries: AtomicU64,
}

impl Hub {
    pub fn new(clock: Clock, interval: Duration) -> Self {
        Self {
            clock,
            interval: interval.max(Duration::from_millis(1)),
            epoch: Instant::now(),
            watched: WatchList::default(),
            queue: Mutex::default(),
            visited_ns: AtomicU64::new(clock.now_ns()),
            dropped: AtomicU64::new(0),
            lanes: Mutex::default(),
            lane_ended: Condvar::new(),
            stopping: AtomicBool::new(false),
            boundaries: AtomicU64::new(0),
        }
    }

    /// The period of everything but the cheap device samples.
    pub fn slow_interval(&self) -> Duration {
        self.interval.max(Duration::from_secs(1))
    }

    pub fn emit(&self, body: Body) {
        let mut queue = self.visit();
        // Devices are few, are said once, and give meaning to the records after them.
        if queue.len() < QUEUE_RECORDS || matches!(body, Body::Device(_)) {
            queue.push(Record { timestamp_ns: self.clock.now_ns(), body });
        } else {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn take(&self, out: &mut Vec<Record>) {
        out.append(&mut self.visit());
    }

    /// Some thread comes by at every tick, so a longer silence is a time in which none of them ran.
    /// Its gap is dated at its start, and so goes before the kernel's events from within it.
    fn visit(&self) -> MutexGuard<'_, Vec<Record>> {
        let (mut queue, now_ns) = (lock(&self.queue), self.clock.now_ns());
        let start_ns = self.visited_ns.swap(now_ns, Ordering::Relaxed);
        let is_late = Duration::from_nanos(now_ns - start_ns) > self.slow_interval() + LATE;
        if is_late && queue.len() < QUEUE_RECORDS {
            let signal = Gap::OBSERVER.into();
            let reason = "it was stopped or got no CPU, so it took no samples".into();
            let gap = Gap { signal, pid: None, start_ns, end_ns: Some(now_ns), reason };
            queue.push(Record { timestamp_ns: start_ns, body: Body::Gap(gap) });
        }
        queue
    }

    /// Those of lanes that have got stuck, or have recovered, since the last call.
    pub fn gaps(&self) -> Vec<Gap> {
        lock(&self.lanes).iter().filter_map(|lane| lane.gap(self.clock)).collect()
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    pub fn add(&self, lane: Arc<Lane>) {
        lock(&self.lanes).push(lane);
    }

    /// Each lane's source and condition, where it has one.
    pub fn conditions(&self, is_final: bool) -> Vec<(&'static str, Condition)> {
        let now = Instant::now();
        let lanes = lock(&self.lanes);
        lanes
            .iter()
            .filter_map(|lane| Some((lane.source, lane.condition(now, is_final)?)))
            .collect()
    }

    /// Has the lanes that follow processes look for new ones now.
    pub fn nudge(&self) {
        lock(&self.lanes).iter().for_each(|lane| lane.nudge());
    }

    /// Has the lanes of these sources poll for these processes now, between two of their ticks.
    pub fn mark_boundary(&self, sources: &[&str], pids: &[Pid]) {
        self.watched.mark_boundary(pids, self.boundaries() + 1);
        self.boundaries.fetch_add(1, Ordering::SeqCst);
        let lanes = lock(&self.lanes);
        lanes.iter().filter(|lane| sources.contains(&lane.source)).for_each(|lane| lane.hurry());
    }

    /// How many boundaries of phases there have been.
    pub fn boundaries(&self) -> u64 {
        self.boundaries.load(Ordering::SeqCst)
    }

    /// Has every lane poll once more and end.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        lock(&self.lanes).iter().for_each(|lane| lane.wake());
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::SeqCst)
    }

    pub fn announce_lane_ended(&self) {
        // Without the lock, this could fall between the waiter's check and its sleep.
        let _lanes = lock(&self.lanes);
        self.lane_ended.notify_all();
    }

    pub fn wait_for_lanes(&self, limit: Duration) {
        let any_running = |lanes: &mut Vec<Arc<Lane>>| lanes.iter().any(|lane| !lane.has_ended());
        drop(self.lane_ended.wait_timeout_while(lock(&self.lanes), limit, any_running));
    }
}

/// One lane's panic must not spread to the others, and leaves no shared value half written.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_silence_of_every_thread_is_a_gap_that_comes_before_the_next_sample() {
        let hub = Hub::new(Clock::start(), Duration::ZERO);
        hub.visited_ns.fetch_sub(10_000_000_000, Ordering::Relaxed);
        hub.emit(Body::DeviceSample(Box::default()));
        let mut records = Vec::new();
        hub.take(&mut records);
        let [Record { timestamp_ns, body: Body::Gap(gap) }, sample] = &records[..] else {
            panic!("{records:?}")
        };
        assert!(gap.hides_everything() && *timestamp_ns == gap.start_ns);
        assert!(
            (gap.start_ns + 10_000_000_000..=sample.timestamp_ns).contains(&gap.end_ns.unwrap())
        );
    }

    #[test]
    fn a_full_queue_drops_and_counts() {
        let hub = Hub::new(Clock::start(), Duration::ZERO);
        for _ in 0..QUEUE_RECORDS + 3 {
            hub.emit(Body::DeviceSample(Box::default()));
        }
        let mut records = Vec::new();
        hub.take(&mut records);
        assert_eq!((records.len(), hub.dropped()), (QUEUE_RECORDS, 3));
    }
}
