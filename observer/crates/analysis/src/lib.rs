//! From records to answers: one streaming fold, for a live session and a replayed one alike.
//!
//! The state is bounded, and nothing here reads `/proc` or a clock. The journal repeats standing
//! records in each segment, so folding one of those again must change nothing: keep the latest or
//! the largest, and count only records that have no [`Body::standing_key`].

mod advice;
mod bounded;
mod code;
pub mod compare;
pub mod context;
mod coverage;
mod curve;
mod devices;
mod error_code;
mod finding;
mod gauge;
mod gpu;
pub mod hang;
mod history;
mod host;
mod job_failure;
mod join;
mod kind;
mod layers;
mod leak;
pub mod live;
mod lost_records;
mod oom;
pub mod phases;
mod picture;
mod process;
mod processes;
pub mod profile;
pub mod ranks;
mod recent;
mod room;
pub mod serving;
mod subject;
pub mod summary;
pub mod timeline;
mod unseen;
mod usage;
mod wording;

#[cfg(any(test, feature = "testing"))]
pub mod fixture;
#[cfg(test)]
mod tests;

use observer_model::{
    Body, DeviceDetail, DeviceSample, Gap, Overhead, Record, SessionEnd, SessionStart,
};

use self::advice::AllocationKinds;
use self::context::ContextState;
use self::coverage::CoverageState;
use self::devices::DeviceTable;
pub use self::devices::throttling;
pub use self::finding::{Confidence, Finding, Severity};
use self::hang::HangState;
use self::host::HostState;
use self::join::join;
pub use self::kind::FindingKind;
pub use self::layers::{GpuRef, MemoryLevel};
pub use self::oom::{OomAlarm, OomSource};
use self::oom::{OomContext, OomState};
use self::phases::PhaseState;
pub use self::picture::{SessionView, TimeBound, TimeWindow, ViewBuilder};
use self::process::MeasuredSignals;
use self::processes::ProcessTable;
use self::profile::ProfileState;
use self::ranks::RankState;
use self::room::CapacityHistory;
use self::subject::ProcessView;
pub use self::summary::Summary;

/// In the year 2116. A later record is damage, and would overflow sums of times.
const LAST_TIME_NS: u64 = 1 << 62;

/// What is known of one session so far.
#[derive(Debug, Default)]
pub struct Analysis {
    start: Option<SessionStart>,
    end: Option<SessionEnd>,
    /// Those of the session's `report.json`, for a journal that lacks records.
    saved_findings: Vec<Finding>,
    first_ns: Option<u64>,
    last_ns: Option<u64>,
    overhead: Option<Overhead>,
    coverage: CoverageState,
    processes: ProcessTable,
    devices: DeviceTable,
    host: HostState,
    ooms: OomState,
    room: CapacityHistory,
    kinds: AllocationKinds,
    context: ContextState,
    phases: PhaseState,
    profile: ProfileState,
    ranks: RankState,
    marks: live::MarkState,
    serving: serving::ServingState,
    /// A live session asks it whether the job has stalled.
    pub hangs: HangState,
}

impl Analysis {
    pub fn push(&mut self, record: &Record) {
        if record.timestamp_ns > LAST_TIME_NS {
            return;
        }
        self.fold(record);
        let pid = record.body.pid();
        if let Some(process) = pid.and_then(|it| self.processes.holder_mut(it, record.timestamp_ns))
        {
            process.follow_layers(record, &self.devices);
        }
        if record.body.is_detail() {
            self.ooms.detail(record);
        } else {
            let known = OomContext::new(
                self.start.as_ref(),
                self.first_ns,
                &self.coverage,
                &self.processes,
                &self.devices,
            );
            self.ooms.push(record, &known);
        }
    }

    /// Whether the job has stalled, which a live session asks.
    pub fn hangs(&self) -> &HangState {
        &self.hangs
    }

    /// The OOMs that became known since the last call.
    pub fn take_alarms(&mut self) -> Vec<OomAlarm> {
        self.ooms.take_alarms()
    }

