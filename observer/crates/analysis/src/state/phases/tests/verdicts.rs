use observer_model::{DeviceDetail, DeviceProcess, ProcessSample, ThrottleReason};

use super::*;
use crate::fixture::{GIB, MIB, RecordStream};
use crate::summary::{Confidence, PhaseLimit, PhaseSummary};

fn beside(ebpf: bool, around: BackgroundLoad, doing: ProcessLoad) -> PhaseSummary {
    let mut job = PhasedJob::new(ebpf);
    job.around = around;
    job.mark("work").does(10.0, doing).only()
}

fn alone(doing: ProcessLoad) -> PhaseSummary {
    beside(true, BackgroundLoad::default(), doing)
}

#[track_caller]
fn assert_verdict(phase: &PhaseSummary, limit: &str, confidence: Confidence, words: &str) {
    assert_eq!((&*phase.limit.to_string(), phase.confidence), (limit, confidence), "{}", phase.why);
    assert!(phase.why.contains(words), "{}", phase.why);
}

fn ranks(all: impl IntoIterator<Item = ProcessLoad>) -> PhaseSummary {
    let all: Vec<_> = (10..).zip(all).collect();
    PhasedJob::with_ranks(all.len() as u32).mark("train").all_do(10.0, &all).only()
}

#[test]
fn the_plain_cases() {
    assert_verdict(&alone(feeding(0, Some(97))), "gpu", High, "spun in syncs and copies 97%");
    assert_verdict(&alone(feeding(0, Some(55))), "gpu + host wait", Medium, "45% of a core");
    assert_verdict(&alone(COMPUTING), "cpu (one thread)", High, "Thread 1 (python)");
    assert_verdict(
        &alone(ProcessLoad { user: 6.0, ..IDLE }),
        "cpu (many threads)",
        High,
        "6.0 cores",
    );
    assert_verdict(&alone(READING), "disk (nvme)", High, MODEL);
    assert_verdict(&alone(ProcessLoad { user: 0.01, ..IDLE }), "idle", High, "1.0% of a core");
    let brief = PhasedJob::new(true).mark("brief").does(0.4, COMPUTING).only();
    assert_verdict(&brief, "too short", Low, "400 ms");
}

#[test]
fn without_ebpf_the_same_come_with_less_confidence() {
    let polled = |doing| beside(false, BackgroundLoad::default(), doing);
    assert_verdict(&polled(feeding(0, Some(97))), "gpu", Medium, "GPU 0");
    assert_verdict(&polled(COMPUTING), "cpu (one thread)", Medium, "Thread 1");
    assert_verdict(&polled(READING), "disk (nvme)", Medium, "nvme0n1");
    let crowded = BackgroundLoad { cores: 15.0, ..BackgroundLoad::default() };
    let queued = ProcessLoad { user: 0.4, queued: 0.6, ..IDLE };
    assert_verdict(&beside(false, crowded, queued), "cpu contention", Medium, "60%");
    let pressed =
        BackgroundLoad { refaults: READING.read, limit_hits: 90, ..BackgroundLoad::default() };
    assert_verdict(&beside(false, pressed, READING), "ram", Medium, "limit of 4.0 GiB");
}

#[test]
fn spinning_in_a_sync_is_waiting_and_unknown_utilisation_is_not_idleness() {
    assert_verdict(&alone(feeding(0, None)), "gpu", Medium, "utilisation is not known");
    let blind = beside(false, BackgroundLoad::default(), feeding(0, None));
    assert_verdict(&blind, "cpu (one thread)", Low, "may be waiting for the GPU");
    let asleep = ProcessLoad { launches: 50, gpu: Some((0, None)), ..IDLE };
    assert_eq!(alone(asleep).limit, PhaseLimit::HostWait);

    let detail = DeviceDetail { sm_active_percent: Some(88), ..Default::default() };
    let active =
        beside(false, BackgroundLoad { detail, ..BackgroundLoad::default() }, feeding(0, None));
    assert_verdict(&active, "gpu", Medium, "multiprocessors were 88% active");
}

