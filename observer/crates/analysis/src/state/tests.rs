use observer_model::{
    Body, DeviceDetail, DeviceProcess, Exit, Health, HealthState, OomKill, Pid, ProcessSample,
    Record, ThrottleReason,
};

use super::table::evicted::REMEMBERED;
use super::table::{ENDED, RUNNING};
use crate::fixture::{MIB, RecordStream, START_NS, training_job};
use crate::summary::{Faults, ProcessSummary, SIGKILL, Summary};

fn pid(summary: &Summary, pid: u32) -> &ProcessSummary {
    summary.processes.iter().find(|process| process.pid == Pid(pid)).expect("it is listed")
}

fn minor_faults(process: &ProcessSummary) -> Option<u64> {
    process.host.faults.map(|faults| faults.minor)
}

/// What the journal does at the start of a segment.
fn repeat_standing(stream: &mut RecordStream) {
    let mut seen = std::collections::HashSet::new();
    let is_latest = |record: &&Record| record.body.carry_key().is_some_and(|key| seen.insert(key));
    let latest: Vec<_> = stream.records.iter().rev().filter(is_latest).cloned().collect();
    stream.records.extend(latest.into_iter().rev());
}

#[test]
fn a_new_segment_at_any_point_changes_nothing() {
    let mut whole = training_job();
    whole.process(3, "second holder").launches(3, 4).process(3, "after exec").exit(3, 2);
    for cut in 0..=whole.records.len() {
        let mut stream = RecordStream { records: whole.records[..cut].to_vec(), now_ns: 0 };
        repeat_standing(&mut stream);
        stream.records.extend_from_slice(&whole.records[cut..]);
        assert_eq!(stream.summary(), whole.summary(), "cut at {cut}");
    }
}

#[test]
fn an_exec_keeps_the_totals_and_takes_the_new_command() {
    let summary =
        RecordStream::new(true).process(1, "sh").faults(1, 7).process(1, "python").summary();
    let [process] = &summary.processes[..] else { panic!("{:?}", summary.processes) };
    assert_eq!((process.command.as_deref(), minor_faults(process)), (Some("python"), Some(7)));
    assert_eq!(process.start_ns, START_NS + 1000);
}

#[test]
fn a_reused_pid_inherits_nothing() {
    let mut stream = RecordStream::new(true);
    stream.process(1, "old").faults(1, 7).gap(Some(1), START_NS, None).exit(1, 3).process(1, "new");
    repeat_standing(&mut stream);
    let summary = stream.summary();
    let [old, new] = &summary.processes[..] else { panic!("{:?}", summary.processes) };
    assert_eq!((old.root, minor_faults(old), old.exit.unwrap().code), (true, Some(7), Some(3)));
    assert_eq!((new.root, minor_faults(new), new.exit), (false, None, None));
    assert!(old.gpu.launches.is_none() && new.gpu.launches.is_some());
}

#[test]
fn roots_come_first_and_the_rest_by_start() {
    let summary = RecordStream::new(true).process(9, "").process(5, "").process(1, "").summary();
    assert_eq!(
        summary.processes.iter().map(|process| process.pid.0).collect::<Vec<_>>(),
        [1, 9, 5]
    );
}

#[test]
fn a_fork_storm_keeps_what_matters_and_counts_the_rest_once() {
    let children = 3 * REMEMBERED as u64;
    let mut stream = RecordStream::new(true);
    stream.process(1, "root").exit(1, 0).rank(2, 1, 0);
    stream.process(3, "gpu").launches(3, 1).exit(3, 0);
    stream.process(4, "heavy").faults(4, 1_000_000).exit(4, 0);
    stream.process(5, "victim").add(Body::OomKill(OomKill { pid: Pid(5) })).exit(5, 0);
    for n in 0..children {
        // These inherit the rank's variables, and the last of them reuse pids.
        let child = 10 + (n % (children - 1000)) as u32;
        stream.rank(child, 2, 0).faults(child, 10).exit(child, 0);
    }
    let summary = stream.exit(2, 0).summary();

    assert!(summary.processes.len() <= 2 * ENDED);
    assert_eq!(
        summary.processes[..5].iter().map(|process| process.pid.0).collect::<Vec<_>>(),
        [1, 2, 3, 4, 5]
    );
    let others = summary.other_processes;
    assert_eq!(others.count + summary.processes.len() as u64, children + 5);
    assert_eq!(others.minor_faults, Some(10 * others.count));
    assert_eq!(others.cpu_ns, None);

    repeat_standing(&mut stream);
    assert!(stream.summary() == summary);
}

