//! The bounded queue between producers and the thread that writes.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use observer_model::{Body, Record};

use super::Dump;
use super::format::MAX_RECORD_BYTES;
use super::tally::Tally;

/// Detail records are admitted up to here: a second of them at the highest rate that we promise.
const DETAIL_LIMIT: Load = Load { records: 200_000, bytes: 16 << 20 };
/// The room above that is kept for all other records.
const LIMIT: Load = Load { records: 250_000, bytes: 20 << 20 };
/// Below this the writer sleeps until its next flush, so that a quiet session costs no wake-ups.
const WAKE: Load = Load { records: 2_000, bytes: 256 << 10 };
/// What a record of figures takes, with few exceptions.
const SAMPLE_BYTES: usize = 512;
/// All the ranks of a host can run out of memory at once.
const DUMPS: usize = 16;
/// Queues that share a backlog meet the two limits together, but for this much of each: a minute
/// of a quiet job's records, which no flood of a neighbour's can take.
const OWN_BYTES: usize = 128 << 10;

/// The bytes in all the queues of an archive.
#[derive(Debug, Default)]
pub(super) struct Backlog(AtomicUsize);

#[derive(Clone, Copy, Debug, Default)]
struct Load {
    records: usize,
    bytes: usize,
}

impl Load {
    fn fits(self, limit: Self) -> bool {
        self.records <= limit.records && self.bytes <= limit.bytes
    }
}

#[derive(Debug)]
pub(super) enum Next<End> {
    Batch(Vec<Record>),
    Dump(Box<Dump>),
    Timeout,
    /// The queue was closed with this, and is empty.
    Closed(End),
}

#[derive(Debug)]
pub(super) struct Queue<End> {
    state: Mutex<State<End>>,
    wake: Condvar,
    backlog: Option<Arc<Backlog>>,
}

#[derive(Debug)]
struct State<End> {
    /// Each with its size in bytes.
    batches: VecDeque<(Vec<Record>, usize)>,
    load: Load,
    /// Each with the number of batches that are ahead of it.
    dumps: VecDeque<(Box<Dump>, usize)>,
    end: Option<End>,
    /// The writer has no deadline, so any batch must wake it.
    asleep: bool,
}

impl<End> Queue<End> {
    pub fn new(backlog: Option<Arc<Backlog>>) -> Self {
        let (batches, load, dumps) = Default::default();
        let state = State { batches, load, dumps, end: None, asleep: false };
        Self { state: Mutex::new(state), wake: Condvar::new(), backlog }
    }

    /// Drops and counts what does not fit. No one holds the lock across IO.
    pub fn push(&self, mut batch: Vec<Record>, tally: &Tally) {
        let (mut oversized, mut surplus) = (0, 0);
        let mut state = self.lock();
        let before = state.load;
        let shared = self.backlog.as_ref().map_or(0, |backlog| backlog.0.load(Relaxed));
        let of_others = shared.saturating_sub(before.bytes);
        batch.retain(|record| {
            let (text, limit) = match record.body.is_detail() {
                true => (0, DETAIL_LIMIT),
                false => (heap_bytes(record), LIMIT),
            };
            let bytes = state.load.bytes + size_of::<Record>() + text;
            let load = Load { records: state.load.records + 1, bytes };
            if text > MAX_RECORD_BYTES {
                oversized += 1;
            } else if !load.fits(limit) || bytes > OWN_BYTES && bytes + of_others > limit.bytes {
                surplus += 1;
            } else {
                state.load = load;
                return true;
            }
            false
        });
        if !batch.is_empty() {
            batch.shrink_to_fit();
            let bytes = state.load.bytes - before.bytes;
            state.batches.push_back((batch, bytes));
            self.backlog.iter().for_each(|backlog| _ = backlog.0.fetch_add(bytes, Relaxed));
        }
        let wakes = state.asleep || before.fits(WAKE) && !state.load.fits(WAKE);
        // Woken under the lock, the writer would only wait again.
        drop(state);
        if wakes {
            self.wake.notify_one();
        }
        tally.dropped("record_oversized", oversized);
        tally.dropped("queue_full", surplus);
    }

    /// Has the writer take it as soon as it has written the records that came before.
    pub fn push_dump(&self, dump: Dump, tally: &Tally) {
        let mut state = self.lock();
        if state.dumps.len() >= DUMPS {
            return tally.count("oom_bundles_dropped", 1);
        }
        let ahead = state.batches.len();
        state.dumps.push_back((dump.into(), ahead));
        self.wake.notify_one();
    }

    pub fn close(&self, end: End) {
        self.lock().end = Some(end);
        self.wake.notify_one();
    }