#[test]
fn a_sync_that_has_not_returned_is_waiting_too() {
    let mut job = PhasedJob::new(true);
    job.mark("one long kernel");
    for second in 1..=5 {
        let mut calls = observer_model::Calls { pid: Pid(1), ..Default::default() };
        (calls.syncs.unfinished_ns, calls.syncs.spinning_ns) = (second * SECOND_NS, Some(0));
        job.does(1.0, COMPUTING).stream.add(Body::Calls(calls.into()));
    }
    assert_eq!(job.only().limit, PhaseLimit::Gpu);
}

#[test]
fn a_neighbours_gpu_io_and_refaults_are_not_the_jobs() {
    let noisy = || BackgroundLoad {
        cores: 8.0,
        gpu_percent: Some(95),
        refaults: 900 * MIB,
        limit_hits: 500,
        disk_bytes: GIB,
        ..BackgroundLoad::default()
    };
    let launching = ProcessLoad { launches: 100, gpu: Some((0, Some(3))), ..COMPUTING };
    assert_verdict(&beside(true, noisy(), launching), "cpu (one thread)", High, "with this work");
    for ebpf in [true, false] {
        assert_eq!(beside(ebpf, noisy(), IDLE).limit, PhaseLimit::Idle);
        assert_eq!(beside(ebpf, noisy(), READING).limit.to_string(), "disk (nvme)");
    }
    let taking_turns = ProcessLoad { syncing: 0.97, spinning: 0.97, ..feeding(0, Some(48)) };
    assert_verdict(&beside(true, noisy(), taking_turns), "gpu", Medium, "busy with this work");
}

#[test]
fn throttling_takes_a_real_loss_of_clock_on_a_working_gpu() {
    use ThrottleReason::*;
    let limit = |reason, watts: u32, sm_clock_mhz, doing| {
        let detail = DeviceDetail {
            power_mw: Some(watts * 1000),
            power_limit_mw: Some(700_000),
            sm_clock_mhz,
            max_sm_clock_mhz: Some(1980),
            throttle_reasons: Some(vec![reason]),
            ..Default::default()
        };
        beside(true, BackgroundLoad { detail, ..BackgroundLoad::default() }, doing).limit
    };
    let busy = feeding(0, Some(99));
    assert_eq!(limit(PowerCap, 698, Some(1905), busy), PhaseLimit::Gpu);
    assert_eq!(limit(PowerCap, 698, None, busy), PhaseLimit::Gpu);
    assert_eq!(limit(PowerCap, 698, Some(1200), busy), PhaseLimit::Throttled);
    assert_eq!(limit(PowerCap, 400, Some(1200), busy), PhaseLimit::Gpu);
    assert_eq!(limit(SoftwareThermal, 400, Some(1965), busy), PhaseLimit::Gpu);
    assert_eq!(limit(SoftwareThermal, 400, Some(1700), busy), PhaseLimit::Throttled);
    assert_eq!(limit(HardwareThermal, 400, None, busy), PhaseLimit::Throttled);
    assert_eq!(limit(HardwareThermal, 90, Some(900), feeding(0, Some(4))), PhaseLimit::OneThread);
    assert_eq!(limit(HardwareThermal, 400, Some(900), feeding(1, Some(99))), PhaseLimit::Gpu);
}

#[test]
fn a_gpu_with_only_a_stray_context_is_no_imbalance() {
    let limit = |bytes| {
        let mut job = PhasedJob::new(true);
        job.mark("work");
        for _ in 0..10 {
            let (pid, used_bytes, utilization_percent) = (Some(Pid(1)), Some(bytes), Some(0));
            let idle = DeviceProcess { index: 0, pid, used_bytes, utilization_percent };
            job.does(1.0, feeding(3, Some(98))).stream.add(Body::DeviceProcess(idle));
        }
        job.only()
    };
    assert_eq!(limit(100 * MIB).limit, PhaseLimit::Gpu);
    assert_verdict(&limit(GIB), "gpu imbalance", High, "GPU 0 only 0%");
}

