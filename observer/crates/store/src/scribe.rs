//! The thread that takes records off the queue and puts them on disk.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use observer_model::{Body, Loss, Record};

use super::archive::{Account, Part};
use super::dir::Dir;
use super::journal::Journal;
use super::queue::{Next, Queue};
use super::rescue::{Rescue, RestoreOthers};
use super::retention::{
    Own, {self},
};
use super::stormlog::{Manifest, Sink};
use super::syncer::Syncer;
use super::tally::Tally;
use super::writer::Home;
use super::{Dump, Error, Limits, Status, dumps, sessions};

/// A killed observer may lose two seconds, of which this leaves over one to the producers.
const FLUSH_EVERY: Duration = Duration::from_millis(800);
/// The limits are applied after this many records of a batch, which are some tens of kB on disk.
const TIDY_EVERY_RECORDS: usize = 2_000;

/// How a session ends.
#[derive(Debug)]
pub(super) enum End {
    Finish {
        last: Vec<Record>,
        lost_events: u64,
    },
    /// The writer was dropped, so the session has no end and is interrupted.
    Abandon,
    Discard,
}

pub(super) struct Scribe {
    pub id: String,
    pub home: Home,
    pub limits: Limits,
    pub journal: Journal,
    pub sink: Sink,
    pub tally: Arc<Tally>,
    /// The latest that came through.
    pub loss: Loss,
    /// The two open segments when the directory was last tidied.
    pub tidied_at: (u32, Option<String>),
    /// From the first OOM on.
    pub syncer: Option<Syncer>,
    pub rescue: Rescue,
}

impl Scribe {
    pub fn run(mut self, queue: &Queue<End>, others: RestoreOthers) -> Result<(), Error> {
        let mut deadline = Instant::now() + FLUSH_EVERY;
        let mut flushed = true;
        let end = loop {
            self.tidy();
            // An agent's batches come less often than flushes, so each is written as it comes.
            if flushed && self.home.account.is_some() {
                queue.sleep();
            }
            match queue.next(deadline) {
                Next::Batch(batch) => self.write_batch(&batch),
                Next::Dump(dump) => {
                    self.save_if_deleted(others);
                    self.dump(*dump);
                }
                Next::Timeout => {}
                Next::Closed(end) => break end,
            }
            // What is queued at the deadline belongs in this flush, unless there is no end to it.
            let now = Instant::now();
            flushed = now >= deadline && (queue.len() == 0 || now >= deadline + FLUSH_EVERY / 8);
            if flushed {
                deadline = now + FLUSH_EVERY;
                self.look_for_deletion(others);
                self.tally.note(self.journal.flush());
                self.tally.note(self.sink.flush());
            }
        };
        if !matches!(end, End::Discard) {
            self.save_if_deleted(others);
        }
        let whole = match end {
            End::Finish { last, lost_events } => self.write_last(last, lost_events),
            End::Abandon => false,
            End::Discard => return self.sink.discard(),
        };
        let closed = self.journal.close(whole);
        let status = if whole && closed.is_ok() { Status::Completed } else { Status::Interrupted };
        // What followed an OOM is part of its story.
        let after_oom = self.syncer.take().map(|syncer| (syncer, self.newest_files()));
        let closed = closed.and(self.sink.close(status));
        if let Some(account) = self.home.account.clone() {
            self.settle(&account);
        }
        if let Some((syncer, files)) = after_oom {
            syncer.sync(files);
            syncer.finish();
        }
        closed
    }

    /// The host may die next, so nothing waits for the next flush or for the kernel's writeback.
    fn dump(&mut self, dump: Dump) {
        let index = self.home.account.as_ref().and_then(|account| account.mark_oom());
        self.tally.note(self.journal.flush());
        let mut bundle = self.sink.dump(&dump);
        self.rescue.keep(dump, bundle.as_ref());
        self.tally.note(self.sink.flush());
        let mut files = bundle.as_mut().map(|it| std::mem::take(&mut it.files)).unwrap_or_default();
        files.extend(self.newest_files().into_iter().chain(index));
        self.syncer.get_or_insert_with(|| Syncer::start(self.tally.clone())).sync(files);
        match (&self.home.account, bundle) {
            (Some(account), Some(it)) => account.add_bundle(it.name, it.bytes, &self.limits),
            (Some(_), None) => {}
            (None, _) => _ = dumps::prune(&self.home.root, &self.id, &self.limits, &self.tally),
        }
    }

