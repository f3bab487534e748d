//! The worst of a job's cgroups. Their paths make no labels, so they cannot be told apart.

use observer_model::Pressure;

use crate::state::host::HostState;

/// Each figure of a [`Pressure`], as its resource and kind.
pub const STALLS: [(&str, &str); 5] =
    [("cpu", "some"), ("memory", "some"), ("memory", "full"), ("io", "some"), ("io", "full")];

/// By [`STALLS`].
pub fn stalls_ns(pressure: Pressure) -> [Option<u64>; STALLS.len()] {
    [
        pressure.cpu_some_ns,
        pressure.memory_some_ns,
        pressure.memory_full_ns,
        pressure.io_some_ns,
        pressure.io_full_ns,
    ]
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LiveCgroup {
    /// Of the one that is nearest to its limit, or else the largest.
    pub memory_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub throttled_ns: Option<u64>,
    pub stalls_ns: [Option<u64>; STALLS.len()],
}

impl LiveCgroup {
    pub(super) fn follow(&mut self, host: &HostState, fresh_ns: u64) {
        let fresh = host.readings().filter(|reading| reading.at_ns >= fresh_ns);
        let tightest =
            fresh.filter(|reading| reading.memory_bytes.is_some()).min_by_key(|reading| {
                let bytes = reading.memory_bytes.unwrap_or(0);
                reading.limit_bytes.unwrap_or(u64::MAX).saturating_sub(bytes)
            });
        self.memory_bytes = tightest.and_then(|reading| reading.memory_bytes);
        self.limit_bytes = tightest.and_then(|reading| reading.limit_bytes);
        for reading in host.readings() {
            self.throttled_ns = self.throttled_ns.max(reading.throttled_ns);
            // The stalls of an ancestor are other jobs' too.
            let stalls = reading.pressure.filter(|_| !reading.is_ancestor).unwrap_or_default();
            for (most, ns) in self.stalls_ns.iter_mut().zip(stalls_ns(stalls)) {
                *most = ns.max(*most);
            }
        }
    }
}
