use observer_model::HealthState::{Degraded, Failed, Healthy, Unsupported};
use observer_model::{DeviceEventKind, ThrottleReason};

use super::fixture::{SimulatedSources, set_nvml_conf, simulated};
use crate::source::fixture::only;

const GIB: u64 = 1 << 30;

/// Waits for a record of one variant that meets a condition.
macro_rules! next {
    ($sources:expr, $variant:ident, |$record:ident| $condition:expr) => {
        $sources.until(|bodies| only!($variant, bodies).into_iter().find(|$record| $condition))
    };
}

simulated!(
    "lib",
    fn sensors_and_counters_arrive_in_their_units() {
        let fixed = "set power_mw 300000\nset temperature 81\nset throttle_reasons 36\n\
                 set sm_activity 77\nset tensor_activity 33\nset dram_activity 22\n\
                 set pcie_width 8\nset nvlinks_down 1\n";
        let mut sources =
            SimulatedSources::start(&format!("{fixed}set pcie_replays 10\nset energy_mj 1000\n"));
        let first = next!(sources, DeviceDetail, |detail| detail.index == 1);
        assert_eq!((first.power_mw, first.temperature_c), (Some(300_000), Some(81)));
        let reasons = [ThrottleReason::PowerCap, ThrottleReason::SoftwareThermal];
        assert_eq!(first.throttle_reasons.unwrap(), reasons);
        assert_eq!((first.pcie_width, first.max_pcie_width), (Some(8), Some(16)));
        assert_eq!((first.nvlinks, first.active_nvlinks), (Some(4), Some(3)));

        set_nvml_conf(&format!(
            "{fixed}set pcie_replays 13\nset energy_mj 1500\nset pcie_errors 2\n\
         set nvlink_errors 6\nset nvlink_sent_bytes 8192\necc 1 double\n"
        ));
        let later = next!(sources, DeviceDetail, |detail| {
            detail.index == 1 && detail.ecc_uncorrected == Some(1) && detail.energy_mj == Some(500)
        });
        assert_eq!((later.pcie_errors, later.nvlink_errors), (Some(2), Some(6)));
        assert_eq!((later.nvlink_sent_bytes, later.pcie_replays), (Some(8192), Some(3)));
        let activity =
            [later.sm_active_percent, later.tensor_active_percent, later.dram_active_percent];
        assert_eq!(activity, [77, 33, 22].map(Some));
    }
);

simulated!(
    "lib",
    fn an_idle_job_is_not_given_its_neighbours_use() {
        let mut sources = SimulatedSources::start("process 0 4000000 300\nprocess 0 4000001 20\n");
        let busy = Some(sources.job(&["alloc a 1G"], &["launch"]));
        let idle = Some(sources.job(&["alloc a 2G"], &[]));
        let of_idle = next!(sources, DeviceProcess, |process| process.pid == idle);
        assert_eq!((of_idle.used_bytes, of_idle.utilization_percent), (Some(2 * GIB), Some(0)));
        let of_busy = next!(sources, DeviceProcess, |process| process.pid == busy
            && process.utilization_percent > Some(0));
        assert_eq!(of_busy.used_bytes, Some(GIB));
        let unwatched =
            only!(DeviceProcess, sources.seen).into_iter().rfind(|process| process.pid.is_none());
        assert_eq!(unwatched.unwrap().used_bytes, Some(320));
        sources.end_jobs();
        next!(sources, DeviceProcess, |process| process.pid == idle
            && process.used_bytes == Some(0));
    }
);

simulated!(
    "lib",
    fn a_long_list_is_read_whole_and_unknown_memory_stays_unknown() {
        let unwatched: String =
            (0..70).map(|n| format!("process 1 {} 1\n", 4_000_000 + n)).collect();
        let mut sources = SimulatedSources::start(&format!("{unwatched}set process_memory -1 0\n"));
        let job = Some(sources.job(&["alloc a 1G"], &[]));
        assert_eq!(
            next!(sources, DeviceProcess, |process| process.index == 1).used_bytes,
            Some(70)
        );
        assert_eq!(next!(sources, DeviceProcess, |process| process.pid == job).used_bytes, None);
    }
);

simulated!(
    "lib-oldnvml",
    fn a_driver_with_only_old_symbols_is_healthy() {
        let mut sources = SimulatedSources::start("xid 0 31\n");
        let job = Some(sources.job(&["alloc a 1G"], &[]));
        assert_eq!(
            next!(sources, DeviceProcess, |process| process.pid == job).used_bytes,
            Some(GIB)
        );
        assert_eq!(
            next!(sources, DeviceSample, |sample| sample.index == 0).used_bytes,
            Some(GIB + (96 << 20)),
            "it counts reserved memory as used"
        );
        let detail = next!(sources, DeviceDetail, |detail| detail.index == 0);
        assert_eq!(detail.throttle_reasons, Some(vec![ThrottleReason::Idle]));
        assert_eq!((detail.sm_active_percent, detail.pcie_sent_bytes_per_second), (None, Some(0)));
        assert!(only!(Device, sources.seen)[0].driver_version.as_ref().unwrap().starts_with("470"));
        assert_eq!(only!(DeviceEvent, sources.seen)[0].code, Some(31));
        assert!(
            only!(Health, sources.seen)
                .iter()
                .all(|health| health.source != "nvml" || health.state == Healthy)
        );
    }
);

