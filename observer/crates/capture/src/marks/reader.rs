//! The thread that reads markers and matches. It sleeps until one comes.
//!
//! It is not the session's thread, because a job's file can be on a file system that hangs.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::{
    Receiver, Sender, SyncSender, {self},
};
use std::time::Duration;
use std::{io, thread};

use observer_host::Clock;
use observer_model::Pid;
use observer_model::rate_limit::Ration;
use rustix::event::{PollFd, PollFlags, poll};

use super::files::Files;
use super::relay::Matches;
use super::tracker::Moment;
use super::{Shared, bell, ring};

/// A wake-up costs far more than a line. After a burst, lines are read together this far apart.
const WAKE_PERIOD: Duration = Duration::from_millis(20);
const WAKES: Ration = Ration::new(1000, WAKE_PERIOD.as_nanos() as u64);
/// A smaller difference between the clocks is only the time between reading them.
const CLOCK_STEP_NS: u64 = 50_000_000;
/// As many as there can be processes.
const MAX_REQUESTS: usize = 1024;

pub(super) enum Request {
    Own(File),
    Output(Matches),
    /// Follow the file that this process names.
    Follow(Pid),
    /// Read all that has come, and then drop `done`.
    CatchUp {
        is_last: bool,
        done: Sender<()>,
    },
}

pub(super) struct Reader {
    requests: SyncSender<Request>,
    bell: Arc<OwnedFd>,
}

impl Reader {
    /// The thread lasts as long as the process: a command may outlive its session, and its file
    /// must still be kept small.
    pub fn start(clock: Clock, shared: Arc<Shared>) -> io::Result<Self> {
        let (requests, inbox) = mpsc::sync_channel(MAX_REQUESTS);
        let (bell, files) = (Arc::new(bell()?), Files::new()?);
        let work = Work {
            clock,
            shared,
            inbox,
            bell: bell.clone(),
            files,
            outputs: Vec::new(),
            wall_offset_ns: 0,
        };
        thread::Builder::new().name("markers".into()).spawn(move || work.run())?;
        Ok(Self { requests, bell })
    }

    /// False if the thread is too far behind.
    pub fn ask(&self, request: Request) -> bool {
        let is_sent = self.requests.try_send(request).is_ok();
        ring(&self.bell);
        is_sent
    }
}

struct Work {
    clock: Clock,
    shared: Arc<Shared>,
    inbox: Receiver<Request>,
    bell: Arc<OwnedFd>,
    files: Files,
    outputs: Vec<Matches>,
    wall_offset_ns: i64,
}

impl Work {
    fn run(mut self) {
        let (mut wakes, mut due_ns) = (WAKES, None);
        loop {
            self.sleep([due_ns, self.files.search_ns].into_iter().flatten().min());
            let mut moment = self.moment();
            while let Ok(request) = self.inbox.try_recv() {
                self.serve(request);
                moment = self.moment();
            }
            self.read(moment);
            let mut tracker = self.shared.tracker();
            due_ns = tracker.settle(moment.now_ns);
            let is_urgent = tracker.wants_snapshot;
            drop(tracker);
            // Anything else can wait for the session's next tick.
            self.shared.bell.iter().filter(|_| is_urgent).for_each(ring);
            self.files.free();
            wakes.spend(moment.now_ns, 1);
            if wakes.left(moment.now_ns) == 0 {
                thread::sleep(WAKE_PERIOD);
            }
        }
    }

    fn moment(&mut self) -> Moment {
        let wall_offset_ns = self.clock.wall_offset_ns();
        if wall_offset_ns.abs_diff(self.wall_offset_ns) >= CLOCK_STEP_NS {
            self.wall_offset_ns = wall_offset_ns;
        }
        Moment { now_ns: self.clock.now_ns(), wall_offset_ns: self.wall_offset_ns }
    }

    fn sleep(&self, until_ns: Option<u64>) {
        let outputs = self.outputs.iter().map(AsFd::as_fd);
        let all = [self.bell.as_fd(), self.files.inotify.as_fd()].into_iter().chain(outputs);
        let mut all = Vec::from_iter(all.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        let left = until_ns.map(|it| Duration::from_nanos(it.saturating_sub(self.clock.now_ns())));
        // An interrupted wait only leads to another look.
        let _ = poll(&mut all, left.and_then(|it| it.try_into().ok()).as_ref());
        if !all[0].revents().is_empty() {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
    }

    fn serve(&mut self, request: Request) {
        let moment = self.moment();
        match request {
            Request::Own(file) => self.files.add_own(file, &self.shared),
            Request::Output(matches) => self.outputs.push(matches),
            Request::Follow(pid) => self.files.add(pid, moment, &self.shared),
            Request::CatchUp { is_last, done } => {
                self.read(moment);
                if is_last {
                    self.files.read_unfinished(moment, &self.shared);
                }
                drop(done);
            }
        }
    }

    fn read(&mut self, moment: Moment) {
        let mut matches = Vec::new();
        self.outputs.retain(|output| output.read(&mut matches));
        // Each stream has a relay of its own.
        matches.sort_by_key(|it| it.time_ns);
        for found in matches {
            let mut tracker = self.shared.tracker();
            found.note_loss(&mut tracker.trouble);
            found.phase.inspect(|phase| tracker.matched(phase, found.time_ns, moment));
        }
        self.files.read(moment, &self.shared);
    }
}
