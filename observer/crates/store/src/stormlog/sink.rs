//! Writes one session's events as Stormlog segments, and keeps its entries in the manifest.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use observer_model::{Record, SessionStart};
use serde_json::json;

use super::COLLECTOR;
use super::dump::{DUMPS, Dump, Written};
use super::event::{
    Event, {self},
};
use super::levels::Reading;
use super::manifest::{MANIFEST, Manifest, Segment, Session};
use super::private::Private;
use super::projection::Projection;
use crate::dir::Dir;
use crate::tally::Tally;
use crate::{Error, Limits, Status};

/// Stormlog loads events from the files, so only `query sessions` sees a live count lag by this.
const PUBLISH_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Sink {
    root: Dir,
    pub limits: Limits,
    /// In an archive.
    private: Option<Private>,
    /// The names and lengths of finished segments, until the scribe takes them.
    pub closed: Vec<(String, u64)>,
    tally: Arc<Tally>,
    start: SessionStart,
    started_ns: u64,
    projection: Projection,
    /// Not yet written.
    events: Vec<Event>,
    /// The lowest rank of the largest group seen, which stands for the session in the manifest.
    leader: Reading,
    latest_ns: u64,
    open: Option<Open>,
    published: Instant,
    dumps: u32,
}

struct Open {
    file: File,
    entry: Segment,
    since: Instant,
}

impl Sink {
    /// Writes the `start` event, so the directory loads from now on.
    pub fn create(
        root: Dir,
        record: &Record,
        start: &SessionStart,
        limits: Limits,
        archived: bool,
        tally: Arc<Tally>,
    ) -> Result<Self, Error> {
        let mut sink = Self {
            root,
            limits,
            private: archived.then(Private::new),
            closed: Vec::new(),
            tally,
            start: start.clone(),
            started_ns: record.timestamp_ns,
            projection: Projection::default(),
            events: Vec::new(),
            leader: Reading::default(),
            latest_ns: 0,
            open: None,
            published: Instant::now(),
            dumps: 0,
        };
        sink.apply(record);
        sink.flush().map(|()| sink)
    }

    pub fn apply(&mut self, record: &Record) {
        self.latest_ns = self.latest_ns.max(record.timestamp_ns);
        self.projection.apply(record, &mut self.events);
    }

    /// The open segment, which changes when it is rolled.
    pub fn segment(&self) -> Option<&str> {
        self.open.as_ref().map(|open| open.entry.filename.as_str())
    }

    pub fn open_bytes(&self) -> u64 {
        self.open.as_ref().map_or(0, |open| open.entry.size_bytes)
    }

