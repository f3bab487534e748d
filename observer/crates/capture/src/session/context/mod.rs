//! Gathers what is needed to trust the session.
//!
//! The job's files may be on a slow disk, so each look at them has a short-lived thread.

mod cold;
mod git;
mod libraries;
mod look;
mod program;
mod quiet;
mod storage;

use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{
    Receiver, {self},
};
use std::thread::{
    JoinHandle, {self},
};
use std::time::{Duration, Instant};

use observer_host::target::{Invocation, User};
use observer_model::{Body, ColdStart, Context, Pid, QuietWait};
use procfs::Current;

use self::look::Knowledge;
use super::{Session, Signals};

/// A job loads its libraries early, so the pause between looks doubles up to this many seconds.
const LONGEST_PAUSE: u32 = 300;
/// It falls back to this when another process loads a GPU library.
const PAUSE_AFTER_NEWS: u32 = 4;
/// The launcher and the first ranks. The others map the same libraries.
const FIRST_PROCESSES: usize = 4;
/// Little of the second that exit may take.
const FINISH_WAIT: Duration = Duration::from_millis(200);

/// What was done before the job started.
#[derive(Clone, Default)]
pub struct Preparation {
    /// Whose rights the command will have, if not ours.
    user: Option<User>,
    wait_quiet: Option<QuietWait>,
    cold_start: Option<Vec<ColdStart>>,
}

impl Preparation {
    /// Waits for quiet up to `limit`, if there is one, and drops `paths` from the page cache.
    pub fn make(
        limit: Option<Duration>,
        paths: &[PathBuf],
        user: Option<&User>,
        signals: &Signals,
        say: fn(&str),
    ) -> Result<Self, Refusal> {
        // A mistyped path must not cost the wait.
        cold::check(paths, user)?;
        let wait_quiet = limit.map(|limit| quiet::wait(limit, signals, say)).transpose()?;
        // Last, so that nothing has time to read the files back in.
        let cold_start = (!paths.is_empty()).then(|| cold::start(paths, user, signals, say));
        Ok(Self { user: user.cloned(), wait_quiet, cold_start: cold_start.transpose()? })
    }
}

/// Why the command must not start.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("a signal said to stop")]
    Interrupted,
    #[error("--cold-start cannot read {}: {cause}; name a file or folder of the job's", .path.display())]
    Path { path: PathBuf, cause: io::Error },
    #[error("--cold-start cannot take on the rights of the user behind sudo: {0}")]
    Rights(io::Error),
}

impl Refusal {
    pub fn is_interruption(&self) -> bool {
        matches!(self, Self::Interrupted)
    }
}

impl Signals {
    fn check_for_stop(&self) -> Result<(), Refusal> {
        let asks_to_stop = std::iter::from_fn(|| self.next()).any(|it| it.asks_to_stop());
        if asks_to_stop { Err(Refusal::Interrupted) } else { Ok(()) }
    }
}

pub(super) struct Gatherer {
    user: Option<User>,
    /// With the looker, while there is one.
    knowledge: Option<Knowledge>,
    looker: Option<(JoinHandle<Knowledge>, Receiver<Context>)>,
    latest: Context,
    is_written: bool,
    last_loader: Option<Pid>,
    pause: u32,
    paused_for: u32,
}

impl Gatherer {
    pub fn new(Preparation { user, wait_quiet, cold_start }: Preparation) -> Self {
        let load = procfs::LoadAverage::current().ok();
        let load_average = load.map(|it| (f64::from(it.one) * 100.0).round() / 100.0);
        let latest = Context { load_average, wait_quiet, cold_start, ..Context::default() };
        Self {
            user,
            knowledge: Some(Knowledge::new(latest.clone())),
            looker: None,
            latest,
            is_written: false,
            last_loader: None,
            pause: 0,
            paused_for: 0,
        }
    }

    /// Looks at a command of ours before it starts, since it may end before the first look at it.
    pub fn begin(&mut self, command: &Invocation) {
        let (command, user) = (command.clone(), self.user.take());
        self.start(move |knowledge, publish| knowledge.of_command(&command, user, publish));
    }

    fn start(&mut self, look: impl FnOnce(&mut Knowledge, &dyn Fn(&Context)) + Send + 'static) {
        let Some(mut knowledge) = self.knowledge.take() else { return };
        let (sender, results) = mpsc::channel();
        let thread = thread::Builder::new().name("context".into()).spawn(move || {
            super::footprint::step_back();
            look(&mut knowledge, &|context| _ = sender.send(context.clone()));
            knowledge
        });
        self.looker = thread.ok().map(|it| (it, results));
    }

    /// Takes what the looker has found, and waits for the rest until `deadline`.
    fn collect(&mut self, deadline: Instant) {
        while let Some((_, results)) = &self.looker {
            match results.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(context) => {
                    self.is_written &= context == self.latest;
                    self.latest = context;
                }
                Err(mpsc::RecvTimeoutError::Timeout) => return,
                Err(mpsc::RecvTimeoutError::Disconnected) => {
                    self.knowledge = self.looker.take().and_then(|(it, _)| it.join().ok());
                }
            }
        }
    }

    /// Counts one second.
    fn is_due(&mut self, loader: Option<Pid>) -> bool {
        if std::mem::replace(&mut self.last_loader, loader) != loader {
            self.pause = self.pause.min(PAUSE_AFTER_NEWS);
        }
        self.paused_for = self.paused_for.saturating_add(1);
        let is_due = self.paused_for >= self.pause && self.knowledge.is_some();
        if is_due {
            (self.pause, self.paused_for) = ((self.pause * 2).clamp(1, LONGEST_PAUSE), 0);
        }
        is_due
    }
}

impl Session {
    /// Once a second, and with `is_last` before the session ends.
    pub(super) fn gather_context(&mut self, is_last: bool) {
        let deadline = Instant::now() + if is_last { FINISH_WAIT } else { Duration::ZERO };
        let (root, loader) = self.analysis.root_and_last_loader();
        self.gatherer.collect(deadline);
        if self.gatherer.is_due(loader) || is_last {
            let others = self.supply.pids().take(FIRST_PROCESSES).chain(self.supply.pids().last());
            let is_alive = |pid: &Pid| self.supply.contains(*pid);
            let root = root.filter(is_alive);
            let mut others: Vec<_> = others.chain(loader.filter(is_alive)).collect();
            others.sort_unstable();
            others.dedup();
            others.retain(|&pid| Some(pid) != root);
            self.gatherer.start(move |it, publish| it.of_processes(root, &others, publish));
            self.gatherer.collect(deadline);
        }
        if !std::mem::replace(&mut self.gatherer.is_written, true) {
            self.emit(Body::Context(self.gatherer.latest.clone().into()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn looks_grow_rare_until_another_process_loads_a_gpu_library() {
        let mut gatherer = Gatherer::new(Preparation::default());
        let loader = |second| (second >= 1000).then_some(Pid(7));
        let looks: Vec<_> = (0..1020).filter(|&it| gatherer.is_due(loader(it))).collect();
        assert_eq!(looks, [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811, 1000, 1008]);
    }
}
