//! `--cpu-profile`: tells the profiler which processes there are, and takes its records.

use std::io::{
    Write, {self},
};
use std::time::{Duration, Instant};

use observer_host::threads::profile;
use observer_host::threads::profile::Profiling;
use observer_model::{Body, Health, HealthState, PROFILER, Pid};

use super::Session;

/// For the names of the last samples.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) enum Profiler {
    Off,
    Wanted,
    /// With the processes that it was last told of.
    On(Profiling, Vec<Pid>),
}

impl Profiler {
    pub fn new(is_wanted: bool) -> Self {
        if is_wanted { Self::Wanted } else { Self::Off }
    }
}

impl Session {
    /// Once an interval, and with `is_last` before the session ends.
    pub(super) fn profile(&mut self, is_last: bool) {
        if matches!(self.profiler, Profiler::Wanted) {
            self.start_profiler();
        }
        let Profiler::On(profiling, told) = &mut self.profiler else { return };
        self.batch.extend(profiling.records.try_iter());
        if !self.supply.pids().eq(told.iter().copied()) {
            *told = self.supply.pids().collect();
            // Its thread ends only when this sender is dropped.
            let _ = profiling.targets.send(told.clone());
        }
        if is_last
            && let Profiler::On(Profiling { targets, records }, _) =
                std::mem::replace(&mut self.profiler, Profiler::Off)
        {
            drop(targets);
            let deadline = Instant::now() + PATIENCE;
            let next =
                || records.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
            self.batch.extend(std::iter::from_fn(next));
        }
    }

    fn start_profiler(&mut self) {
        let (profiler, state, detail) = match profile::start(self.clock) {
            Ok(profiling) => (Profiler::On(profiling, Vec::new()), HealthState::Healthy, None),
            Err(cause) => {
                let detail = match cause.kind() {
                    io::ErrorKind::PermissionDenied => {
                        "perf events are not permitted: run as root, with CAP_PERFMON, or with \
                         kernel.perf_event_paranoid at 1 or less"
                            .into()
                    }
                    _ => format!("a perf event cannot be opened: {cause}"),
                };
                let _ =
                    writeln!(io::stderr(), "warning: there will be no CPU profile, since {detail}");
                (Profiler::Off, HealthState::Unsupported, Some(detail))
            }
        };
        self.profiler = profiler;
        self.emit(Body::Health(Health { source: PROFILER.into(), state, detail }));
    }
}
