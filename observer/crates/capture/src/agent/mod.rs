//! The host agent: finds every GPU job, and observes each as a session.
//!
//! One thread owns the probes and the sources, and routes their records. Each session has a thread of
//! its own, so that one job's slow disk or costly analysis holds up no other.

mod admission;
mod baseline;
mod candidate;
mod checkpoints;
mod config;
mod group;
mod job;
mod jobs;
mod log;
mod machine;
mod plan;
mod portion;
mod refusals;
mod reload;
mod route;
mod rules;
mod scout;
mod turn;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use observer_host::Clock;
use observer_host::source::Sources;
use observer_host::target::{Origin, View};
use observer_metrics::{AgentVitals, Board, MachineMeter, Vitals};
use observer_model::rate_limit::Ration;
use observer_model::{EndReason, Pid};
use observer_probe::Probes;
use observer_store::Archive;

use self::admission::Admissions;
pub use self::checkpoints::checkpoint_tool;
pub use self::config::Config;
use self::job::Desk;
use self::jobs::Jobs;
use self::log::Log;
pub use self::plan::Plan;
pub use self::rules::Rules;
use self::scout::{Round, Scout};
use crate::session::{Bell, Intake, Settings, Tick, Waiter, footprint};

/// For a look at every process. One that hangs must not keep the agent from its other work.
const SCAN_PATIENCE: Duration = Duration::from_secs(5);
/// For all sessions to be written at the end. Each gives up on a hung disk well before.
const END_PATIENCE: Duration = Duration::from_secs(20);
/// Over all jobs, since each also samples the host.
const SNAPSHOTS: Ration = Ration::per_second(256, 20);

pub struct Agent {
    is_enabled: bool,
    max_jobs: usize,
    rules: Arc<Rules>,
    listen: Option<SocketAddr>,
    checkpoint_tool: Option<PathBuf>,
    desk: Desk,
    origin: Origin,
    intake: Intake,
    jobs: Jobs,
    admissions: Admissions,
    /// Processes that have left a job.
    reconsider: Vec<Pid>,
    scout: Scout,
    waiter: Waiter,
    /// Rung by a session that wants a snapshot.
    bell: Arc<Bell>,
    snapshots: Ration,
    ticks: (Tick, Tick),
    seconds: u64,
    meter: Option<MachineMeter>,
    vitals: Vitals,
}

impl Agent {
    /// Returns once the jobs that run now have their probes.
    pub fn start(config: Config, archive: Archive, board: Option<Board>) -> io::Result<Self> {
        let Config { enabled, max_jobs, rules, listen, settings, checkpoint_tool } = config;
        let intake = start_intake(&settings, enabled);
        let (waiter, bell) = (Waiter::new()?, Arc::new(Bell::new()?));
        waiter.watch(Some(bell.descriptor()), false)?;
        let agent = AgentVitals { last_reload_succeeded: true, ..AgentVitals::default() };
        let mut this = Self {
            is_enabled: enabled,
            max_jobs,
            rules: Arc::new(rules),
            listen,
            checkpoint_tool,
            meter: board.as_ref().map(Board::machine),
            vitals: Vitals { agent: Some(agent), ..Vitals::default() },
            ticks: Tick::pair(intake.epoch_ns(), settings.interval, intake.clock.now_ns()),
            desk: Desk { settings: Settings { board, ..settings }, archive, log: Log::start()? },
            origin: Origin::of(View::main_thread(Pid(std::process::id()))).unwrap_or_default(),
            intake,
            jobs: Jobs::default(),
            admissions: Admissions::default(),
            reconsider: Vec::new(),
            scout: Scout::start()?,
            waiter,
            bell,
            snapshots: SNAPSHOTS,
            seconds: 0,
        };
        footprint::prepare();
        this.begin()?;
        let out = this.desk.settings.out.display();
        this.desk.log.say(match enabled {
            true => format!(
                "observing GPU jobs into {out}: {} now",
                reload::count_of_jobs(this.jobs.all.len())
            ),
            false => "observing nothing, since the configuration says enabled = false".into(),
        });
        Ok(this)
    }

    /// With a new intake.
    fn begin(&mut self) -> io::Result<()> {
        if let Some(tool) = self.checkpoint_tool.clone().filter(|_| self.is_enabled) {
            self.intake.probe_error = Some(observer_probe::Error::Checkpoints(tool));
        }
        let (intake, interval) = (&self.intake, self.desk.settings.interval);
        if let Some(error) = &intake.probe_error {
            self.desk.log.say(format!("warning: no GPU calls will be seen, since {error}"));
        }
        self.waiter.watch(intake.descriptor(), false)?;
        self.ticks = Tick::pair(intake.epoch_ns(), interval, intake.clock.now_ns());
        (self.vitals.health, self.vitals.interval) = (intake.health(), interval);
        self.scan();
        self.publish();
        Ok(())
    }

    fn scout_pace(&self) -> scout::Pace {
        let is_told = self.intake.probes().is_some_and(Probes::hears_of_loads);
        if is_told { scout::BESIDE_KERNEL } else { scout::ALONE }
    }

    fn send_scout(&mut self, is_full: bool) {
        let (rules, observed) = (self.rules.clone(), self.intake.pids().collect());
        if self.is_enabled {
            self.scout.ask(Round { rules, observed, pace: self.scout_pace(), is_full });
        }
    }

    /// Looks at every process now.
    fn scan(&mut self) {
        self.send_scout(true);
        let found = self.scout.take(SCAN_PATIENCE);
        self.admit(found.into_iter().map(|pid| (pid, None)));
    }

    /// Ends the session of a job that goes on.
    fn abandon(&mut self, id: u64, reason: EndReason) {
        // Twice, for the children that it forked meanwhile.
        for _ in 0..2 {
            let pids = self.jobs.all.get(&id).map(|it| Vec::from_iter(it.pids.iter().copied()));
            self.intake.release(&pids.unwrap_or_default());
            self.route();
        }
        self.end(id, reason);
    }

    fn end(&mut self, id: u64, reason: EndReason) {
        self.launch_sessions();
        self.vitals.overhead.observer_cpu_ns = footprint::cpu_ns();
        self.jobs.end(id, reason, &self.intake, &self.vitals.overhead);
    }

    fn end_all(&mut self, reason: EndReason) {
        self.intake.finish();
        self.route();
        for (id, has_exited) in
            Vec::from_iter(self.jobs.all.iter().map(|(&id, job)| (id, job.pids.is_empty())))
        {
            self.end(id, if has_exited { EndReason::Exited } else { reason });
        }
    }

    /// Ends every session. True if those were all written whole.
    pub fn stop(mut self, reason: EndReason) -> bool {
        self.jobs.reap(Duration::ZERO);
        let failed = self.jobs.failed;
        self.end_all(reason);
        self.jobs.reap(END_PATIENCE);
        self.announce_removals();
        self.desk.log.flush();
        self.jobs.failed == failed && self.jobs.closing.is_empty()
    }
}

fn start_intake(settings: &Settings, is_enabled: bool) -> Intake {
    let clock = Clock::start();
    let probes = settings
        .probes
        .filter(|_| is_enabled)
        .map(|it| observer_probe::Options { discovers: true, ..it });
    Intake::start(clock, Sources::start_for_host(clock, settings.interval), probes)
}
