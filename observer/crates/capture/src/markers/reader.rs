//! The thread that reads markers and matches. It sleeps until one comes.
//!
//! It is not the session's thread, because a job's file can be on a file system that hangs.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{io, thread};

use observer_host::Clock;
use observer_host::queue::{self, QueueReceiver, QueueSender};
use observer_model::Pid;
use observer_model::rate_limit::TokenBucket;
use rustix::event::{PollFd, PollFlags, poll};

use super::SharedTracker;
use super::files::MarkerFiles;
use super::relay::MatchReceiver;
use super::tracker::ReadTime;
use crate::poller::Waker;

/// A wake-up costs far more than a line. After a burst, lines are read together this far apart.
const WAKE_PERIOD: Duration = Duration::from_millis(20);
const WAKES: TokenBucket = TokenBucket::new(1000, WAKE_PERIOD.as_nanos() as u64);
/// A smaller difference between the clocks is only the time between reading them.
const CLOCK_STEP_NS: u64 = 50_000_000;
/// As many as there can be processes.
const MAX_REQUESTS: usize = 1024;

pub(super) enum ReaderRequest {
    CommandFile(File),
    Output(MatchReceiver),
    /// Follow the file that this process names.
    Follow(Pid),
    /// Read all that has come, and then drop `done`.
    CatchUp {
        is_last: bool,
        done: Sender<()>,
    },
}

pub(super) struct MarkerReader {
    requests: QueueSender<ReaderRequest>,
    waker: Arc<Waker>,
}

impl MarkerReader {
    /// The thread lasts as long as the process: a command may outlive its session, and its file
    /// must still be kept small.
    pub fn start(clock: Clock, shared: Arc<SharedTracker>) -> io::Result<Self> {
        let (requests, inbox) = queue::channel(MAX_REQUESTS);
        let (waker, files) = (Arc::new(Waker::new()?), MarkerFiles::new()?);
        let work = ReaderThread {
            clock,
            shared,
            inbox,
            waker: waker.clone(),
            files,
            outputs: Vec::new(),
            wall_offset_ns: 0,
        };
        thread::Builder::new().name("markers".into()).spawn(move || work.run())?;
        Ok(Self { requests, waker })
    }

    /// False if the thread is too far behind.
    pub fn ask(&self, request: ReaderRequest) -> bool {
        let is_sent = self.requests.push(request);
        self.waker.wake();
        is_sent
    }
}

struct ReaderThread {
    clock: Clock,
    shared: Arc<SharedTracker>,
    inbox: QueueReceiver<ReaderRequest>,
    waker: Arc<Waker>,
    files: MarkerFiles,
    outputs: Vec<MatchReceiver>,
    wall_offset_ns: i64,
}

impl ReaderThread {
    fn run(mut self) {
        let (mut wakes, mut due_ns) = (WAKES, None);
        loop {
            self.sleep([due_ns, self.files.search_ns].into_iter().flatten().min());
            let mut read_time = self.read_time();
            while let Some(request) = self.inbox.pop() {
                self.serve(request);
                read_time = self.read_time();
            }
            self.read(read_time);
            let mut tracker = self.shared.tracker();
            due_ns = tracker.write_due_progress(read_time.now_ns);
            let is_urgent = tracker.wants_counters;
            drop(tracker);
            // Anything else can wait for the session's next tick.
            if is_urgent && let Some(session) = &self.shared.waker {
                session.wake();
            }
            self.files.free();
            wakes.spend(read_time.now_ns, 1);
            if wakes.left(read_time.now_ns) == 0 {
                thread::sleep(WAKE_PERIOD);
            }
        }
    }

    fn read_time(&mut self) -> ReadTime {
        let wall_offset_ns = self.clock.wall_offset_ns();
        if wall_offset_ns.abs_diff(self.wall_offset_ns) >= CLOCK_STEP_NS {
            self.wall_offset_ns = wall_offset_ns;
        }
        ReadTime { now_ns: self.clock.now_ns(), wall_offset_ns: self.wall_offset_ns }
    }

    fn sleep(&self, until_ns: Option<u64>) {
        let outputs = self.outputs.iter().map(AsFd::as_fd);
        let all = [self.waker.as_fd(), self.files.inotify.as_fd()].into_iter().chain(outputs);
        let mut all = Vec::from_iter(all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        let left = until_ns
            .map(|until_ns| Duration::from_nanos(until_ns.saturating_sub(self.clock.now_ns())));
        // An interrupted wait only leads to another turn.
        let _ = poll(&mut all, left.and_then(|left| left.try_into().ok()).as_ref());
        if !all[0].revents().is_empty() {
            self.waker.reset();
        }
    }

    fn serve(&mut self, request: ReaderRequest) {
        let read_time = self.read_time();
        match request {
            ReaderRequest::CommandFile(file) => self.files.add_command_file(file, &self.shared),
            ReaderRequest::Output(matches) => self.outputs.push(matches),
            ReaderRequest::Follow(pid) => self.files.add(pid, read_time, &self.shared),
            ReaderRequest::CatchUp { is_last, done } => {
                self.read(read_time);
                if is_last {
                    self.files.read_unfinished(read_time, &self.shared);
                }
                drop(done);
            }
        }
    }

    fn read(&mut self, read_time: ReadTime) {
        let mut matches = Vec::new();
        self.outputs.retain(|output| output.read(&mut matches));
        // Each stream has a relay of its own.
        matches.sort_by_key(|found| found.time_ns);
        for found in matches {
            let mut tracker = self.shared.tracker();
            found.note_loss(&mut tracker.losses);
            if let Some(phase) = &found.phase {
                tracker.matched(phase, found.time_ns, read_time);
            }
        }
        self.files.read(read_time, &self.shared);
    }
}
