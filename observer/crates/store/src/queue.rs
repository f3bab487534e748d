//! What waits for the writer thread: records, OOM dumps, and the end of the session.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use observer_formats::stormlog::OomDump;
use observer_host::queue::{DroppingQueue, QueueSize};
use observer_journal::format::MAX_RECORD_BYTES;
use observer_model::{Body, Record};

use crate::stats::WriterStats;

/// Detail records are admitted up to here: a second of them at the highest rate that we promise.
const DETAIL_LIMIT: QueueSize = QueueSize { items: 200_000, bytes: 16 << 20 };
/// The room above that is kept for all other records.
const LIMIT: QueueSize = QueueSize { items: 250_000, bytes: 20 << 20 };
/// Below this the writer sleeps until its next flush, so that a quiet session costs no wake-ups.
const WAKE: QueueSize = QueueSize { items: 2_000, bytes: 256 << 10 };
/// The writer applies the disk's limits after each batch. A full one is some tens of kB on disk.
const BATCH: QueueSize = QueueSize { items: 2_000, bytes: 1 << 20 };
/// About what a record of figures takes on the heap.
const SAMPLE_BYTES: usize = 512;
/// All the ranks of a host can run out of memory at once.
const MAX_DUMPS: usize = 16;
/// The queues of an archive share the two byte limits, but each may always hold this much. It is a
/// minute of a quiet job's records, which a flood from another job then cannot push out.
const RESERVED_BYTES: usize = 128 << 10;

/// The bytes in all the queues of an archive.
#[derive(Debug, Default)]
pub(crate) struct SharedBacklog(AtomicUsize);

/// How a session ends.
#[derive(Debug)]
pub(crate) enum WriterEnd {
    Finish {
        last: Vec<Record>,
        lost_events: u64,
    },
    /// The writer was dropped, so the session has no end and is interrupted.
    Abandon,
    Discard,
}

#[derive(Debug)]
pub(crate) enum WriterTask {
    Batch(Vec<Record>),
    Dump(Box<OomDump>),
    Timeout,
    /// The queue was closed with this, and is empty.
    End(WriterEnd),
}

/// No one holds its lock across IO, so a producer never waits for the disk.
#[derive(Debug)]
pub(crate) struct WriteQueue {
    state: Mutex<WriteQueueState>,
    wake: Condvar,
    backlog: Arc<SharedBacklog>,
}

#[derive(Debug)]
struct WriteQueueState {
    records: DroppingQueue<Record>,
    /// Each with the number of records that are ahead of it.
    dumps: VecDeque<(Box<OomDump>, usize)>,
    end: Option<WriterEnd>,
    /// Whether the writer waits without a deadline, so that any record must wake it.
    asleep: bool,
}

impl WriteQueueState {
    fn has_only_records(&self) -> bool {
        self.end.is_none() && self.dumps.is_empty()
    }
}

impl WriteQueue {
    /// Outside an archive, a queue has a backlog of its own.
    pub fn new(backlog: Arc<SharedBacklog>) -> Self {
        let (records, dumps) = (DroppingQueue::new(LIMIT), VecDeque::new());
        let state = WriteQueueState { records, dumps, end: None, asleep: false };
        Self { state: Mutex::new(state), wake: Condvar::new(), backlog }
    }

    /// Drops and counts what does not fit.
    pub fn push(&self, batch: Vec<Record>, stats: &WriterStats) {
        let (mut oversized, mut surplus) = (0, 0);
        let mut state = self.lock();
        let before = state.records.size();
        let of_others = self.backlog.0.load(Relaxed).saturating_sub(before.bytes);
        for record in batch {
            let (heap_bytes, limit) = if record.body.is_detail() {
                (0, DETAIL_LIMIT)
            } else {
                (heap_bytes(&record), LIMIT)
            };
            let limit = QueueSize {
                bytes: limit.bytes.saturating_sub(of_others).max(RESERVED_BYTES),
                ..limit
            };
            if heap_bytes > MAX_RECORD_BYTES {
                oversized += 1;
            } else if !state.records.push_within(record, size_of::<Record>() + heap_bytes, limit) {
                surplus += 1;
            }
        }
        let after = state.records.size();
        self.backlog.0.fetch_add(after.bytes - before.bytes, Relaxed);
        let wakes = state.asleep || before.fits(WAKE) && !after.fits(WAKE);
        // If the writer were woken under the lock, it would only wait again.
        drop(state);
        if wakes {
            self.wake.notify_one();
        }
        stats.dropped("record_oversized", oversized);
        stats.dropped("queue_full", surplus);
    }

    /// The writer takes the dump as soon as it has written the records that came before.
    pub fn push_dump(&self, dump: OomDump, stats: &WriterStats) {
        let mut state = self.lock();
        if state.dumps.len() >= MAX_DUMPS {
            return stats.count("oom_bundles_dropped", 1);
        }
        let ahead = state.records.size().items;
        state.dumps.push_back((dump.into(), ahead));
        self.wake.notify_one();
    }

    pub fn close(&self, end: WriterEnd) {
        self.lock().end = Some(end);
        self.wake.notify_one();
    }

    /// Waits until there is anything at all to take.
    pub fn sleep(&self) {
        let mut state = self.lock();
        state.asleep = true;
        let woken = self
            .wake
            .wait_while(state, |state| state.has_only_records() && state.records.is_empty());
        woken.unwrap_or_else(PoisonError::into_inner).asleep = false;
    }

