//! The disk fills, hangs, or reaches the cap.

use std::{fs, os::unix::fs::symlink};

use serde_json::Value;

use crate::harness::*;

const TMPFS: &str = "mount -t tmpfs -o size=4M none disk";
const EXT4: &str = "truncate -s 128M image && mkfs.ext4 -q image && mount -o loop image disk";

/// Mounts `disk`, to which the bed's output directory then leads.
fn disk<'a>(bed: &'a Bed, mount: &str) -> Namespace<'a> {
    let space = Namespace::mounts(bed, &format!("mkdir disk && {mount}"), "fsfreeze -u disk");
    symlink(space.reach(&bed.path("disk/out")), bed.out()).unwrap();
    space
}

/// A job that makes this many allocations and as many frees at each step, and its observer.
fn observed(bed: &Bed, disk: &Namespace, steps: u32, pairs: u32) -> (Running, Running) {
    let [steps, pairs] = [steps, pairs].map(|it| format!("repeat {it}"));
    let round = ["ready", &pairs, "alloc a 4K", "free a", "end", "launch 3"];
    let words = [&["device 0", &steps], &round[..], &["end", "ready", "tally"]].concat();
    let target = bed.start(&script(&words));
    let options = format!("--pid {} --budget off --out disk/out", target.pid());
    (target, Running::until("observing", &mut disk.observer(&options)))
}

/// Waits until the observer finds no room for a step of the job's.
fn fill(bed: &Bed, disk: &Namespace, target: &mut Running) -> String {
    let filler = disk.reach(&bed.path("disk/filler"));
    fs::write(&filler, vec![0; 8 << 20]).unwrap_err();
    target.step();
    eventually("the heartbeat counts the loss", || {
        bed.heartbeat()["causes"]["write_failed"].is_u64()
    });
    filler
}

/// Allocations and frees that are not in the journal.
fn missing(bed: &Bed, tally: &Value) -> u64 {
    let written = bed.records("allocation").len() + bed.records("free").len();
    2 * number(&tally["device_memory"]["frees"]) - written as u64
}

#[test]
fn on_a_full_disk_the_job_and_the_heartbeat_go_on_and_writing_resumes() {
    let bed = Bed::new();
    let disk = disk(&bed, TMPFS);
    let (mut target, observer) = observed(&bed, &disk, 2, 5000);
    let filler = fill(&bed, &disk, &mut target);
    bed.wait_for_heartbeat();
    assert!(bed.heartbeat()["error"].as_str().unwrap().contains("No space left"));
    fs::remove_file(filler).unwrap();
    let tally = target.finish().ok().json();
    observer.finish().ok();

    let payload = bed.payload();
    assert_eq!(payload["status"], "completed");
    assert_totals(&payload, &tally);
    assert!((1..=number(&payload["coverage"]["dropped_records"])).contains(&missing(&bed, &tally)));
}

#[test]
fn a_disk_that_stays_full_is_named_and_the_summary_is_still_printed() {
    let bed = Bed::new();
    let disk = disk(&bed, TMPFS);
    let (mut target, observer) = observed(&bed, &disk, 1, 5000);
    fill(&bed, &disk, &mut target);
    target.finish().ok();
    let ran = observer.finish();
    assert!(ran.code == Some(1) && ran.stderr.contains("free space"), "{ran:?}");
    assert!(
        ran.stdout.contains("5,000 allocations") && ran.stdout.contains("not written"),
        "{ran:?}"
    );
    assert_eq!(bed.payload()["status"], "interrupted");
}

/// While this lives, every write to the disk hangs.
struct Frozen<'a>(&'a Namespace<'a>);

impl<'a> Frozen<'a> {
    fn new(disk: &'a Namespace) -> Self {
        Ran::of(&mut disk.command(&["fsfreeze", "--freeze", "disk"])).ok();
        Self(disk)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        Ran::of(&mut self.0.command(&["fsfreeze", "--unfreeze", "disk"]));
    }
}

#[test]
fn a_disk_that_hangs_holds_up_neither_the_job_nor_the_totals() {
    let bed = Bed::new();
    let disk = disk(&bed, EXT4);
    let (mut target, observer) = observed(&bed, &disk, 6, 20_000);
    let frozen = Frozen::new(&disk);
    for _ in 0..6 {
        target.step();
        observer.catch_up();
    }
    drop(frozen);
    bed.wait_for_heartbeat();
    eventually("the backlog is written", || number(&bed.heartbeat()["queued_records"]) < 100);
    let tally = target.finish().ok().json();
    observer.finish().ok();

    let payload = bed.payload();
    assert_totals(&payload, &tally);
    assert_eq!(payload["coverage"]["loss_causes"]["queue_full"], missing(&bed, &tally));
}

fn removed_stretch(bed: &Bed, options: &str) -> Option<Value> {
    let report = Ran::of(&mut bed.observer(&format!("analyze --json {options}"))).ok().json();
    list(&report["payload"]["coverage"]["gaps"])
        .iter()
        .find(|it| it["signal"] == "journal")
        .cloned()
}

#[test]
fn at_the_cap_the_oldest_records_go_and_the_summary_says_so() {
    let bed = Bed::new();
    let words = script(&["repeat 20000", "alloc a 4K", "free a", "end", "ready", "tally"]);
    let job = Running::until("ready", &mut bed.runner("--max-size 128KiB", &words));
    eventually("records expire", || bed.heartbeat()["causes"]["records_expired"].is_u64());
    bed.wait_for_heartbeat();
    let ran = job.finish().ok();
    assert!(ran.stderr.contains("records_expired"), "{}", ran.stderr);

    let bytes: u64 = files_under(bed.out()).iter().map(|it| it.metadata().unwrap().len()).sum();
    assert!(bytes <= 128 << 10, "{bytes} bytes");
    let (payload, tally) = (bed.payload(), ran.json());
    assert_totals(&payload, &tally);
    let expired = number(&payload["coverage"]["loss_causes"]["records_expired"]);
    assert!((1..=expired).contains(&missing(&bed, &tally)));
    let gap = removed_stretch(&bed, "").unwrap();
    assert_eq!(gap["start_ns"], payload["session"]["start_ns"]);
    assert!(number(&gap["end_ns"]) <= number(&bed.records("exit")[0]["timestamp_ns"]));
    let summary = Ran::of(&mut bed.observer("analyze")).ok().stdout;
    assert!(summary.contains("segments were removed"), "{summary}");
}

#[test]
fn a_session_that_a_later_one_has_trimmed_says_so_too() {
    let bed = Bed::new();
    bed.run("--max-size 1MiB", &workload("rate --op alloc --calls 45000")).ok();
    let first = format!("--session {}", bed.report()["session_id"].as_str().unwrap());
    let sizes: Vec<u64> = bed.segments().iter().map(|it| it.metadata().unwrap().len()).collect();
    assert!(sizes.len() > 1 && removed_stretch(&bed, &first).is_none(), "{sizes:?}");
    bed.run(&format!("--max-size {}", sizes.iter().sum::<u64>()), &["true"]).ok();
    assert!(removed_stretch(&bed, &first).is_some() && removed_stretch(&bed, "").is_none());
}
