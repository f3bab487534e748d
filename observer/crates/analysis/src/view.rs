//! The analysis and the timeline of a stretch of a session, folded together.

use observer_model::Record;

use crate::analysis::Analysis;
use crate::join::join;
use crate::numbers::LAST_TIME_NS;
use crate::summary::Summary;
use crate::timeline::chart::Chart;
use crate::timeline::{ChartRange, Timeline};

/// A time as a user gives it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeBound {
    /// So long into the session.
    After(u64),
    Unix(u64),
}

/// The part of a session that the user asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TimeWindow {
    pub since: Option<TimeBound>,
    pub until: Option<TimeBound>,
}

impl TimeWindow {
    /// For a session that began then.
    pub fn bounds(self, start_ns: u64) -> (u64, u64) {
        let at_ns = |moment| match moment {
            TimeBound::After(ns) => start_ns.saturating_add(ns).min(LAST_TIME_NS),
            TimeBound::Unix(ns) => ns.min(LAST_TIME_NS),
        };
        (self.since.map_or(0, at_ns), self.until.map_or(u64::MAX, at_ns))
    }

    /// The same stretch for sessions that began at other times.
    pub fn starting_at(self, start_ns: u64) -> Self {
        let (since_ns, until_ns) = self.bounds(start_ns);
        let since = self.since.map(|_| TimeBound::Unix(since_ns));
        Self { since, until: self.until.map(|_| TimeBound::Unix(until_ns)) }
    }
}

/// All that any output shows of a session, or of a job's hosts.
#[derive(Clone, Debug)]
pub struct SessionView {
    /// From the session's start up to the window's end.
    pub summary: Summary,
    /// The same up to the window's start, if it has one. Of findings it has only OOMs.
    pub before: Option<Summary>,
    pub bounds: (u64, u64),
    /// `None` unless it was asked for.
    pub chart: Option<Chart>,
}

/// Folds the records of one session into a [`SessionView`].
#[derive(Debug, Default)]
pub struct ViewBuilder {
    window: TimeWindow,
    columns: Option<usize>,
    bounds: Option<(u64, u64)>,
    analysis: Analysis,
    timeline: Option<Timeline>,
    before: Option<Summary>,
}

impl ViewBuilder {
    /// With no `columns` there is no timeline.
    pub fn new(window: TimeWindow, columns: Option<usize>) -> Self {
        Self { window, columns, ..Self::default() }
    }

    pub fn push(&mut self, record: &Record) {
        let is_first = self.bounds.is_none();
        let (since_ns, until_ns) =
            *self.bounds.get_or_insert_with(|| self.window.bounds(record.timestamp_ns));
        if is_first {
            self.timeline =
                self.columns.map(|columns| Timeline::new(record, ChartRange { since_ns, columns }));
        } else if record.timestamp_ns > until_ns {
            return;
        }
        if self.window.since.is_some() && self.before.is_none() && record.timestamp_ns >= since_ns {
            self.before = Some(self.analysis.outline());
        }
        self.analysis.push(record);
        if let Some(timeline) = &mut self.timeline {
            timeline.push(record, &self.analysis);
        }
    }

    /// `report` gives the session's `report.json`, and is called only if the journal lacks records.
    pub fn recall(&mut self, report: impl FnOnce() -> Option<serde_json::Value>) {
        self.analysis.recall(report);
    }

    pub fn view(&self, status: &str) -> SessionView {
        let summary = self.analysis.summary(status);
        let chart = self.timeline.as_ref().map(|timeline| timeline.chart(&summary));
        let bounds = self.bounds.unwrap_or((0, u64::MAX));
        SessionView { summary, before: self.before.clone(), bounds, chart }
    }
}

impl From<Summary> for SessionView {
    fn from(summary: Summary) -> Self {
        Self { summary, before: None, bounds: (0, u64::MAX), chart: None }
    }
}

impl SessionView {
    /// The hosts of one job.
    pub fn join(first: Self, others: Vec<Self>) -> Self {
        let (others, charts): (_, Vec<_>) =
            others.into_iter().map(|view| (view.summary, view.chart)).unzip();
        let summary = join(first.summary, others);
        let clocks = summary.ranks.iter().flat_map(|ranks| &ranks.clocks);
        let offsets = clocks.map(|clock| clock.offset_ns.unwrap_or(0)).chain(std::iter::repeat(0));
        let charts = [first.chart].into_iter().chain(charts).zip(offsets);
        let chart = Chart::join(charts.filter_map(|(chart, ns)| Some((chart?, ns))).collect());
        Self { summary, chart, ..first }
    }

    /// Whether any of the session lies in the window.
    pub fn is_in_window(&self) -> bool {
        let mut sessions = self.summary.hosts().map(|host| &host.session);
        sessions.any(|session| {
            self.overlaps(session.start_ns.unwrap_or(0), session.end_ns.unwrap_or(0))
        })
    }

    pub fn overlaps(&self, start_ns: u64, end_ns: u64) -> bool {
        start_ns <= self.bounds.1 && end_ns >= self.bounds.0
    }
}