#[test]
fn imbalance_beside_a_neighbour_does_not_wait_for_the_drivers_next_reading() {
    let mut job = PhasedJob::new(true);
    job.around.gpu_percent = Some(100);
    job.mark("work").stream.device_memory(1, GIB);
    for index in [0, 1] {
        let (pid, used_bytes, utilization_percent) = (Some(Pid(1)), Some(GIB), Some(1));
        job.stream.add(Body::DeviceProcess(DeviceProcess {
            index,
            pid,
            used_bytes,
            utilization_percent,
        }));
    }
    job.does(4.0, ProcessLoad { gpu: None, ..feeding(0, None) });
    assert_verdict(&job.only(), "gpu imbalance", High, "GPU 1 only 0%");
}

#[test]
fn queueing_is_contention_only_behind_others() {
    let on_two_cpus = |cores, doing| {
        let mut job = PhasedJob::new(true);
        (job.cpus, job.around.cores) = ("4-5", cores);
        job.mark("work").does(10.0, doing).only()
    };
    let crowded = ProcessLoad { user: 1.96, queued: 6.0, ..IDLE };
    assert_verdict(&on_two_cpus(9.0, crowded), "cpu (many threads)", High, "out of 2 CPUs");
    let displaced = ProcessLoad { user: 0.9, queued: 1.1, ..IDLE };
    assert_verdict(&on_two_cpus(9.0, displaced), "cpu contention", High, "other processes");
    assert_eq!(on_two_cpus(0.0, displaced).limit, PhaseLimit::ManyThreads);
}

#[test]
fn a_quota_is_contention_for_a_job_that_wants_to_run() {
    let throttled = || BackgroundLoad { throttled: 10, ..BackgroundLoad::default() };
    let held = ProcessLoad { user: 0.5, queued: 0.5, ..IDLE };
    assert_verdict(
        &beside(true, throttled(), held),
        "cpu contention",
        High,
        "quota of 50% of a core",
    );
    assert_eq!(beside(true, throttled(), IDLE).limit, PhaseLimit::Idle);
}

#[test]
fn a_first_read_is_disk_and_a_second_is_ram() {
    let full = |refaults| BackgroundLoad { refaults, limit_hits: 90, ..BackgroundLoad::default() };
    let reclaiming = ProcessLoad { reclaim: 0.05, ..READING };
    assert_eq!(beside(true, full(0), reclaiming).limit.to_string(), "disk (nvme)");
    assert_verdict(&beside(true, full(READING.read), reclaiming), "ram", High, MODEL);
    let spinning_pool = ProcessLoad { user: 15.0, ..reclaiming };
    assert_eq!(beside(true, full(READING.read), spinning_pool).limit, PhaseLimit::Ram);
    let prefetching = ProcessLoad { faults: 0, ..spinning_pool };
    assert_eq!(beside(true, full(READING.read), prefetching).limit, PhaseLimit::ManyThreads);
}

#[test]
fn a_disk_so_fast_that_nobody_sleeps_still_limits_but_a_prefetcher_does_not() {
    let fast = ProcessLoad { user: 0.05, system: 0.85, uninterruptible: 0.1, read: GIB, ..READING };
    assert_eq!(alone(fast).limit.to_string(), "disk (nvme)");
    assert_eq!(alone(ProcessLoad { user: 12.0, ..READING }).limit, PhaseLimit::ManyThreads);
    assert_eq!(alone(ProcessLoad { gpu: Some((0, Some(96))), ..READING }).limit, PhaseLimit::Gpu);
    assert_eq!(
        alone(ProcessLoad { system: 1.0, written: 4096, ..IDLE }).limit,
        PhaseLimit::OneThread
    );
}

#[test]
fn reads_with_no_block_io_are_the_networks_and_writes_may_be_flushed_by_the_kernel() {
    let busy_disk = || BackgroundLoad { disk_bytes: 200 * MIB, ..BackgroundLoad::default() };
    let remote = ProcessLoad { disk: None, ..READING };
    assert_eq!(beside(true, busy_disk(), remote).limit.to_string(), "disk (network)");
    let buffered = ProcessLoad { read: 0, faults: 0, written: 200 * MIB, ..remote };
    assert_verdict(&beside(true, busy_disk(), buffered), "disk (nvme)", High, "wrote 2.0 GiB");
    assert_eq!(alone(buffered).limit.to_string(), "disk (network)");
}