    /// Waits until there is anything at all to take.
    pub fn sleep(&self) {
        let mut state = self.lock();
        state.asleep = true;
        let empty = |state: &mut State<End>| {
            state.end.is_none() && state.dumps.is_empty() && state.batches.is_empty()
        };
        self.wake.wait_while(state, empty).unwrap_or_else(PoisonError::into_inner).asleep = false;
    }

    /// Takes the oldest batch. If there is none, waits for a backlog, the close or the deadline.
    pub fn next(&self, deadline: Instant) -> Next<End> {
        let mut state = self.lock();
        if state.batches.is_empty() {
            let timeout = deadline.saturating_duration_since(Instant::now());
            let quiet = |state: &mut State<End>| {
                state.end.is_none() && state.dumps.is_empty() && state.load.fits(WAKE)
            };
            let woken = self.wake.wait_timeout_while(state, timeout, quiet);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        if let Some((dump, _)) = state.dumps.pop_front_if(|(_, ahead)| *ahead == 0) {
            return Next::Dump(dump);
        }
        state.dumps.iter_mut().for_each(|(_, ahead)| *ahead -= 1);
        let Some((batch, bytes)) = state.batches.pop_front() else {
            return state.end.take().map_or(Next::Timeout, Next::Closed);
        };
        state.load.records -= batch.len();
        state.load.bytes -= bytes;
        self.release(bytes);
        Next::Batch(batch)
    }

    /// Drops the backlog's detail records, or all of it, and tells how many went.
    pub fn shed(&self, details_only: bool) -> u64 {
        let State { batches, load, .. } = &mut *self.lock();
        let before = load.records;
        for (batch, _) in batches.iter_mut() {
            batch.retain(|record| details_only && !record.body.is_detail());
        }
        load.records = batches.iter().map(|(batch, _)| batch.len()).sum();
        (before - load.records) as u64
    }

    fn release(&self, bytes: usize) {
        self.backlog.iter().for_each(|backlog| _ = backlog.0.fetch_sub(bytes, Relaxed));
    }

    pub fn len(&self) -> usize {
        self.lock().load.records
    }

    fn lock(&self) -> MutexGuard<'_, State<End>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<End> Drop for Queue<End> {
    fn drop(&mut self) {
        self.release(self.lock().load.bytes);
    }
}

/// About what a record holds on the heap. Those that come each second are not written out to tell.
fn heap_bytes(record: &Record) -> usize {
    match &record.body {
        Body::Kernel(kernel) => kernel.name.len(),
        Body::DeviceSample(_)
        | Body::DeviceDetail(_)
        | Body::DeviceProcess(_)
        | Body::Calls(_)
        | Body::Memory(_)
        | Body::Usage(_)
        | Body::ProcessSample(_)
        | Body::HostSample(_) => SAMPLE_BYTES,
        _ => json_bytes(record),
    }
}

fn json_bytes(record: &Record) -> usize {
    struct Count(usize);
    impl io::Write for Count {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut count = Count(0);
    // A record that has no JSON form is counted when the journal meets it.
    let _ = serde_json::to_writer(&mut count, record);
    count.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::*;

    #[test]
    fn details_are_dropped_first_and_every_record_is_accounted_for() {
        let (queue, tally) = (Queue::<()>::new(None), Tally::default());
        queue.push((0..300_000).map(free).collect(), &tally);
        queue.push(vec![free(1), exit(2, 7)], &tally);

        assert_eq!(queue.len() as u64 + tally.counters().causes["queue_full"], 300_002);
        assert!(matches!(queue.next(Instant::now()), Next::Batch(batch) if batch[0] == free(0)));
        assert!(matches!(queue.next(Instant::now()), Next::Batch(batch) if batch == [exit(2, 7)]));
        assert_eq!(queue.lock().load.bytes, 0);
    }

    #[test]
    fn queues_that_share_a_backlog_meet_the_limit_together() {
        let (backlog, tally) = (Arc::<Backlog>::default(), Tally::default());
        let queues = [(); 3].map(|()| Queue::<()>::new(Some(backlog.clone())));
        queues.iter().for_each(|queue| queue.push((0..300_000).map(free).collect(), &tally));
        assert!(backlog.0.load(Relaxed) <= DETAIL_LIMIT.bytes + 2 * OWN_BYTES);
        assert!(queues.iter().all(|queue| queue.len() > 1_000));
        queues[0].next(Instant::now());
        drop(queues);
        assert_eq!(backlog.0.load(Relaxed), 0);
    }

    #[test]
    fn a_few_large_records_meet_the_byte_limit() {
        let (queue, tally) = (Queue::<()>::new(None), Tally::default());
        let large =
            observer_model::Process { command: "x".repeat(1_000_000), ..Default::default() };
        queue.push(vec![at(0, observer_model::Body::Process(large.into())); 25], &tally);
        assert_eq!((queue.len(), tally.counters().dropped_records), (20, 5));
    }
}
