//! What a job says about itself: the lines of its marker file, and those of its output that match
//! `--mark`. `docs/reference/markers.md` has the format and the limits.

mod command_file;
mod files;
mod lines;
mod losses;
mod marker;
mod named_file;
mod reader;
pub mod relay;
mod tail;
mod tracker;

use std::io;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use observer_host::Clock;
use observer_host::target::Invocation;
use observer_model::{PhaseSource, Pid, Record};

pub use self::command_file::CommandMarkerFile;
use self::losses::LossCause;
use self::reader::{MarkerReader, ReaderRequest};
use self::relay::Relays;
use self::tracker::MarkerTracker;
use crate::poller::Waker;

pub const VARIABLE: &str = "STORMLOG_MARKERS";
/// The reader answers within milliseconds, unless a file system hangs.
const READER_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether a program names a marker file.
pub(crate) fn is_named(invocation: &Invocation) -> bool {
    invocation.variable(VARIABLE).is_some()
}

/// The session's side of the marker reader.
pub(crate) struct Markers {
    clock: Clock,
    shared: Arc<SharedTracker>,
    /// Starts when there is first something to read. `Some(None)` if it could not start.
    reader: Option<Option<MarkerReader>>,
    /// The job is a command of ours, so its processes name no file but the one we gave it.
    is_command: bool,
    causes: Vec<(String, u64)>,
}

struct SharedTracker {
    /// Never held across a read.
    tracker: Mutex<MarkerTracker>,
    /// Wakes the session at the boundary of a phase. Without it, the session learns of one at its
    /// next tick.
    waker: Option<Waker>,
}

impl SharedTracker {
    fn tracker(&self) -> MutexGuard<'_, MarkerTracker> {
        self.tracker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn unreadable(&self, words: impl FnOnce() -> String) {
        self.tracker().losses.note(LossCause::Unreadable, 1, words);
    }
}

impl Markers {
    pub fn new(clock: Clock) -> Self {
        let shared = SharedTracker {
            tracker: MarkerTracker::new(clock.now_ns()).into(),
            waker: Waker::new().ok(),
        };
        Self { clock, shared: shared.into(), reader: None, is_command: false, causes: Vec::new() }
    }

    /// Readable when [`Self::take`] has a boundary. It is watched for edges, and never read.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.shared.waker.as_ref().map(Waker::descriptor)
    }

    /// Reads what a command of ours is about to write.
    pub fn follow_command(
        &mut self,
        file: Result<&CommandMarkerFile, &io::Error>,
        relays: &Relays,
    ) {
        self.is_command = true;
        let file = file.map_err(ToString::to_string);
        match file.and_then(|markers| markers.file.try_clone().map_err(|cause| cause.to_string())) {
            Ok(file) => self.ask(ReaderRequest::CommandFile(file)),
            Err(cause) => self.shared.unreadable(|| format!("markers are not read, since {cause}")),
        }
        for matches in relays.matches() {
            self.ask(ReaderRequest::Output(matches));
        }
        self.catch_up(false);
    }

    /// Reads the file that a process names. This opens nothing.
    pub fn follow(&mut self, pid: Pid) {
        if !self.is_command {
            self.ask(ReaderRequest::Follow(pid));
        }
    }

    /// Waits until every file that was named is open, so that the next line in it counts.
    pub fn wait_until_open(&mut self) {
        self.catch_up(false);
    }

    fn catch_up(&mut self, is_last: bool) {
        if let Some(Some(_)) = self.reader {
            let (done, is_done) = mpsc::channel();
            self.ask(ReaderRequest::CatchUp { is_last, done });
            if is_done.recv_timeout(READER_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout) {
                self.shared.unreadable(|| "a marker file was not read in time".into());
            }
        }
    }

    fn ask(&mut self, request: ReaderRequest) {
        let Self { clock, shared, reader, .. } = self;
        let reader = reader.get_or_insert_with(|| {
            let failed = |cause: &io::Error| {
                shared.unreadable(|| format!("nothing is read: {cause}; see fs.inotify in sysctl"));
            };
            MarkerReader::start(*clock, shared.clone()).inspect_err(failed).ok()
        });
        if reader.as_ref().is_some_and(|reader| !reader.ask(request)) {
            shared.unreadable(|| "a marker file does not answer".into());
        }
    }

    /// Begins a phase of our own, and ends the one before.
    pub fn begin_own_phase(&mut self, name: &str, at_ns: u64) {
        let read_time = tracker::ReadTime { now_ns: self.clock.now_ns(), wall_offset_ns: 0 };
        self.shared.tracker().begin_at((name, PhaseSource::Load), at_ns, read_time);
    }

    /// Takes the new records. True if counters should be read now, for a boundary. Never waits:
    /// the reader wakes the session again when it lets go of the tracker.
    pub fn take(&mut self, out: &mut Vec<Record>) -> bool {
        let Ok(mut tracker) = self.shared.tracker.try_lock() else { return false };
        tracker.take(self.clock.now_ns(), out);
        self.causes = tracker.losses.counts().collect();
        std::mem::take(&mut tracker.wants_counters)
    }

    /// How much was not kept, by cause.
    pub fn causes(&self) -> &[(String, u64)] {
        &self.causes
    }

    /// Reads the last lines, and ends the phases that are open.
    pub fn finish(&mut self, out: &mut Vec<Record>) {
        self.catch_up(true);
        let mut tracker = self.shared.tracker();
        let now_ns = self.clock.now_ns();
        tracker.finish(now_ns);
        tracker.take(now_ns, out);
        self.causes = tracker.losses.counts().collect();
    }
}