simulated!(
    "lib",
    fn a_failing_call_costs_only_its_figure_and_recovers() {
        let mut sources = SimulatedSources::start("fail nvmlDeviceGetMemoryInfo 3\n");
        sources.until_health(Healthy);
        let sample = next!(sources, DeviceSample, |sample| sample.index == 0);
        assert_eq!((sample.used_bytes, sample.utilization_percent), (None, Some(0)));
        set_nvml_conf("fail nvmlDeviceGetPowerUsage 999 1\n");
        assert!(sources.until_health(Degraded).contains("power of GPU 1"));
        let detail = next!(sources, DeviceDetail, |detail| detail.index == 1);
        assert_eq!((detail.power_mw, detail.temperature_c.is_some()), (None, true));
        set_nvml_conf("");
        sources.until_health(Healthy);
    }
);

simulated!(
    "lib",
    fn a_hung_call_is_reported_and_stalls_nothing_else() {
        let hang = "hang nvmlDeviceGetComputeRunningProcesses 0\n";
        let mut sources = SimulatedSources::start(hang);
        sources.job(&["alloc a 1G"], &[]);
        assert_eq!(sources.until_health(Degraded), "the process list of GPU 0 does not answer");
        set_nvml_conf(&format!("{hang}set utilization 41\nset temperature 90\n"));
        next!(sources, DeviceSample, |sample| sample.index == 0
            && sample.utilization_percent == Some(41));
        next!(sources, DeviceDetail, |detail| detail.index == 0
            && detail.temperature_c == Some(90));
        set_nvml_conf("");
        sources.until_health(Healthy);
    }
);

simulated!(
    "lib",
    fn a_lost_gpu_is_one_event_and_can_return() {
        let mut sources = SimulatedSources::start("");
        sources.job(&["alloc a 1G"], &[]);
        sources.until(|bodies| (only!(DeviceDetail, bodies).len() >= 2).then_some(()));
        set_nvml_conf("xid 1 79\nxid 1 79\nlost 1\n");
        assert_eq!(sources.until_health(Degraded), "GPU 1 has fallen off the bus");
        next!(sources, DeviceSample, |sample| sample.index == 0 && sample.used_bytes == Some(GIB));
        set_nvml_conf("xid 1 79\nxid 1 79\n");
        sources.until_health(Healthy);
        next!(sources, DeviceSample, |sample| sample.index == 1 && sample.used_bytes == Some(0));
        if only!(DeviceEvent, sources.seen).len() < 2 {
            next!(sources, DeviceEvent, |event| event.index == 1);
        }
        let mut events: Vec<_> = only!(DeviceEvent, sources.seen)
            .iter()
            .map(|event| (event.index, event.kind, event.code))
            .collect();
        events.sort();
        assert_eq!(events, [(1, DeviceEventKind::Xid, Some(79)), (1, DeviceEventKind::Lost, None)]);
    }
);

simulated!(
    "lib",
    fn a_mig_instance_is_a_device_that_holds_its_processes() {
        let mut sources = SimulatedSources::start("mig 0 2\nset sm_activity 12\n");
        let job = Some(sources.job(&["alloc a 1G"], &[]));
        next!(sources, DeviceProcess, |process| process.pid == job);
        let sample = next!(sources, DeviceSample, |sample| sample.index == 1000);
        assert_eq!((sample.used_bytes, sample.utilization_percent), (Some(GIB), None));
        let detail = next!(sources, DeviceDetail, |detail| detail.index == 1000);
        assert_eq!((detail.sm_active_percent, detail.power_mw), (Some(12), None));
        let instances =
            only!(Device, sources.seen).into_iter().filter(|device| device.parent == Some(0));
        assert_eq!(Vec::from_iter(instances.map(|device| device.index)), [1000, 1001]);
        assert!(only!(DeviceProcess, sources.seen).iter().all(|process| process.index == 1000));
        assert!(
            only!(Health, sources.seen)
                .iter()
                .all(|health| health.source != "nvml" || health.state == Healthy)
        );
    }
);

simulated!(
    "lib",
    fn a_failed_start_is_tried_again_unless_there_is_no_driver() {
        assert!(
            SimulatedSources::start("fail nvmlInit 9\n")
                .until_health(Unsupported)
                .contains("not loaded")
        );
        let mut sources = SimulatedSources::start("fail nvmlInit 18\n");
        assert!(sources.until_health(Failed).contains("differ in version"));
        set_nvml_conf("");
        sources.until_health(Healthy);
    }
);
