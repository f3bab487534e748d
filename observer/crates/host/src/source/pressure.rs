//! Pressure stall information, which the host and cgroup v2 give in the same form.

use std::path::Path;

use observer_model::Pressure;

use super::counter::RebasedCounters;
use crate::text;

/// Reads the files `cpu`, `memory` and `io`, each with `suffix`. `None` where the kernel has none.
pub(super) fn read(
    directory: &Path,
    suffix: &str,
    counters: &mut RebasedCounters,
) -> Option<Pressure> {
    let [cpu, memory, io] =
        ["cpu", "memory", "io"].map(|name| text::read(directory.join(format!("{name}{suffix}"))));
    let mut stalled_ns = |name, text: &str, kind| {
        let line = text.lines().find(|line| line.starts_with(kind));
        let record = line.and_then(|line| procfs::parse_pressure_record(line).ok());
        counters.scaled(name, record.map(|record| record.total), 1000)
    };
    let pressure = Pressure {
        cpu_some_ns: stalled_ns("cpu some", &cpu, "some "),
        memory_some_ns: stalled_ns("memory some", &memory, "some "),
        memory_full_ns: stalled_ns("memory full", &memory, "full "),
        io_some_ns: stalled_ns("io some", &io, "some "),
        io_full_ns: stalled_ns("io full", &io, "full "),
    };
    (pressure != Pressure::default()).then_some(pressure)
}