#[test]
fn processes_that_never_exit_are_bounded_too() {
    let mut stream = RecordStream::new(true);
    for child in 1..=5 * RUNNING as u32 {
        stream.process(child, "sleep");
    }
    repeat_standing(&mut stream);
    let Summary { processes, other_processes: others, .. } = stream.summary();
    assert!(processes.len() <= 2 * RUNNING && processes[0].root);
    assert_eq!(others.unfinished + processes.len() as u64, 5 * RUNNING as u64);
}

#[test]
fn no_gpu_calls_is_zero_only_where_they_would_have_been_seen() {
    let launches = |stream: &mut RecordStream| {
        let summary = stream.process(1, "job").summary();
        pid(&summary, 1).gpu.launches.map(|launches| launches.count)
    };
    assert_eq!(launches(&mut RecordStream::new(true)), Some(0));
    assert_eq!(launches(&mut RecordStream::new(false)), None);
    assert_eq!(launches(RecordStream::new(true).gap(Some(1), START_NS, None)), None);
    assert_eq!(launches(RecordStream::new(true).gap(None, START_NS, None)), None);
    assert_eq!(launches(RecordStream::new(true).gap(Some(2), START_NS, None)), Some(0));
    assert_eq!(
        launches(RecordStream::new(true).gap(Some(1), START_NS, None).launches(1, 4)),
        Some(4)
    );
}

#[test]
fn a_gap_is_open_until_it_is_replaced_or_withdrawn() {
    let ends = |stream: &RecordStream| -> Vec<_> {
        stream.summary().coverage.gaps.iter().map(|gap| gap.end_ns).collect()
    };
    let mut stream = RecordStream::new(true);
    stream.gap(Some(1), START_NS, None).wait_seconds(5).faults(1, 1);
    assert_eq!(ends(&stream), [stream.records.last().unwrap().timestamp_ns]);
    assert_eq!(ends(stream.gap(Some(1), START_NS, Some(START_NS + 9))), [START_NS + 9]);
    assert!(ends(stream.gap(Some(1), START_NS, Some(START_NS))).is_empty());
    assert!(pid(&stream.summary(), 1).gpu.device_memory.is_some());
}

#[test]
fn faults_and_disk_are_the_larger_of_procfs_and_ebpf() {
    let sample = ProcessSample {
        pid: Pid(1),
        minor_faults: Some(90),
        major_faults: Some(3),
        read_bytes: Some(MIB),
        written_bytes: Some(0),
        ..Default::default()
    };
    let summary =
        RecordStream::new(true).add(Body::ProcessSample(sample.into())).faults(1, 100).summary();
    let host = &pid(&summary, 1).host;
    assert_eq!(host.faults, Some(Faults { minor: 100, major: 3 }));
    assert_eq!(host.disk.unwrap().read_bytes, MIB);
}

#[test]
fn kernels_merge_by_name_and_unlisted_launches_count_as_unnamed() {
    let mut stream = RecordStream::new(true);
    stream
        .kernel(1, 0, "add", 1)
        .kernel(1, 1, "mul", 4)
        .kernel(1, 2, "add", 3)
        .kernel(1, 0, "add", 2);
    let summary = stream.launches(1, 10).summary();
    let gpu = &pid(&summary, 1).gpu;
    let kernels: Vec<_> =
        gpu.kernels.iter().flatten().map(|kernel| (&*kernel.name, kernel.launches)).collect();
    assert_eq!((kernels, gpu.kernels_named_share), (vec![("add", 5), ("mul", 4)], Some(0.9)));
}