    /// Takes what is oldest. If there is no record, first waits for many records, a dump, the end or
    /// the deadline.
    pub fn next(&self, deadline: Instant) -> WriterTask {
        let mut state = self.lock();
        if state.records.is_empty() {
            let timeout = deadline.saturating_duration_since(Instant::now());
            let woken = self.wake.wait_timeout_while(state, timeout, |state| {
                state.has_only_records() && state.records.size().fits(WAKE)
            });
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        if let Some((dump, _)) = state.dumps.pop_front_if(|(_, ahead)| *ahead == 0) {
            return WriterTask::Dump(dump);
        }
        if state.records.is_empty() {
            return state.end.take().map_or(WriterTask::Timeout, WriterTask::End);
        }
        let items = state.dumps.front().map_or(BATCH.items, |(_, ahead)| BATCH.items.min(*ahead));
        let before = state.records.size();
        let batch = state.records.pop_batch(QueueSize { items, ..BATCH });
        self.backlog.0.fetch_sub(before.bytes - state.records.size().bytes, Relaxed);
        for (_, ahead) in &mut state.dumps {
            *ahead -= batch.len();
        }
        WriterTask::Batch(batch)
    }

    /// Drops the waiting records for which `keep` is false, and returns how many those were.
    pub fn retain(&self, keep: impl Fn(&Record) -> bool) -> u64 {
        let WriteQueueState { records, dumps, .. } = &mut *self.lock();
        let (before, mut kept) = (records.size(), 0);
        let dropped = records.retain(|record| {
            if keep(record) {
                kept += 1;
                return true;
            }
            for (_, ahead) in dumps.iter_mut().filter(|(_, ahead)| *ahead > kept) {
                *ahead -= 1;
            }
            false
        });
        self.backlog.0.fetch_sub(before.bytes - records.size().bytes, Relaxed);
        dropped
    }

    pub fn len(&self) -> usize {
        self.lock().records.size().items
    }

    fn lock(&self) -> MutexGuard<'_, WriteQueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for WriteQueue {
    fn drop(&mut self) {
        self.backlog.0.fetch_sub(self.lock().records.size().bytes, Relaxed);
    }
}

/// About what a record holds on the heap. Those that come each second get a fixed figure,
/// since serializing them to find out would cost too much.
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
    struct ByteCounter(usize);
    impl io::Write for ByteCounter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut count = ByteCounter(0);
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
        let (queue, stats) = (WriteQueue::new(Arc::default()), WriterStats::default());
        queue.push((0..300_000).map(free).collect(), &stats);
        queue.push(vec![free(1), exit(2, 7)], &stats);

        assert_eq!(queue.len() as u64 + stats.counters().causes["queue_full"], 300_002);
        let records = take_all(&queue).0;
        assert_eq!(
            (&records[0], &records[records.len() - 2..]),
            (&free(0), &[free(records.len() as u64 - 2), exit(2, 7)][..])
        );
        assert_eq!(queue.backlog.0.load(Relaxed), 0);
    }

    /// The records, and for each dump how many of them came before it.
    fn take_all(queue: &WriteQueue) -> (Vec<Record>, Vec<usize>) {
        let (mut records, mut dumps) = (Vec::new(), Vec::new());
        loop {
            match queue.next(Instant::now()) {
                WriterTask::Batch(batch) => records.extend(batch),
                WriterTask::Dump(_) => dumps.push(records.len()),
                WriterTask::Timeout | WriterTask::End(_) => return (records, dumps),
            }
        }
    }

    #[test]
    fn a_dump_keeps_its_place_among_the_records_when_details_are_dropped() {
        for (keeps_details, expected) in [(true, [3_001, 3_003]), (false, [1, 2])] {
            let (queue, stats) = (WriteQueue::new(Arc::default()), WriterStats::default());
            queue.push((0..3_000).map(free).chain([process(1, 7)]).collect(), &stats);
            queue.push_dump(OomDump::default(), &stats);
            queue.push(vec![free(2), process(3, 8)], &stats);
            queue.push_dump(OomDump::default(), &stats);
            queue.push(vec![free(4), exit(5, 7)], &stats);
            queue.retain(|record| keeps_details || !record.body.is_detail());
            assert_eq!(take_all(&queue).1, expected);
            assert_eq!(queue.backlog.0.load(Relaxed), 0);
        }
    }

    #[test]
    fn queues_that_share_a_backlog_meet_the_limit_together() {
        let (backlog, stats) = (Arc::<SharedBacklog>::default(), WriterStats::default());
        let queues = [(); 3].map(|()| WriteQueue::new(backlog.clone()));
        for queue in &queues {
            queue.push((0..300_000).map(free).collect(), &stats);
        }
        assert!(backlog.0.load(Relaxed) <= DETAIL_LIMIT.bytes + 2 * RESERVED_BYTES);
        assert!(queues.iter().all(|queue| queue.len() > 1_000));
        queues[0].next(Instant::now());
        drop(queues);
        assert_eq!(backlog.0.load(Relaxed), 0);
    }

    #[test]
    fn a_few_large_records_meet_the_byte_limit() {
        let (queue, stats) = (WriteQueue::new(Arc::default()), WriterStats::default());
        let large =
            observer_model::Process { command: "x".repeat(1_000_000), ..Default::default() };
        queue.push(vec![at(0, observer_model::Body::Process(large.into())); 25], &stats);
        assert_eq!((queue.len(), stats.counters().dropped_records), (20, 5));
    }
}