    /// The session's files that the kernel may not have written back, and the folders above them.
    fn newest_files(&self) -> Vec<File> {
        let Home { root, parent, folder, .. } = &self.home;
        let segments = sessions::segments(folder).unwrap_or_default();
        let journal = segments.iter().rev().take(2).map(|segment| folder.read(&segment.file()));
        let sink = self.sink.files().map(|name| root.read(name));
        let folders = [folder, parent, root].map(Dir::handle);
        journal.chain(sink).chain(folders).flatten().collect()
    }

    fn write_batch(&mut self, batch: &[Record]) {
        for (count, record) in (1..).zip(batch) {
            self.write(record);
            if count % TIDY_EVERY_RECORDS == 0 {
                self.tidy();
            }
        }
    }

    fn write(&mut self, record: &Record) {
        if let Body::Loss(loss) = &record.body {
            self.loss.clone_from(loss);
        }
        self.journal.append(record);
        self.sink.apply(record);
    }

    /// Tells whether the records end the session.
    fn write_last(&mut self, mut last: Vec<Record>, lost_events: u64) -> bool {
        // A disk that has room again takes the last records.
        self.tally.note(self.journal.flush());
        self.tidy();
        let end = last.pop_if(|record| matches!(record.body, Body::SessionEnd(_)));
        last.iter().for_each(|record| self.write(record));
        let Some(end) = end else { return false };
        let counters = self.tally.counters();
        let mut loss = self.loss.clone();
        loss.lost_events = loss.lost_events.max(lost_events);
        loss.dropped_records = loss.dropped_records.max(counters.dropped_records);
        loss.causes.extend(counters.causes);
        if loss != self.loss {
            self.write(&Record { timestamp_ns: end.timestamp_ns, body: Body::Loss(loss) });
        }
        self.write(&end);
        true
    }

    fn tidy(&mut self) {
        match self.home.account.clone() {
            Some(account) => self.settle(&account),
            None => {
                self.take_closed();
                self.prune();
            }
        }
    }

    /// The segments that were closed since the last time, with their lengths.
    fn take_closed(&mut self) -> Vec<(Part, u64)> {
        let journal = self.journal.closed.drain(..).map(|(it, bytes)| (Part::Journal(it), bytes));
        let events = self.sink.closed.drain(..).map(|(it, bytes)| (Part::Events(it), bytes));
        journal.chain(events).collect()
    }

    /// In an archive, the janitor applies the limits. Tells it what we wrote, and hears what went.
    fn settle(&mut self, account: &Account) {
        let open = [self.journal.open_bytes(), self.sink.open_bytes()];
        let (limits, gone) = account.settle(open, self.take_closed());
        (self.limits, self.journal.limits, self.sink.limits) = (limits, limits, limits);
        let mut events = Vec::new();
        for part in gone {
            match part {
                Part::Journal(number) => self.journal.removed(number),
                Part::Events(name) => events.push(name),
            }
        }
        if !events.is_empty() {
            self.tally.note(self.sink.removed(&events));
        }
    }

    /// Applies the limits and repairs what dead writers left: at the start, and after each new segment.
    fn prune(&mut self) {
        let Home { root, parent, .. } = &self.home;
        let (open_segment, sink_segment) = (self.journal.number(), self.sink.segment());
        if (open_segment, sink_segment) == (self.tidied_at.0, self.tidied_at.1.as_deref()) {
            return;
        }
        self.tidied_at = (open_segment, sink_segment.map(String::from));
        let own = Own { id: &self.id, open_segment, tally: &self.tally };
        let prune =
            |manifest: &Manifest| retention::prune(root, parent, manifest, &own, &self.limits);
        let mut removed = None;
        self.tally.note(Manifest::edit(root, |manifest| {
            removed = Some(prune(manifest));
            manifest.repair(root, parent);
            Ok(())
        }));
        // The cap holds for the journals even when the manifest cannot be had.
        for number in removed.unwrap_or_else(|| prune(&Manifest::default())) {
            self.journal.removed(number);
        }
    }
}
