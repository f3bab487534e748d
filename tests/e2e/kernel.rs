//! Faults, IO and waiting.

use serde_json::json;

use crate::harness::*;

#[test]
fn minor_faults_count_from_the_attach() {
    let bed = TestBed::new();
    bed.run_attached("", &script(&["touch 64M", "ready", "thread 4", "touch 32M", "end", "join"]))
        .ok();
    let pages = (128 << 20) / rustix::param::page_size() as u64;
    assert_near(number(&bed.payload()["processes"][0]["faults"]["minor"]), pages, 0.02);
}

#[test]
fn major_faults_name_their_file_and_reads_their_disk() {
    let bed = TestBed::new();
    let path = bed.path("weights.bin");
    RunOutput::of(
        &mut bed.command(&script(&[&format!("write {path} 8M"), &format!("evict {path}")])),
    )
    .ok();
    let accounted = vec!["python3".into(), source("real/rusage.py")];
    let job = [accounted, script(&[&format!("map {path} random")])].concat();
    let (truth, payload) = (bed.run("", &job).ok().json(), bed.payload());
    let seen = process(&payload, &truth["pid"]);
    let pages = (8 << 20) / rustix::param::page_size() as u64;
    assert_eq!(seen["fault_files"][0], json!({"path": path, "major_faults": pages}));
    assert_near(number(&seen["faults"]["major"]), pages, 0.02);
    assert_near(number(&seen["disk"]["read_bytes"]), 8 << 20, 0.02);
    let disk = &seen["disks"][0];
    assert_near(number(&disk["read_bytes"]), 8 << 20, 0.02);
    assert_near(number(&disk["requests"]), pages, 0.02);
    assert!(number(&disk["latency_ns"]["mean"]) > 0);
    // A fast disk may answer before the thread has gone to sleep, so the kernel's count is the truth.
    let (slept, sleeps) = (&seen["waits"]["uninterruptible"]["count"], number(&truth["sleeps"]));
    assert!(number(slept).abs_diff(sleeps) <= 16 + sleeps / 50, "{slept} sleeps of {sleeps}");
}

#[test]
fn written_bytes_are_counted() {
    let bed = TestBed::new();
    bed.run("", &script(&[&format!("write {} 16M", bed.path("checkpoint"))])).ok();
    assert_near(number(&bed.payload()["processes"][0]["disk"]["written_bytes"]), 16 << 20, 0.05);
}

#[test]
fn sleeping_is_off_cpu_and_sharing_a_cpu_is_run_queue_wait() {
    let bed = TestBed::new();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap().to_string();
    let job = script(&["sleep 300", "thread 2", "spin 200", "end", "join"]);
    bed.run("", &[vec!["taskset".into(), "-c".into(), cpu], job].concat()).ok();
    let waits = bed.payload()["processes"][0]["waits"].take();
    // Lower bounds that hold however busy the machine is.
    assert!(number(&waits["off_cpu"]["total_ns"]) >= 650_000_000, "{waits}");
    assert!(number(&waits["run_queue"]["total_ns"]) >= 190_000_000, "{waits}");
}

#[test]
fn time_in_each_kind_of_sync_is_measured() {
    let bed = TestBed::new().with("SIMGPU_SYNC_US", "20000");
    bed.run("", &script(&["repeat 3", "sync stream", "end", "sync event"])).ok();
    let syncs = bed.payload()["processes"][0]["syncs"].take();
    assert!(
        number(&syncs["stream"]["total_ns"]) >= 60_000_000
            && number(&syncs["event"]["total_ns"]) >= 20_000_000
    );
    assert_eq!(syncs["device"], json!({"count": 0, "total_ns": 0}));
}

#[test]
fn reclaim_stalls_and_an_oom_kill_are_recorded() {
    let bed = TestBed::new();
    let cgroup = MemoryCgroup::new(&format!("stormlog-test-{}", std::process::id()), 48 << 20);
    let output = bed.run("", &cgroup.around(script(&["touch 256M"])));
    assert_eq!(output.code, Some(128 + 9));
    let seen = bed.payload()["processes"][0].take();
    assert_eq!(seen["exit"], json!({"code": null, "signal": 9, "oom_killed": true}));
    assert!(number(&seen["waits"]["reclaim"]["count"]) > 0);
}
