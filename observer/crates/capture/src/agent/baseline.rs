//! Makes the agent's counters start at zero for each session.
//!
//! Each function subtracts `first`, the session's first record of a kind, from `now`. A counter
//! that `first` lacks is filled in when it first appears.

use observer_model::{CgroupSample, DeviceDetail, Disk, HostSample, Port, Pressure};

/// Subtracts each of these optional counters.
macro_rules! since {
    ($now:ident, $first:ident: $($field:ident),*) => {{
        $($now.$field = $now.$field.map(|count| count.saturating_sub(*$first.$field.get_or_insert(count)));)*
    }};
}

pub(super) fn device(now: &mut DeviceDetail, first: &mut DeviceDetail) {
    since!(now, first: energy_mj, pcie_replays, pcie_errors, nvlink_sent_bytes, nvlink_received_bytes,
        nvlink_errors, ecc_corrected, ecc_uncorrected);
}

pub(super) fn cgroup(now: &mut CgroupSample, first: &mut CgroupSample) {
    since!(now, first: refault_bytes, local_refault_bytes, memory_limit_hits, oom_kills, cpu_ns,
        cpu_periods, throttled_periods, throttled_ns);
    pressure(&mut now.pressure, &mut first.pressure);
}

pub(super) fn host(now: &mut HostSample, first: &mut HostSample) {
    since!(now, first: cpu_busy_ns, cpu_idle_ns, cpu_iowait_ns, cpu_steal_ns, reclaimed_bytes,
        swapped_in_bytes, swapped_out_bytes, refault_bytes, oom_kills, tcp_sent_segments, tcp_retransmits);
    pressure(&mut now.pressure, &mut first.pressure);
    listed(&mut now.disks, &mut first.disks, |disk| &disk.name, disk);
    listed(&mut now.interfaces, &mut first.interfaces, |interface| &interface.name, port);
    listed(&mut now.infiniband, &mut first.infiniband, |link| &link.name, port);
}

fn pressure(now: &mut Option<Pressure>, first: &mut Option<Pressure>) {
    let (Some(now), first) = (now, first.get_or_insert_default()) else { return };
    since!(now, first: cpu_some_ns, memory_some_ns, memory_full_ns, io_some_ns, io_full_ns);
}

/// Keeps only the disks or ports that have been busy since `first`, which `subtract` tells.
fn listed<T: Clone>(
    now: &mut Vec<T>,
    first: &mut Vec<T>,
    name: fn(&T) -> &String,
    subtract: fn(&mut T, &mut T) -> bool,
) {
    // What is missing from a list that had room was at zero.
    let was_cut = first.len() >= HostSample::MAX_LISTED;
    now.retain_mut(|item| match first.iter_mut().find(|baseline| name(baseline) == name(item)) {
        Some(before) => subtract(item, before),
        None => {
            let has_room = first.len() < 4 * HostSample::MAX_LISTED;
            first.extend((was_cut && has_room).then(|| item.clone()));
            !was_cut
        }
    });
}

fn disk(now: &mut Disk, first: &mut Disk) -> bool {
    let has_moved = now != first;
    for (now, first) in [
        (&mut now.read_bytes, first.read_bytes),
        (&mut now.written_bytes, first.written_bytes),
        (&mut now.requests.count, first.requests.count),
        (&mut now.requests.total_ns, first.requests.total_ns),
        (&mut now.busy_ns, first.busy_ns),
    ] {
        *now = now.saturating_sub(first);
    }
    has_moved
}

fn port(now: &mut Port, first: &mut Port) -> bool {
    let has_moved = now != first;
    since!(now, first: received_bytes, sent_bytes, errors, dropped_packets, link_downs, send_wait_ticks);
    has_moved
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_begin_with_the_session_and_levels_stay() {
        let disk =
            |name: &str, read_bytes| Disk { name: name.into(), read_bytes, ..Disk::default() };
        let sample = |cpu_busy_ns, oom_kills, disks| HostSample {
            memory_available_bytes: Some(5),
            cpu_busy_ns,
            oom_kills,
            disks,
            ..HostSample::default()
        };
        let mut first = sample(Some(100), None, vec![disk("idle", 7), disk("busy", 7)]);
        let mut now =
            sample(Some(130), Some(4), vec![disk("idle", 7), disk("busy", 9), disk("new", 3)]);
        host(&mut now, &mut first);
        assert_eq!(now, sample(Some(30), Some(0), vec![disk("busy", 2), disk("new", 3)]));
        assert_eq!(first.oom_kills, Some(4));
    }
}
