//! A workload for every verdict, alone and beside a noisy neighbour.
//!
//! The job has one CPU and the neighbour another, so that the true answer is the same for both.

mod replayed;

use serde_json::Value;

use crate::harness::*;

const LIMIT_BYTES: u64 = 24 << 20;
const ON_GPU: [&str; 2] = ["alloc weights 1G", "kernel-time 10"];
const GPU_BOUND: [&str; 2] = ["launch 50", "sync"];

/// The words that run a command on the first or the second of our CPUs.
fn on_cpu(nth: usize, words: Vec<String>) -> Vec<String> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let mut cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
    behind(&format!("taskset -c {}", cpus.nth(nth).expect("these tests need two CPUs")), words)
}

fn cgroup_name(role: &str) -> String {
    format!("stormlog-{role}-{}", std::process::id())
}

/// A file twice as large as [`LIMIT_BYTES`], of which nothing is in the page cache.
fn cold_file(bed: &TestBed, name: &str) {
    let commands = [format!("write {name} {}", 2 * LIMIT_BYTES), format!("evict {name}")];
    RunOutput::of(&mut bed.command(&script(&[&commands[0], &commands[1]]))).ok();
}

/// Burns its CPU, thrashes its own cgroup, reads and writes the disk, and keeps GPU 0 busy.
struct Neighbour {
    _running: Running,
    _cgroup: MemoryCgroup,
}

impl Neighbour {
    fn start(bed: &TestBed) -> Self {
        cold_file(bed, "noise");
        let cgroup = MemoryCgroup::new(&cgroup_name("neighbour"), LIMIT_BYTES);
        let for_ever =
            |round: &[&'static str]| [&["thread", "repeat"], round, &["end", "end"]].concat();
        let commands = [
            vec!["alloc theirs 1G", "kernel-time 20", "sync-mode block"],
            for_ever(&["launch 50", "sync"]),
            for_ever(&["spin 10"]),
            for_ever(&["map noise"]),
            for_ever(&["read noise direct", "write log 256K"]),
            vec!["ready"],
        ];
        let running = bed.start(&cgroup.around(on_cpu(1, script(&commands.concat()))));
        Self { _running: running, _cgroup: cgroup }
    }
}

/// Does `round` again and again in a phase named `work`.
fn job(setup: &[&str], round: &[&str]) -> Vec<String> {
    on_cpu(0, script(&[setup, &["mark work", "for 3000"], round, &["end", "mark done"]].concat()))
}

fn work(bed: &TestBed, options: &str, words: &[String]) -> Value {
    bed.run(options, words).ok();
    work_phase(bed)
}

fn work_phase(bed: &TestBed) -> Value {
    let payload = bed.payload();
    list(&payload["phases"]).iter().find(|phase| phase["name"] == "work").unwrap().clone()
}

#[track_caller]
fn assert_limit(phase: &Value, limit: &str) {
    eprintln!("{} ({}): {}", phase["limit"], phase["confidence"], phase["why"]);
    // The kind of disk is the machine's.
    let seen = phase["limit"].as_str().unwrap();
    assert!(seen == limit || (limit == "disk" && seen.starts_with("disk (")), "{phase:#}");
}

/// Gives the phase of both runs.
#[track_caller]
fn check(bed: &TestBed, words: &[String], limit: &str) -> [Value; 2] {
    let alone = work(bed, "", words);
    assert_limit(&alone, limit);
    let _neighbour = Neighbour::start(bed);
    let beside = work(bed, "", words);
    assert_limit(&beside, limit);
    [alone, beside]
}

#[track_caller]
fn assert_says(phases: &[Value], words: &str) {
    for phase in phases {
        assert!(phase["why"].as_str().unwrap().contains(words), "{phase:#}");
    }
}

#[test]
fn gpu() {
    let [alone, beside] = check(&TestBed::new(), &job(&ON_GPU, &GPU_BOUND), "gpu");
    assert_eq!([&alone["gpus"][0]["shared"], &beside["gpus"][0]["shared"]], [false, true]);
    assert_eq!(list(&alone["gpus"]).len(), 1, "the idle GPU is not the job's");
}

fn one_busy_thread() -> Vec<String> {
    job(&["alloc weights 1G", "kernel-time 0.01"], &["spin 10", "launch", "sync"])
}

#[test]
fn one_busy_thread_is_the_limit_unless_it_waited_for_its_cpu() {
    let phase = work(&TestBed::new(), "", &one_busy_thread());
    // On a busy machine, contention is the true answer.
    let has_queued = number(&phase["cpu"]["run_queue_ns"]) > number(&phase["duration_ns"]) / 10;
    let is_contended = has_queued && phase["limit"] == "cpu contention";
    assert!(phase["limit"] == "cpu (one thread)" || is_contended, "{phase:#}");
}

#[test]
fn cpu_contention_from_a_quota() {
    let cgroup = TestCgroup::with_cpu(&cgroup_name("quota"), 25);
    let words = cgroup.around(job(&[], &["spin 10"]));
    assert_says(&check(&TestBed::new(), &words, "cpu contention"), "quota of 25% of a core");
}

#[test]
fn ram() {
    let (bed, cgroup) = (TestBed::new(), MemoryCgroup::new(&cgroup_name("job"), LIMIT_BYTES));
    cold_file(&bed, "weights");
    let words = cgroup.around(job(&["map weights"], &["map weights"]));
    assert_says(&check(&bed, &words, "ram"), "/weights");
}

#[test]
fn too_short() {
    // By the job's own times, so that no stall of the machine can lengthen it.
    let marks = r#"now=$(date +%s%N); printf '{"%s":"work","time_ns":%s}\n' \
        begin $now end $((now + 1000)) >> "$STORMLOG_MARKERS""#;
    check(&TestBed::new(), &["sh", "-c", marks].map(String::from), "too short");
}

#[track_caller]
fn assert_polled_limit(phase: &Value, limit: &str) {
    assert_limit(phase, limit);
    assert_ne!(phase["confidence"].as_str().unwrap(), "high");
}

#[test]
fn without_ebpf_polling_finds_the_disk_with_less_confidence() {
    let bed = TestBed::new();
    cold_file(&bed, "weights");
    let words = job(&[], &["read weights", "evict weights"]);
    assert_polled_limit(&work(&bed, "--no-ebpf", &words), "disk");
}
