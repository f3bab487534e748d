//! One job's meter: it turns the session's analysis into snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use observer_analysis::live::{LiveJob, LiveTracker};
use observer_analysis::{Analysis, Summary};
use observer_model::{Identity, Loss, SessionStart};

use super::MetricsRegistry;
use super::findings::{FindingFigures, FindingsRefresher};
use super::sheet::{CommonLabels, shown};
use super::state::JobKey;

/// What scrapes read of one job.
pub(super) struct JobSnapshot {
    pub names: Arc<JobLabels>,
    pub is_running: bool,
    pub live: LiveJob,
    /// By GPU.
    pub times: BTreeMap<Option<u32>, GpuTime>,
    pub findings: Arc<FindingFigures>,
}

#[derive(Default)]
pub(super) struct JobLabels {
    pub common: CommonLabels,
    /// In the catalog's order.
    pub info: [String; 8],
}

#[derive(Clone, Copy, Default)]
pub(super) struct GpuTime {
    pub held_ns: u64,
    pub idle_ns: Option<u64>,
    pub busy_ns: Option<u64>,
}

/// Fed by one session's thread. Dropping it expires the job's series.
pub struct JobMeter {
    board: MetricsRegistry,
    key: JobKey,
    follower: LiveTracker,
    pub(super) renewer: FindingsRefresher,
    names: Option<Arc<JobLabels>>,
    /// The first that was known, since a label that changes makes new series.
    job_id: Option<String>,
    times: BTreeMap<Option<u32>, GpuTime>,
    /// The GPUs that it is on, and how many jobs are on each.
    sharers: Vec<(Option<u32>, u64)>,
    /// What the board has been told.
    loss: Loss,
}

impl JobMeter {
    pub(super) fn new(board: MetricsRegistry) -> Self {
        let key = board.state().admit();
        let (follower, renewer, names, job_id, times, sharers, loss) = Default::default();
        Self { board, key, follower, renewer, names, job_id, times, sharers, loss }
    }

    /// Once a second.
    pub fn publish(&mut self, analysis: &Analysis, now_ns: u64) {
        let jobs = self.follow(analysis, now_ns);
        self.renewer.renew(analysis, now_ns, jobs);
        let Some(names) = self.names.clone() else { return };
        let (live, times) = (self.follower.live.clone(), self.times.clone());
        let findings = self.renewer.findings.clone();
        let job = Arc::new(JobSnapshot { names, is_running: true, live, times, findings });
        self.board.state().set_job(self.key, job, Instant::now());
    }

    /// Leaves a few series for a while, if the job ended badly.
    pub fn finish(mut self, analysis: &Analysis, summary: &Summary) {
        let end_ns = summary.session.end_ns.unwrap_or(0).max(self.follower.live.at_ns);
        self.follow(analysis, end_ns);
        let (findings, ooms) = (FindingFigures::of(summary, end_ns), self.follower.live.ooms);
        if (findings.are_fatal() || ooms != Default::default())
            && let Some(names) = self.names.take()
        {
            let (live, findings) = (LiveJob { ooms, ..LiveJob::default() }, findings.into());
            let job =
                JobSnapshot { names, is_running: false, live, times: BTreeMap::new(), findings };
            self.board.state().linger(self.key, job.into(), Instant::now());
        }
    }

    /// Gives the number of jobs.
    fn follow(&mut self, analysis: &Analysis, now_ns: u64) -> usize {
        let gpu_ns = self.charge(now_ns.saturating_sub(self.follower.live.at_ns));
        let (before, had_model) = (self.follower.live.ooms, self.follower.gpu_model.is_some());
        self.follower.follow(analysis, now_ns);
        let LiveTracker { live, gpu_model, .. } = &self.follower;

        let had_id = self.job_id.is_some();
        self.job_id = self.job_id.take().or_else(|| analysis.job_id());
        if self.names.is_none()
            || (had_id, had_model) != (self.job_id.is_some(), gpu_model.is_some())
        {
            let names = |start| JobLabels::of(start, self.job_id.as_deref(), gpu_model.as_deref());
            self.names = analysis.start().map(|start| names(start).into());
        }

        let mut state = self.board.state();
        let totals = &mut state.totals;
        totals.gpu_ns = totals.gpu_ns.saturating_add(gpu_ns);
        totals.device_ooms += live.ooms.device.count - before.device.count;
        totals.host_ooms += live.ooms.host.count - before.host.count;
        totals.add_loss(&mut self.loss, analysis.loss());
        state.vacate(&self.sharers);
        self.sharers = live.gpus.keys().map(|&gpu| (gpu, state.occupy(gpu))).collect();
        state.running()
    }

    /// Books the time since the last look as that look found things, and gives the GPU time.
    fn charge(&mut self, elapsed_ns: u64) -> u64 {
        let mut all_ns = 0;
        for (&(gpu, sharers), tenancy) in self.sharers.iter().zip(self.follower.live.gpus.values())
        {
            let (time, share_ns) = (self.times.entry(gpu).or_default(), elapsed_ns / sharers);
            time.held_ns += share_ns;
            all_ns += share_ns;
            if let Some(is_idle) = tenancy.is_idle() {
                *time.idle_ns.get_or_insert(0) += if is_idle { share_ns } else { 0 };
            }
            if let Some(percent) = tenancy.utilization_percent {
                *time.busy_ns.get_or_insert(0) += elapsed_ns / 100 * percent;
            }
        }
        all_ns
    }
}

impl Drop for JobMeter {
    fn drop(&mut self) {
        let mut state = self.board.state();
        state.vacate(&self.sharers);
        state.expire(self.key);
    }
}

impl JobLabels {
    fn of(start: &SessionStart, job_id: Option<&str>, gpu_model: Option<&str>) -> Self {
        let Identity { user, container_id, container, pod, namespace, slurm_job, .. } =
            &start.identity;
        let label = |key: &str| start.labels.get(key).map(String::as_str);
        let common = [
            ("session", Some(start.session_id.as_str())),
            ("job_id", job_id),
            ("cluster", label("cluster")),
            ("environment", label("environment")),
            ("team", label("team")),
            ("workload", label("workload")),
            ("release", label("release")),
            ("user", user.as_deref()),
            ("job_namespace", namespace.as_deref()),
        ];
        let info = [
            start.run_id.as_deref(),
            label("model"),
            label("model_revision"),
            label("gpu_model").or(gpu_model),
            pod.as_deref(),
            container.as_deref(),
            container_id.as_deref(),
            slurm_job.as_deref(),
        ];
        Self {
            common: common.map(|(key, value)| (key, shown(value))).into(),
            info: info.map(shown),
        }
    }
}
