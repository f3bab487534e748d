//! `--cpu-profile`: tells the profiler which processes there are, and takes its records.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use observer_host::threads::profile;
use observer_host::threads::profile::Profiler;
use observer_model::{Body, Health, HealthState, PROFILER, Pid};

use super::Session;

/// How long the end of a session waits for the frames of the last samples to be named.
const FINISH_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) enum ProfilerState {
    Off,
    Wanted,
    /// With the processes that the profiler was last told of.
    On(Profiler, Vec<Pid>),
}

impl ProfilerState {
    pub fn new(is_wanted: bool) -> Self {
        if is_wanted { Self::Wanted } else { Self::Off }
    }
}

impl Session {
    /// Call once an interval.
    pub(super) fn update_profile(&mut self) {
        if matches!(self.profiler, ProfilerState::Wanted) {
            self.start_profiler();
        }
        let ProfilerState::On(profiling, pids) = &mut self.profiler else { return };
        self.batch.extend(profiling.records.try_iter());
        if !self.source.pids().eq(pids.iter().copied()) {
            *pids = self.source.pids().collect();
            // The profiler's thread ends only when this sender is dropped.
            let _ = profiling.targets.send(pids.clone());
        }
    }

    pub(super) fn finish_profile(&mut self) {
        self.update_profile();
        let profiler = std::mem::replace(&mut self.profiler, ProfilerState::Off);
        let ProfilerState::On(Profiler { targets, records }, _) = profiler else { return };
        drop(targets);
        let deadline = Instant::now() + FINISH_TIMEOUT;
        let time_left = || deadline.saturating_duration_since(Instant::now());
        while let Ok(record) = records.recv_timeout(time_left()) {
            self.batch.push(record);
        }
    }

    fn start_profiler(&mut self) {
        let (profiler, state, detail) = match profile::start(self.clock.for_threads()) {
            Ok(profiling) => (ProfilerState::On(profiling, Vec::new()), HealthState::Healthy, None),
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
                (ProfilerState::Off, HealthState::Unsupported, Some(detail))
            }
        };
        self.profiler = profiler;
        self.emit(Body::Health(Health { source: PROFILER.into(), state, detail }));
    }
}
