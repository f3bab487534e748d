//! What a session is told before it begins, and its first record.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use observer_host::Clock;
use observer_host::target::{Names, Naming};
use observer_metrics::Board;
use observer_model::{Body, Pid, Record, SessionStart};
use observer_store::{Limits, Owner};

use super::Preparation;

#[derive(Clone)]
pub struct Settings {
    pub out: PathBuf,
    pub limits: Limits,
    pub owner: Option<Owner>,
    pub duration: Option<Duration>,
    pub interval: Duration,
    /// `None` to load nothing into the kernel.
    pub probes: Option<observer_probe::Options>,
    pub naming: Naming,
    pub board: Option<Board>,
    pub cpu_profile: bool,
    /// Whether it leaves an HTML report.
    pub has_page: bool,
    /// How long a command of ours may go without progress.
    pub stall_timeout: Option<Duration>,
    pub preparation: Preparation,
}

pub struct Start {
    pub clock: Clock,
    pub at_ns: u64,
    pub roots: Vec<Pid>,
    pub names: Names,
    pub ebpf: bool,
}

impl Start {
    pub(super) fn record(self, settings: &Settings) -> Record {
        let system = rustix::system::uname();
        let Names { job_id, run_id, labels, identity } = self.names;
        let start = SessionStart {
            session_id: uuid::Uuid::new_v4().to_string(),
            host: system.nodename().to_string_lossy().into_owned(),
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .ok()
                .map(|it| it.trim().into()),
            kernel: system.release().to_string_lossy().into_owned(),
            observer_version: env!("CARGO_PKG_VERSION").into(),
            roots: self.roots,
            interval_ms: settings.interval.as_millis() as u64,
            budget: settings.probes.and_then(|it| it.budget),
            ebpf: self.ebpf,
            job_id,
            run_id,
            labels,
            identity,
            collector: None,
        };
        Record { timestamp_ns: self.at_ns, body: Body::SessionStart(start.into()) }
    }
}
