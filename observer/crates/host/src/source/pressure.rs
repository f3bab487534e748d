//! Pressure stall information, which the host and cgroup v2 give in the same form.

use std::path::Path;

use observer_model::Pressure;

use super::counter::Counters;
use super::text;

/// Reads the files `cpu`, `memory` and `io`, each with `suffix`. `None` where the kernel has none.
pub(super) fn read(directory: &Path, suffix: &str, counters: &mut Counters) -> Option<Pressure> {
    let [cpu, memory, io] =
        ["cpu", "memory", "io"].map(|name| text::read(directory.join(format!("{name}{suffix}"))));
    let mut stalled_ns = |name, text, kind| {
        let total = text::line(text, kind).and_then(|line| line.rsplit_once("total="));
        counters.scaled(name, total.and_then(|(_, microseconds)| microseconds.parse().ok()), 1000)
    };
    let pressure = Pressure {
        cpu_some_ns: stalled_ns("cpu some", &cpu, "some"),
        memory_some_ns: stalled_ns("memory some", &memory, "some"),
        memory_full_ns: stalled_ns("memory full", &memory, "full"),
        io_some_ns: stalled_ns("io some", &io, "some"),
        io_full_ns: stalled_ns("io full", &io, "full"),
    };
    (pressure != Pressure::default()).then_some(pressure)
}
