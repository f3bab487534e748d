//! A session's life: it puts its producers' records in order, and hands them to the store and the
//! analysis.

mod context;
pub mod dump;
mod family;
mod feed;
pub mod footprint;
mod gauges;
mod intake;
mod marks;
mod merge;
mod own;
mod profiler;
mod signals;
mod stacks;
mod start;
mod supply;
mod traffic;
mod trial;
mod wait;
mod watchdog;

use std::io::{
    Write, {self},
};
use std::path::{Path, PathBuf};

use observer_analysis::timeline::{COLUMNS, Frame, Timeline};
use observer_analysis::{Analysis, Severity, Summary};
use observer_host::Clock;
use observer_host::target::{Denial, View};
use observer_model::{
    Body, ClockStep, EndReason, Gap, Health, HealthState, Loss, Pid, Record, SECOND_NS,
    STOPPING_NS, SessionEnd,
};
use observer_store::{Counters, Owner, Reports, Writer};

use self::context::Gatherer;
pub use self::context::Preparation;
pub use self::feed::{Delivery, Mailbox};
use self::gauges::Gauges;
pub use self::intake::Intake;
use self::profiler::Profiler;
pub use self::signals::Signals;
pub use self::start::{Settings, Start};
use self::supply::Supply;
pub use self::traffic::{Hosted, Traffic};
pub use self::wait::{Bell, Tick, Waiter};
use self::watchdog::Watchdog;
use crate::marks::{Marks, is_named};

/// NTP slews the monotonic clock too, so any difference between the two is a step.
const CLOCK_STEP_NS: u64 = 50_000_000;
/// Costs move all the time, and nobody needs them by the second.
const OVERHEAD_PERIOD_NS: u64 = 5 * SECOND_NS;
/// The HTML report is left out if it would take more than one in so many bytes of the directory.
const PAGE_SHARE: u64 = 16;

pub struct Session {
    settings: Settings,
    clock: Clock,
    supply: Supply,
    has_probes: bool,
    /// The first running process that we could not read in full.
    pub denial: Option<Denial>,
    marks: Marks,
    writer: Writer,
    analysis: Analysis,
    /// Only for the HTML report.
    timeline: Option<Timeline>,
    batch: Vec<Record>,
    gatherer: Gatherer,
    profiler: Profiler,
    watchdog: Watchdog,
    gauges: Gauges,
    loss: Loss,
    wall_offset_ns: i64,
    overhead_due_ns: u64,
    stop_asked_ns: Option<u64>,
}

/// What is left when a session has ended.
pub struct Outcome {
    pub summary: Summary,
    pub written: Result<(), observer_store::Error>,
    /// Dropping this waits until its own probes have left the kernel.
    _supply: Supply,
}

impl Session {
    fn new(
        mut settings: Settings,
        clock: Clock,
        first: &Record,
        writer: Writer,
        supply: Supply,
    ) -> Self {
        let mut analysis = Analysis::default();
        analysis.push(first);
        Self {
            timeline: settings
                .has_page
                .then(|| Timeline::new(first, Frame { since_ns: 0, columns: COLUMNS })),
            gatherer: Gatherer::new(std::mem::take(&mut settings.preparation)),
            profiler: Profiler::new(settings.cpu_profile),
            watchdog: Watchdog::new(settings.stall_timeout),
            gauges: Gauges::new(settings.board.as_ref()),
            settings,
            clock,
            supply,
            has_probes: matches!(&first.body, Body::SessionStart(start) if start.ebpf),
            denial: None,
            marks: Marks::new(clock),
            writer,
            analysis,
            batch: Vec::new(),
            loss: Loss::default(),
            wall_offset_ns: 0,
            overhead_due_ns: 0,
            stop_asked_ns: None,
        }
    }

    pub fn path(&self) -> &Path {
        self.writer.path()
    }

    /// The output directory, and whose its files are.
    pub fn out(&self) -> (PathBuf, Option<Owner>) {
        (self.settings.out.clone(), self.settings.owner)
    }

    fn check_access(&mut self, pid: Pid, start_ns: u64) {
        let Some(denial) = View::live(pid).and_then(|view| Denial::of(pid, view)) else { return };
        let reason = denial.to_string();
        if denial.hides_libraries && self.has_probes {
            let (signal, reason) = ("cuda".into(), reason.clone());
            self.emit(Body::Gap(Gap { signal, pid: Some(pid), start_ns, end_ns: None, reason }));
        }
        if self.denial.is_none() {
            let (source, state) = ("access".into(), HealthState::Degraded);
            self.emit(Body::Health(Health { source, state, detail: Some(reason) }));
            self.denial = Some(denial);
        }
    }

    fn emit(&mut self, body: Body) {
        self.batch.push(Record { timestamp_ns: self.clock.now_ns(), body });
    }

    /// The job has been asked to stop, as by Ctrl-C, so the way in which it ends is no failure.
    fn note_stop_request(&mut self) {
        let now_ns = self.clock.now_ns();
        self.stop_asked_ns.take_if(|it| now_ns - *it > STOPPING_NS);
        self.stop_asked_ns.get_or_insert(now_ns);
    }

    /// Takes what the supply has ready.
    fn collect(&mut self) {
        let marked = match &mut self.supply {
            Supply::Own(intake) => {
                self.batch.append(&mut intake.records);
                let started = intake.started.drain(..);
                started.filter_map(|(pid, it)| is_named(&it).then_some(pid)).collect()
            }
            Supply::Fed(feed) => feed.take(&mut self.batch),
        };
        marked.into_iter().for_each(|pid| self.marks.follow(pid));
    }

