//! Which processes are observed, and who they are said to be.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn descendants_are_followed_through_fork_and_exec_with_their_ranks() {
    let bed = TestBed::new()
        .with("WORLD_SIZE", "3")
        .with("TORCHELASTIC_RUN_ID", "none")
        .with("SLURM_JOB_ID", "77");
    let launcher = r#"for rank in 0 1 2; do
        RANK=$rank "$0" 'sleep 300' "alloc a ${rank}1M" "launch 1$rank" tally &
    done; wait"#;
    let (tallies, payload) =
        (bed.run("", &["sh", "-c", launcher, &sim("bin/script")]).ok().lines(), bed.payload());
    assert_eq!(tallies.len(), 3);
    let root = &payload["processes"][0];
    assert_eq!(root["rank"], Value::Null);
    for tally in &tallies {
        assert_totals(&payload, tally);
        let seen = process(&payload, &tally["pid"]);
        assert_eq!(number(&seen["rank"]) + 10, number(&tally["launches"]["count"]));
        assert_eq!((&seen["job_id"], &seen["parent"]), (&json!("77"), &root["pid"]));
    }
}

#[test]
fn pid_may_repeat_and_takes_in_children_that_are_already_running() {
    let bed = TestBed::new();
    let parent = bed.start(&script(&["fork", "load", "ready", "launch 2", "tally", "end"]));
    let other = bed.start(&script(&["load", "ready", "launch 3", "tally"]));
    let observer = bed.attach(&parent, &format!("--pid {0} --pid {0}", other.pid()));
    let tallies = [parent, other].map(|job| job.finish().ok().json());
    observer.finish().ok();
    let payload = bed.payload();
    assert_eq!(list(&payload["processes"]).len(), 3);
    for tally in &tallies {
        assert_totals(&payload, tally);
    }
}

#[test]
fn a_container_is_found_by_the_start_of_its_id() {
    let bed = TestBed::new();
    let id = format!("{:08x}{}", std::process::id(), "c0ffee00".repeat(7));
    let container = MemoryCgroup::new(&format!("docker-{id}.scope"), 1 << 30);
    let inside = bed.start(&container.around(script(&["load", "ready", "launch 4", "tally"])));
    let _outside = bed.start(&script(&["load", "ready"]));
    let observer =
        Running::until("observing", &mut bed.observer(&format!("--container {}", &id[..12])));
    let tally = inside.finish().ok().json();
    observer.finish().ok();
    let payload = bed.payload();
    assert_eq!(list(&payload["processes"]).len(), 1);
    assert_totals(&payload, &tally);
}

#[test]
fn exec_gives_memory_back_and_counting_goes_on() {
    let bed = TestBed::new();
    let words =
        script(&["alloc a 5M", "launch 3", "reexec", "alloc b 2M", "launch 4", "pid", "end"]);
    let (pid, payload) = (bed.run("", &words).ok().json()["pid"].take(), bed.payload());
    let seen = process(&payload, &pid);
    let memory = &seen["device_memory"];
    assert_eq!(
        [&memory["allocations"], &memory["live_bytes"], &memory["peak_bytes"]],
        [2, 2 << 20, 5 << 20]
    );
    assert_eq!([&seen["launches"]["count"], &seen["kernels"][0]["launches"]], [7, 7]);
}

#[test]
fn secrets_are_written_nowhere() {
    let bed = TestBed::new().with("HF_TOKEN", "sesame1");
    let words = [
        "sh",
        "-c",
        "sleep 0.2; true",
        "--api-key=sesame2",
        "--password",
        "sesame3",
        "https://me:sesame4@example.org/",
    ];
    let output = bed.run("", &words).ok();
    assert!(bed.payload()["processes"][0]["command"].as_str().unwrap().contains("--api-key="));
    assert!(!output.stderr.contains("sesame"));
    for path in files_under(bed.out()) {
        let bytes = std::fs::read(&path).unwrap();
        let bytes = zstd::decode_all(&*bytes).unwrap_or(bytes);
        assert!(!String::from_utf8_lossy(&bytes).contains("sesame"), "{path:?}");
    }
}