    fn fold(&mut self, record: &Record) {
        let at_ns = record.timestamp_ns;
        self.first_ns.get_or_insert(at_ns);
        self.last_ns = self.last_ns.max(Some(at_ns));
        self.phases.push(record);
        if record.body.is_detail() {
            return self.kinds.push(&record.body);
        }
        self.room.push(record);
        self.context.push(record);
        self.profile.push(record);
        self.ranks.push(record);
        self.hangs.push(record);
        if let Some(pid) = record.body.pid() {
            return self.processes.push(pid, record);
        }
        match &record.body {
            Body::SessionStart(start) => {
                self.first_ns = Some(at_ns);
                self.processes.set_roots(&start.roots);
                self.start = Some(SessionStart::clone(start));
            }
            Body::SessionEnd(end) => self.end = Some(end.clone()),
            Body::Overhead(overhead) => self.overhead = Some(overhead.clone()),
            Body::Health(health) => self.coverage.health(health),
            Body::Gap(gap) => {
                self.coverage.gaps.push(gap);
                self.end_readings(gap);
            }
            Body::Loss(loss) => self.coverage.loss.clone_from(loss),
            Body::Device(device) => self.devices.identify(device),
            Body::DeviceSample(sample) => self.devices.sample(at_ns, sample),
            Body::DeviceDetail(detail) => self.devices.detail(at_ns, detail),
            Body::DeviceProcess(outsiders) => self.devices.outsiders(outsiders),
            Body::DeviceEvent(event) => self.devices.event(at_ns, event),
            Body::HostSample(sample) => self.host.sample(sample),
            Body::CgroupSample(sample) => self.host.cgroup(at_ns, sample),
            Body::Phase(phase) => self.marks.phase(phase),
            Body::Progress(progress) => self.marks.progress(progress),
            _ => self.serving.push(record),
        }
    }

    /// A GPU's reading holds until its next one, but not across a time in which it was not read.
    fn end_readings(&mut self, gap: &Gap) {
        if !gap.hides_everything() && !["nvml", "amdgpu"].contains(&gap.signal.as_str()) {
            return;
        }
        for index in self.devices.identities().into_iter().map(|it| it.index) {
            if self.devices.memory(index).is_some_and(|it| it.at_ns <= gap.start_ns) {
                let sample =
                    Body::DeviceSample(DeviceSample { index, ..Default::default() }.into());
                let detail =
                    Body::DeviceDetail(DeviceDetail { index, ..Default::default() }.into());
                [sample, detail]
                    .into_iter()
                    .for_each(|body| self.fold(&Record { timestamp_ns: gap.start_ns, body }));
            }
        }
    }

    /// `status` is `completed`, `running` or `interrupted`, which the records alone cannot tell.
    pub fn summary(&self, status: &str) -> Summary {
        let mut summary = self.outline(status);
        summary.context = self.context.summary(&summary);
        summary.phases = self.phases.summary(&summary);
        unseen::qualify(&mut summary);
        self.serving.complete(&mut summary);
        summary.profile = self.profile.summary(&summary);
        summary.hang = self.hangs.summary(&summary);
        summary.ranks = self.ranks.summary(&summary, &self.subjects(&summary));
        summary.findings = self.oom_findings(summary.status != "running");
        summary.findings = finding::in_order(self.findings(&summary));
        summary
    }