#[test]
fn long_lists_keep_what_matters_and_say_that_they_were_cut() {
    let mut stream = RecordStream::new(true);
    for n in 1..=5000 {
        stream.kernel(1, n, &format!("k{n}"), n.into()).failure(1, "cuLaunchKernel", n);
        stream.gap(None, START_NS + u64::from(n), None);
    }
    let summary = stream.summary();
    let ProcessSummary { gpu, truncated, .. } = pid(&summary, 1);
    let (kernels, failures) = (gpu.kernels.as_ref().unwrap(), gpu.failed_calls.as_ref().unwrap());
    assert_eq!((kernels.len(), kernels[0].launches), (2048, 5000));
    assert_eq!((failures.len(), failures[0].code), (32, 5000));
    assert_eq!(truncated, &["failed_calls", "kernels"]);
    assert_eq!((summary.coverage.gaps.len(), summary.coverage.truncated), (256, vec!["gaps"]));
}

#[test]
fn an_ordinal_is_joined_to_the_drivers_figure_for_its_device() {
    let left =
        DeviceProcess { index: 1, pid: Some(Pid(2)), used_bytes: Some(0), ..Default::default() };
    let summary = training_job().add(Body::DeviceProcess(left)).summary();
    let [device] = &pid(&summary, 2).gpu.devices[..] else { panic!("not one device") };
    assert_eq!((device.ordinal, device.uuid.as_deref()), (Some(0), Some("GPU-1")));
    assert_eq!(device.driver_peak_bytes, Some(device.peak_bytes.unwrap() + 512 * MIB));
}

#[test]
fn a_latency_percentile_is_the_top_of_its_bucket() {
    let summary = training_job().summary();
    let latency = pid(&summary, 2).host.disks.as_ref().unwrap()[0].latency_ns.unwrap();
    assert_eq!([latency.p50, latency.p95, latency.p99], [256_000, 512_000, 2_048_000]);
}

#[test]
fn a_power_cap_counts_only_near_the_limit_and_with_a_real_loss_of_clock() {
    let mut stream = RecordStream::new(true);
    for (watts, mhz) in [(70, 345), (690, 1200), (690, 1905), (70, 345), (690, 1905)] {
        stream.add(Body::DeviceDetail(Box::new(DeviceDetail {
            power_mw: Some(watts * 1000),
            power_limit_mw: Some(700_000),
            sm_clock_mhz: Some(mhz),
            max_sm_clock_mhz: Some(1980),
            throttle_reasons: Some(vec![ThrottleReason::Idle, ThrottleReason::PowerCap]),
            ..Default::default()
        })));
    }
    let device = &stream.summary().devices[0];
    assert_eq!(device.throttled, Some([(ThrottleReason::PowerCap, 0.25)].into()));
    assert_eq!((device.power_watts.unwrap().mean, device.utilization_percent), (380.0, None));
}

#[test]
fn a_source_that_recovered_keeps_its_last_problem() {
    let health = |state, detail| Body::Health(Health { source: "nvml".into(), state, detail });
    let mut stream = RecordStream::new(true);
    stream
        .add(health(HealthState::Failed, Some("hung".into())))
        .add(health(HealthState::Healthy, None));
    let source = &stream.summary().coverage.sources[0];
    assert_eq!(
        (source.state, source.last_problem.as_deref()),
        (HealthState::Healthy, Some("hung"))
    );
}

#[test]
fn a_signal_that_the_session_lacked_is_null() {
    let killed = || Body::Exit(Exit { pid: Pid(1), code: None, signal: Some(SIGKILL) });
    let seen = |stream: &mut RecordStream| {
        let summary = stream.faults(1, 1).add(killed()).summary();
        let process = pid(&summary, 1);
        (process.host.disks.clone(), process.exit.unwrap().oom_killed)
    };
    assert_eq!(seen(&mut RecordStream::new(true)), (Some(vec![]), Some(false)));
    let mut stream = RecordStream::new(true);
    for source in ["block_io", "oom_kills"] {
        let (source, state) = (source.into(), HealthState::Unsupported);
        stream.add(Body::Health(Health { source, state, detail: None }));
    }
    assert_eq!(seen(&mut stream), (None, None));
}
