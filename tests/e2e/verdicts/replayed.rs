//! The other verdicts, from recordings.

use super::*;

/// Checks the job's limit alone and beside the neighbour, and gives the phase of both runs.
#[track_caller]
fn check_recordings(name: &str, limit: &str, observe: impl Fn(&TestBed)) -> [Value; 2] {
    let phases = ["alone", "beside"].map(|company| {
        work_phase(&TestBed::replay(&format!("verdicts/{name}-{company}"), || {
            let bed = TestBed::new();
            let _neighbour = (company == "beside").then(|| Neighbour::start(&bed));
            observe(&bed);
            bed
        }))
    });
    for phase in &phases {
        assert_limit(phase, limit);
    }
    phases
}

#[test]
fn gpu_whose_utilisation_is_unknown_while_a_thread_spins_for_it() {
    let phases = check_recordings("mig", "gpu", |bed| {
        bed.steer_nvml("mig 0 2\n");
        bed.run("", &job(&ON_GPU, &GPU_BOUND)).ok();
    });
    assert_says(&phases, "not known");
}

#[test]
fn gpu_throttled() {
    let phases = check_recordings("throttled", "gpu (throttled)", |bed| {
        bed.steer_nvml("set throttle_reasons 64\n");
        bed.run("", &job(&ON_GPU, &GPU_BOUND)).ok();
    });
    assert_says(&phases, "heat");
}

#[test]
fn gpu_imbalance() {
    let phases = check_recordings("imbalance", "gpu imbalance", |bed| {
        let setup = [&["device 1", "alloc half 1G", "device 0"], &ON_GPU[..]].concat();
        bed.run("", &job(&setup, &GPU_BOUND)).ok();
    });
    assert_says(&phases, "GPU 1 only");
}

#[test]
fn gpu_and_host_wait() {
    check_recordings("host-wait", "gpu + host wait", |bed| {
        bed.run("", &job(&ON_GPU, &["launch 6", "sync", "spin 40"])).ok();
    });
}

#[test]
fn cpu_one_thread() {
    check_recordings("one-thread", "cpu (one thread)", |bed| {
        bed.run("", &one_busy_thread()).ok();
    });
}

#[test]
fn cpu_many_threads_that_queue_behind_each_other() {
    check_recordings("many-threads", "cpu (many threads)", |bed| {
        let pool = ["thread 7", "for 3000", "spin 10", "end", "end"];
        bed.run("", &job(&pool, &["spin 10"])).ok();
    });
}

#[test]
fn cpu_contention() {
    let phases = check_recordings("contention", "cpu contention", |bed| {
        let rivals = script(&["thread 2", "repeat", "spin 10", "end", "end", "ready"]);
        let _rivals = bed.start(&on_cpu(0, rivals));
        bed.run("", &job(&[], &["spin 10"])).ok();
    });
    assert_says(&phases, "other processes");
}

#[test]
fn disk() {
    let phases = check_recordings("disk", "disk", |bed| {
        cold_file(bed, "data");
        bed.run("", &job(&[], &["read data", "evict data"])).ok();
    });
    for phase in phases {
        let disk = &phase["disks"][0];
        assert!(number(&disk["read_bytes"]) >= LIMIT_BYTES, "{phase:#}");
        assert_says(std::slice::from_ref(&phase), disk["name"].as_str().unwrap());
    }
}

#[test]
fn idle() {
    check_recordings("idle", "idle", |bed| {
        bed.run("", &job(&["alloc weights 1G"], &["sleep 500"])).ok();
    });
}

#[test]
fn without_ebpf_polling_gives_the_same_with_less_confidence() {
    let check_polled = |name: &str, limit: &str, observe: &dyn Fn(&TestBed)| {
        let bed = TestBed::replay(&format!("verdicts/polled-{name}"), || {
            let bed = TestBed::new();
            observe(&bed);
            bed
        });
        assert_polled_limit(&work_phase(&bed), limit);
    };
    check_polled("gpu", "gpu", &|bed| {
        bed.run("--no-ebpf", &job(&ON_GPU, &GPU_BOUND)).ok();
    });
    check_polled("cpu", "cpu (one thread)", &|bed| {
        bed.run("--no-ebpf", &job(&[], &["spin 10"])).ok();
    });
    check_polled("ram", "ram", &|bed| {
        let cgroup = MemoryCgroup::new(&cgroup_name("job"), LIMIT_BYTES);
        cold_file(bed, "weights");
        bed.run("--no-ebpf", &cgroup.around(job(&["map weights"], &["map weights"]))).ok();
    });
}