    /// The part of the summary that is only copied, and needs no search.
    fn outline(&self, status: &str) -> Summary {
        let start = self.start.as_ref();
        let ebpf = start.is_some_and(|start| start.ebpf);
        let context = MeasuredSignals {
            gpu_calls: ebpf && !self.coverage.gaps.hide_gpu_calls(),
            fault_files: ebpf && !self.coverage.lacks("fault_files"),
            block_io: ebpf && !self.coverage.lacks("block_io"),
            oom_kills: ebpf && !self.coverage.lacks("oom_kills"),
            devices: &self.devices.identities(),
        };
        let last_ns = self.last_ns.unwrap_or_default();
        let mut coverage = self.coverage.summary(ebpf, last_ns, self.processes.gaps());
        coverage.truncated.extend(bounded::names_of_cut([
            ("gaps", self.coverage.gaps.is_cut() || self.processes.gaps_are_cut()),
            ("devices", self.devices.is_cut()),
            ("cgroups", self.host.is_cut()),
            ("ooms", self.ooms.is_cut()),
        ]));
        let lacks_end = self.end.is_none() && coverage.gaps.iter().any(lost_records::is_damage);
        let status = if status == "completed" && lacks_end { "incomplete" } else { status };
        let text =
            |of: fn(&SessionStart) -> &String| start.map(of).filter(|it| !it.is_empty()).cloned();
        Summary {
            status: status.into(),
            session: summary::SessionSummary {
                id: start.map(|start| start.session_id.clone()),
                host: text(|start| &start.host),
                kernel: text(|start| &start.kernel),
                observer_version: text(|start| &start.observer_version),
                collector: start.and_then(|start| start.collector.clone()),
                start_ns: self.first_ns,
                end_ns: self.last_ns,
                end_reason: self.end.as_ref().map(|it| it.reason),
                job_id: start.and_then(|s| s.job_id.clone()).or_else(|| self.processes.job_id()),
                run_id: start.and_then(|start| start.run_id.clone()),
                labels: start.map(|start| start.labels.clone()).unwrap_or_default(),
                identity: start.map(|start| start.identity.clone()).unwrap_or_default(),
            },
            coverage,
            devices: self.devices.summaries(),
            host: self.host.summary(),
            cgroups: self.host.cgroups(),
            overhead: self.overhead.as_ref().map(|overhead| summary::OverheadSummary {
                budget: start.and_then(|start| start.budget),
                hits: overhead.hits,
                hit_cost_ns: overhead.hit_cost_ns,
                target_added_ns: overhead.target_added_ns,
                observer_cpu_ns: overhead.observer_cpu_ns,
                observer_peak_rss_bytes: overhead.observer_peak_rss_bytes,
            }),
            ..self.processes.outline(&context)
        }
    }

    fn subjects<'a>(&'a self, summary: &'a Summary) -> Vec<ProcessView<'a>> {
        let interval_ms = self.start.as_ref().map_or(0, |start| start.interval_ms);
        self.processes.subjects(summary, interval_ms.saturating_mul(1_000_000))
    }

    fn oom_findings(&self, is_over: bool) -> Vec<Finding> {
        let known = OomContext::new(
            self.start.as_ref(),
            self.first_ns,
            &self.coverage,
            &self.processes,
            &self.devices,
        );
        self.ooms.findings(&known, is_over)
    }

    /// Asks each detector. `summary` is whole, but has only the findings on OOMs.
    fn findings(&self, summary: &Summary) -> Vec<Finding> {
        let mut findings = summary.findings.clone();
        let subjects = self.subjects(summary);
        findings.extend(leak::findings(&subjects, &self.room));
        findings.extend(advice::findings(summary, &subjects, &self.room, &self.kinds));
        findings.extend(self.hangs.findings(summary));
        findings.extend(summary.ranks.iter().flat_map(|it| it.findings.clone()));
        serving::temper(&mut findings, summary);
        findings.extend(self.phases.findings(summary));
        findings.extend(self.context.findings(summary));
        findings.extend(serving::findings(summary));
        lost_records::complete(&mut findings, &self.saved_findings, summary);
        job_failure::judge(
            &mut findings,
            summary,
            self.end.as_ref().and_then(|it| it.stop_asked_ns),
        );
        findings.extend(lost_records::damage(summary));
        findings
    }
}

/// `part` of `whole`, which is unknown when there is no whole.
fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

/// A sum that a damaged journal cannot overflow.
pub fn total(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

/// An empty list says "none", so it is given only where its entries would have been seen.
fn list<T>(entries: Vec<T>, measured: bool) -> Option<Vec<T>> {
    (measured || !entries.is_empty()).then_some(entries)
}
