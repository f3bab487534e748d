//! The thread that takes records off the queue and puts them on disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::queue::{Next, Queue};
use super::{Error, journal::Journal, tally::Tally};
use crate::record::{Body, Loss, Record};

/// A killed observer may lose two seconds, of which this leaves over one to the producers.
const FLUSH_EVERY: Duration = Duration::from_millis(800);

/// How a session ends.
#[derive(Debug)]
pub(super) enum End {
    Finish {
        last: Vec<Record>,
        lost_events: u64,
    },
    /// The writer was dropped, so the session stays as a crash would leave it.
    Abandon,
    Discard,
}

pub(super) struct Scribe {
    pub journal: Journal,
    pub tally: Arc<Tally>,
    /// The latest that came through.
    pub loss: Loss,
}

impl Scribe {
    pub fn run(mut self, queue: &Queue<End>) -> Result<(), Error> {
        let mut deadline = Instant::now() + FLUSH_EVERY;
        let end = loop {
            match queue.next(deadline) {
                Next::Batch(batch) => batch.iter().for_each(|record| self.write(record)),
                Next::Timeout => {}
                Next::Closed(end) => break end,
            }
            // What is queued at the deadline belongs in this flush, unless there is no end to it.
            let now = Instant::now();
            if now >= deadline && (queue.len() == 0 || now >= deadline + FLUSH_EVERY / 8) {
                deadline = now + FLUSH_EVERY;
                self.flush();
            }
        };
        match end {
            End::Finish { last, lost_events } => self.finish(last, lost_events),
            End::Abandon => self.journal.close(false),
            End::Discard => Ok(()),
        }
    }

    fn write(&mut self, record: &Record) {
        if let Body::Loss(loss) = &record.body {
            self.loss.clone_from(loss);
        }
        self.journal.append(record);
    }

    fn flush(&mut self) {
        self.tally.note(self.journal.flush());
    }

    fn finish(mut self, mut last: Vec<Record>, lost_events: u64) -> Result<(), Error> {
        // A disk that has room again takes the last records.
        self.flush();
        let end = last.pop_if(|record| matches!(record.body, Body::SessionEnd(_)));
        last.iter().for_each(|record| self.write(record));
        if let Some(end) = &end {
            let counters = self.tally.counters();
            let mut loss = self.loss.clone();
            loss.lost_events = loss.lost_events.max(lost_events);
            loss.dropped_records = loss.dropped_records.max(counters.dropped_records);
            loss.causes.extend(counters.causes);
            if loss != self.loss {
                self.write(&Record { timestamp_ns: end.timestamp_ns, body: Body::Loss(loss) });
            }
            self.write(end);
        }
        self.journal.close(end.is_some())
    }
}