    /// True if more events may be waiting.
    fn drain(&mut self) -> bool {
        let has_more = self.supply.intake().is_some_and(Intake::drain);
        self.collect();
        has_more
    }

    fn look_for_exits(&mut self) {
        self.supply.intake().into_iter().for_each(Intake::look_for_exits);
    }

    fn each_second(&mut self) {
        let now_ns = self.clock.now_ns();
        self.supply.intake().into_iter().for_each(Intake::each_second);
        self.gather_context(false);

        let wall_offset_ns = self.clock.wall_offset_ns();
        if wall_offset_ns.abs_diff(self.wall_offset_ns) >= CLOCK_STEP_NS {
            self.wall_offset_ns = wall_offset_ns;
            self.emit(Body::ClockStep(ClockStep { wall_offset_ns }));
        }
        if now_ns >= self.overhead_due_ns {
            self.overhead_due_ns = now_ns + OVERHEAD_PERIOD_NS;
            self.report_overhead();
        }
        self.report_loss();
        announce(self.writer.announcements());
        if self.settings.board.is_some() {
            self.flush();
            self.gauges.vitals.loss.clone_from(&self.loss);
            self.gauges.vitals.processes = self.supply.pids().count();
            self.gauges.publish(&self.analysis, now_ns);
        }
    }

    fn report_overhead(&mut self) {
        self.gauges.vitals.overhead = self.supply.overhead();
        self.emit(Body::Overhead(self.gauges.vitals.overhead.clone()));
    }

    fn report_loss(&mut self) {
        let mut loss = self.supply.loss();
        self.writer.set_lost_events(loss.lost_events);
        loss.causes.extend(self.marks.causes().iter().cloned());
        let loss = with_store(loss, &self.writer.counters());
        if loss != self.loss {
            self.loss = loss.clone();
            self.emit(Body::Loss(loss));
        }
    }

    fn flush(&mut self) {
        self.collect();
        if !self.batch.is_empty() {
            let batch = in_order(&mut self.batch, &mut self.analysis, &mut self.timeline);
            self.gauges.push(&batch);
            self.writer.push(batch);
            dump_ooms(&mut self.analysis, &self.writer);
        }
    }

    pub fn finish(mut self, reason: EndReason, command: &str) -> Outcome {
        self.marks.finish(&mut self.batch);
        self.finish_watching();
        self.profile(true);
        self.gather_context(true);
        self.supply.intake().into_iter().for_each(Intake::finish);
        self.flush();
        self.report_overhead();
        self.report_loss();
        let room = self.settings.limits.max_bytes / PAGE_SHARE;
        let Self {
            supply,
            writer,
            mut analysis,
            mut timeline,
            mut batch,
            gauges,
            clock,
            marks,
            stop_asked_ns,
            ..
        } = self;
        let mut loss = supply.loss();
        loss.causes.extend(marks.causes().iter().cloned());
        let timestamp_ns = clock.now_ns();
        batch.push(Record {
            timestamp_ns,
            body: Body::SessionEnd(SessionEnd { reason, stop_asked_ns }),
        });
        let last = in_order(&mut batch, &mut analysis, &mut timeline);
        dump_ooms(&mut analysis, &writer);
        let (mut summary, announcements) = (None, writer.announcements());
        let written = writer.finish(last, |counters| {
            analysis.push(&Record { timestamp_ns, body: Body::Loss(with_store(loss, counters)) });
            let summary = summary.insert(analysis.summary("completed"));
            let page = timeline
                .map(|it| observer_report::html::page(&summary.clone().into(), &it.chart(summary)));
            let page = page.filter(|it| it.len() as u64 <= room);
            Reports {
                json: observer_report::report::json(summary, command, Severity::Warning),
                page,
            }
        });
        announce(announcements);
        let summary = summary.unwrap_or_else(|| analysis.summary("completed"));
        gauges.finish(&analysis, &summary);
        Outcome { summary, written, _supply: supply }
    }

    /// For a command that could not be started.
    pub fn discard(self) {
        let announcements = self.writer.announcements();
        self.writer.discard();
        announce(announcements);
    }
}

/// Takes the batch, and shows it to the analysis.
fn in_order(
    batch: &mut Vec<Record>,
    analysis: &mut Analysis,
    timeline: &mut Option<Timeline>,
) -> Vec<Record> {
    batch.sort_by_key(|record| record.timestamp_ns);
    for record in batch.iter() {
        analysis.push(record);
        timeline.iter_mut().for_each(|it| it.push(record, analysis));
    }
    std::mem::take(batch)
}

/// Tells the user what the store has removed or lost. A terminal that has gone is no error.
fn announce(lines: impl Fn() -> Vec<String>) {
    for line in lines() {
        let _ = io::stderr().write_all((observer_report::text::printable(&line) + "\n").as_bytes());
    }
}

fn dump_ooms(analysis: &mut Analysis, writer: &Writer) {
    analysis.take_alarms().into_iter().for_each(|alarm| writer.dump(dump::of(alarm)));
}

fn with_store(mut loss: Loss, counters: &Counters) -> Loss {
    loss.dropped_records += counters.dropped_records;
    loss.causes.extend(counters.causes.clone());
    loss
}

pub fn without_ebpf(error: Option<&observer_probe::Error>) -> Health {
    let detail = error.map_or_else(|| "turned off by --no-ebpf".into(), ToString::to_string);
    Health { source: "ebpf".into(), state: HealthState::Unsupported, detail: Some(detail) }
}