#[test]
fn a_stacked_device_has_the_kind_of_the_disk_below() {
    use observer_model::{Disk, DiskKind, HostSample};
    let mut job = PhasedJob::new(true);
    let disks =
        vec![Disk { name: "loop0".into(), kind: Some(DiskKind::Stacked), ..Default::default() }];
    job.stream.add(Body::HostSample(HostSample { disks, ..Default::default() }.into()));
    job.mark("load").does(5.0, ProcessLoad { disk: Some("loop0"), ..READING });
    assert_verdict(&job.only(), "disk (nvme)", High, "loop0");
}

#[test]
fn its_own_swapping_is_ram() {
    let mut job = PhasedJob::new(true);
    job.mark("work");
    for second in 1..=5 {
        let (swap_bytes, major_faults) = (Some(GIB), Some(second * 9000));
        let sample = ProcessSample { pid: Pid(1), swap_bytes, major_faults, ..Default::default() };
        job.does(1.0, ProcessLoad { faults: 0, ..READING })
            .stream
            .add(Body::ProcessSample(sample.into()));
    }
    assert_verdict(&job.only(), "ram", High, "1.0 GiB in swap");
}

#[test]
fn old_swap_does_not_make_a_cold_load_ram() {
    let mut job = PhasedJob::new(false);
    let swapped = ProcessSample { pid: Pid(1), swap_bytes: Some(GIB), ..Default::default() };
    job.stream.add(Body::ProcessSample(swapped.into()));
    assert_eq!(job.pause(2.0).mark("load").does(5.0, READING).limits(), ["load: disk (nvme)"]);
}

#[test]
fn reclaim_is_ram_also_beside_a_little_io() {
    let logging = ProcessLoad { system: 0.7, reclaim: 0.7, written: 2 * MIB, ..IDLE };
    assert_verdict(&alone(logging), "ram", High, "memory to be freed");
}

#[test]
fn ranks_are_judged_apart() {
    assert_verdict(&ranks([COMPUTING; 8]), "cpu (one thread)", High, "All 8 ranks");
    assert_verdict(&ranks((0..4).map(|n| feeding(n, Some(98)))), "gpu", High, "Its 4 GPUs");
    let uneven = [(0, 98), (1, 40)].map(|(n, percent)| feeding(n, Some(percent)));
    assert_verdict(&ranks(uneven), "gpu imbalance", High, "GPU 1 only");
    let blocked = ProcessLoad { blocked: 0.95, ..IDLE };
    assert_verdict(&ranks([blocked, blocked, READING]), "disk (nvme)", Medium, "Only rank 2 of 3");
    assert_verdict(&ranks([feeding(0, None), COMPUTING]), "cpu (one thread)", Medium, "rank 1");
}

#[test]
fn children_too_brief_to_be_sampled_count_through_their_parent() {
    let mut job = PhasedJob::new(true);
    job.mark("build");
    for second in 1..=5 {
        let mut sample = ProcessSample { pid: Pid(1), ..Default::default() };
        (sample.cpu_user_ns, sample.cpu_system_ns) = (Some(0), Some(0));
        sample.children_cpu_ns = Some(second * SECOND_NS);
        job.pause(1.0).stream.add(Body::ProcessSample(sample.into()));
    }
    assert_verdict(&job.only(), "cpu (one thread)", High, "took turns");
}

#[test]
fn a_job_does_not_count_on_the_gpu_where_only_its_variables_put_it() {
    let mut stream = RecordStream::on_gpu(true);
    stream.device(1).ledger(1, 500).wait_seconds(1).resident(1, 1).by_driver(Some(1), 1, 500 << 20);
    let phases = stream.wait_seconds(2).resident(1, 1).exit(1, 0).summary().phases.unwrap();
    let phases = serde_json::to_value(phases).unwrap();
    let gpus =
        phases.as_array().unwrap().iter().filter_map(|phase| phase["gpus"].as_array()).flatten();
    let indices: std::collections::BTreeSet<_> = gpus.map(|gpu| gpu["index"].as_u64()).collect();
    assert_eq!(indices, [Some(1)].into());
}
