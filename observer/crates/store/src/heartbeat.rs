//! `status.json`: the proof that a session's writer is alive.

use std::fs::File;
use std::io::{
    BufReader, Read, {self},
};
use std::os::unix::fs::FileExt;
use std::sync::Weak;
use std::sync::mpsc::{
    Receiver, RecvTimeoutError, Sender, {self},
};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::dir::Dir;
use super::format::{SPARE_STATUS, STATUS};
use super::{Counters, Error, Status};

const BEAT_EVERY: Duration = Duration::from_secs(1);
/// Ours are under 1 kB.
const MAX_STATUS_BYTES: u64 = 64 << 10;

pub(super) trait Beating: Send + Sync {
    fn beat(&self);
}

/// One thread that beats for any number of sessions, each for as long as it exists. It ends with
/// the last clone.
#[derive(Clone)]
pub(super) struct Pulse(Sender<Weak<dyn Beating>>);

impl Pulse {
    pub fn start() -> io::Result<Self> {
        let (sender, added) = mpsc::channel();
        std::thread::Builder::new().name("store-beat".into()).spawn(move || Self::run(&added))?;
        Ok(Self(sender))
    }

    pub fn add(&self, session: Weak<dyn Beating>) {
        let _ = self.0.send(session);
    }

    fn run(added: &Receiver<Weak<dyn Beating>>) {
        while let Ok(first) = added.recv() {
            let (mut sessions, mut due) = (vec![first], Instant::now() + BEAT_EVERY);
            while !sessions.is_empty() {
                match added.recv_timeout(due.saturating_duration_since(Instant::now())) {
                    Ok(session) => sessions.push(session),
                    Err(RecvTimeoutError::Disconnected) => return,
                    Err(RecvTimeoutError::Timeout) => {
                        due = Instant::now() + BEAT_EVERY;
                        sessions.retain(|it| it.upgrade().inspect(|it| it.beat()).is_some());
                    }
                }
            }
        }
    }
}

#[derive(Debug, Serialize)]
pub(super) struct Beat<'a> {
    pub session_id: &'a str,
    pub status: Status,
    pub observer_pid: u32,
    pub heartbeat_ns: u64,
    pub queued_records: usize,
    pub lost_events: u64,
    /// The number of the journal's last segment, once the session has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_segment: Option<u32>,
    #[serde(flatten)]
    pub counters: Counters,
}

/// What a [`Beat`] tells of how far the journal went.
#[derive(Deserialize)]
pub(super) struct LastBeat {
    pub heartbeat_ns: u64,
    pub last_segment: Option<u32>,
}

pub(super) fn last_beat(folder: &Dir) -> Option<LastBeat> {
    serde_json::from_reader(BufReader::new(folder.read(STATUS).ok()?.take(MAX_STATUS_BYTES))).ok()
}

/// Two files take turns at being `status.json`. Each is overwritten while it is the spare, so a
/// reader sees one whole beat, and a full disk is asked for no new block.
pub(super) struct Heartbeat {
    dir: Dir,
    /// The current file, then the spare.
    files: [File; 2],
    /// A beat is padded to the longest so far, since truncating would be a second step.
    length: usize,
}

impl Heartbeat {
    pub fn create(dir: Dir, first: &Beat) -> Result<Self, Error> {
        let files = [dir.create(STATUS)?, dir.create(SPARE_STATUS)?];
        let mut heartbeat = Self { dir, files, length: 0 };
        // Each file gets its block now.
        heartbeat.write(first)?;
        heartbeat.write(first)?;
        Ok(heartbeat)
    }

    /// Makes its files again, if they were deleted.
    pub fn restore(&mut self) -> Result<(), Error> {
        if self.dir.stat(STATUS).is_none() {
            self.dir.remove(SPARE_STATUS);
            self.files = [self.dir.create(STATUS)?, self.dir.create(SPARE_STATUS)?];
        }
        Ok(())
    }

    pub fn write(&mut self, beat: &Beat) -> Result<(), Error> {
        let mut text =
            serde_json::to_vec(beat).map_err(|cause| self.dir.write_error(STATUS, cause))?;
        self.length = self.length.max(text.len());
        text.resize(self.length, b' ');
        text.push(b'\n');
        let written = self.files[1].write_all_at(&text, 0).and_then(|()| {
            if !self.dir.exchange(STATUS, SPARE_STATUS) {
                return self.files[0].write_all_at(&text, 0);
            }
            self.files.swap(0, 1);
            Ok(())
        });
        written.map_err(|cause| self.dir.write_error(STATUS, cause))
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.dir.remove(SPARE_STATUS);
    }
}