    /// Takes segments that the archive's janitor removed off the manifest.
    pub fn removed(&self, names: &[String]) -> Result<(), Error> {
        self.private.as_ref().map_or(Ok(()), |private| private.forget(&self.root, names))
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Manifest) -> Result<T, Error>) -> Result<T, Error> {
        match &self.private {
            Some(private) => private.edit(&self.root, change),
            None => Manifest::edit(&self.root, change),
        }
    }

    /// The files that make the session open in Stormlog.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.segment().into_iter().chain([MANIFEST])
    }

    /// Writes the open segment again, if it was deleted.
    pub fn restore(&mut self) -> Result<(), Error> {
        let deleted = self.open.take_if(|it| !self.root.holds(&it.entry.filename, &it.file));
        let Some(mut open) = deleted else { return Ok(()) };
        if self.private.is_some() {
            self.private = Some(Private::new());
        }
        let id = self.start.session_id.clone();
        let restored = self.edit(|manifest| {
            let is_gone = |it: &Segment| {
                it.filename == open.entry.filename || self.root.stat(&it.filename).is_none()
            };
            manifest.segments.retain(|it| it.session_id.as_ref() != Some(&id) || !is_gone(it));
            // Another observer may have taken its name.
            let taken = self.root.names().map_err(|cause| self.root.write_error("", cause))?;
            if self.private.is_none() {
                open.entry.filename = manifest.next_segment_name(&taken);
            }
            let Segment { filename, size_bytes, .. } = &open.entry;
            open.file = self.root.create_from(filename, &open.file, *size_bytes)?;
            self.publish(manifest, Status::Running);
            manifest.segments.push(open.entry.clone());
            Ok(())
        });
        self.open = Some(open);
        restored
    }

    pub fn is_deleted(&self) -> bool {
        self.segment().is_some_and(|name| self.root.stat(name).is_none())
    }

    /// Writes the session's bundle of this number, from 1.
    pub fn write_bundle(&self, dump: &Dump, number: u32) -> Option<Written> {
        let session = json!(self.session(Status::Running));
        self.tally.note(dump.write(&self.root, &self.start, &session, number))
    }

    /// Writes an OOM's bundle and queues its event.
    pub fn dump(&mut self, dump: &Dump) -> Option<Written> {
        self.dumps += 1;
        let written = self.write_bundle(dump, self.dumps);
        self.tally.count("oom_bundles_dropped", u64::from(written.is_none()));
        let path = written.as_ref().map(|bundle| format!("{DUMPS}/{}", bundle.name));
        self.events.push(dump.event(path.as_deref()));
        written
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        let dropped = std::mem::take(&mut self.projection.phases.dropped);
        self.tally.count("stormlog_phases_dropped", dropped);
        let mut text = String::new();
        let count = self.events.len() as u64;
        for event in self.events.drain(..) {
            event::push_line(&event.to_json(&self.start), &mut text);
            // A phase's rank is the job's own word, and ranks mark in any order.
            if !event.kind.starts_with("phase_")
                && (self.leader.pid.is_none()
                    || event.reading.rank.world_size > self.leader.rank.world_size)
            {
                self.leader = event.reading;
            }
        }
        if count > 0 {
            let written = self.write(&text, count);
            written.inspect_err(|_| self.tally.count("stormlog_events_dropped", count))?;
        }
        if self.published.elapsed() >= PUBLISH_EVERY {
            self.published = Instant::now();
            self.edit(|manifest| {
                self.publish(manifest, Status::Running);
                Ok(())
            })?;
        }
        Ok(())
    }

    fn write(&mut self, text: &str, count: u64) -> Result<(), Error> {
        let due = self.open.as_ref().is_none_or(|open| {
            self.limits.segment_is_due(open.entry.size_bytes, open.since.elapsed())
        });
        let overgrown =
            self.private.is_some() && self.limits.segment_is_overgrown(self.open_bytes());
        match (due.then(|| self.roll(text, count)), &mut self.open) {
            (Some(Ok(())), _) | (None, None) => Ok(()),
            (Some(Err(error)), None) => Err(error),
            (Some(Err(error)), _) if overgrown => Err(error),
            // If no new segment could be made, the old one grows on.
            (rolled, Some(open)) => {
                self.tally.note(rolled.unwrap_or(Ok(())));
                open.append(&self.root, text, count)
            }
        }
    }

    /// Starts a segment with `text`, so that the manifest never lists an empty one.
    fn roll(&mut self, text: &str, count: u64) -> Result<(), Error> {
        let mut made = None;
        let opened = self.edit(|manifest| {
            let taken = if self.private.is_some() { Ok(Vec::new()) } else { self.root.names() };
            let taken = taken.map_err(|cause| self.root.write_error("", cause))?;
            let filename = manifest.next_segment_name(&taken);
            let file = self.root.create(&filename)?;
            made = Some(filename.clone());
            let session_id = Some(self.start.session_id.clone());
            let entry = Segment { filename, session_id, ..Segment::default() };
            let mut open = Open { file, entry, since: Instant::now() };
            open.append(&self.root, text, count)?;
            self.publish(manifest, Status::Running);
            self.close_entries(manifest);
            manifest.segments.push(open.entry.clone());
            Ok(open)
        });
        if let (Err(_), Some(filename)) = (&opened, made) {
            self.root.remove(&filename);
        }
        let last = self.open.replace(opened?);
        self.closed.extend(last.map(|last| (last.entry.filename, last.entry.size_bytes)));
        Ok(())
    }

    pub fn close(&mut self, status: Status) -> Result<(), Error> {
        let flushed = self.flush();
        flushed.and(self.edit(|manifest| {
            self.publish(manifest, status);
            self.close_entries(manifest);
            Ok(())
        }))
    }

    pub fn discard(self) -> Result<(), Error> {
        let id = &self.start.session_id;
        self.edit(|manifest| {
            manifest.segments_of(id).for_each(|segment| _ = self.root.remove(&segment.filename));
            manifest.segments.retain(|segment| segment.session_id.as_ref() != Some(id));
            manifest.sessions.retain(|session| &session.session_id != id);
            Ok(())
        })
    }

    fn session(&self, status: Status) -> Session {
        let rank = event::valid_rank(self.leader.rank);
        let rest = [
            ("started_at_ns", json!(self.started_ns)),
            ("host", json!(event::host(&self.start))),
            ("pid", json!(self.leader.pid.map_or(-1, |pid| i64::from(pid.0)))),
            ("job_id", json!(event::job_id(&self.start, &self.leader))),
            ("rank", json!(rank.rank)),
            ("local_rank", json!(rank.local_rank)),
            ("world_size", json!(rank.world_size)),
        ];
        Session {
            session_id: self.start.session_id.clone(),
            source: COLLECTOR.into(),
            status: json!(status),
            ended_at_ns: (status != Status::Running).then_some(self.latest_ns),
            rest: rest.into_iter().map(|(key, value)| (key.into(), value)).collect(),
        }
    }

    fn publish(&self, manifest: &mut Manifest, status: Status) {
        put(&mut manifest.sessions, self.session(status), |session| &session.session_id);
        if let Some(open) = &self.open {
            put(&mut manifest.segments, open.entry.clone(), |segment| &segment.filename);
        }
    }

    fn close_entries(&self, manifest: &mut Manifest) {
        for segment in &mut manifest.segments {
            segment.closed |= segment.session_id.as_ref() == Some(&self.start.session_id);
        }
    }
}

impl Open {
    fn append(&mut self, root: &Dir, text: &str, count: u64) -> Result<(), Error> {
        if let Err(cause) = self.file.write_all_at(text.as_bytes(), self.entry.size_bytes) {
            // A torn line is harmless only while it is the last.
            let _ = self.file.set_len(self.entry.size_bytes);
            return Err(root.write_error(&self.entry.filename, cause));
        }
        self.entry.size_bytes += text.len() as u64;
        self.entry.event_count += count;
        Ok(())
    }
}

fn put<T>(entries: &mut Vec<T>, entry: T, key: fn(&T) -> &String) {
    match entries.iter_mut().find(|other| key(other) == key(&entry)) {
        Some(old) => *old = entry,
        None => entries.push(entry),
    }
}
