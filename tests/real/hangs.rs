//! A rank of a real gloo job that never arrives, and the profile of a real Python program.

use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;
use crate::torchrun::{gloo_bed, torchrun};
use crate::{asset, real_bed};

/// `file:line` of the line that holds `text`.
fn line(file: &str, text: &str) -> String {
    let lines = fs::read_to_string(source(file)).unwrap();
    let number = lines.lines().position(|line| line.contains(text)).unwrap() + 1;
    format!("{}:{number} ", file.rsplit('/').next().unwrap())
}

fn absent_rank(options: &str) -> Vec<String> {
    torchrun("--nproc-per-node 3", &format!("lockstep.py --absent-rank 1 {options}"))
}

#[track_caller]
fn assert_rank_1_is_absent(report: &Value) {
    let finding = hang(report).unwrap_or_else(|| panic!("{:#}", report["payload"]["hang"]));
    let severity =
        if report["payload"]["hang"]["timeout_ns"].is_null() { "warning" } else { "critical" };
    assert_eq!([&finding["severity"], &finding["metrics"]["rank"]], [&json!(severity), &json!(1)]);
    let message = finding["message"].as_str().unwrap();
    assert!(message.starts_with("Ranks 0, 2 entered all_reduce, and rank 1 did not."), "{message}");
    for text in ["time.sleep(3600)", "dist.all_reduce("] {
        assert!(message.contains(&line("real/lockstep.py", text)), "{message}");
    }
}

/// torchrun gives each rank a session of its own, and ends them when it is told to end.
struct Launcher(Option<Running>);

impl Launcher {
    fn start(bed: &TestBed, options: &str) -> Self {
        Self(Some(bed.start(&absent_rank(options))))
    }

    fn running(&self) -> &Running {
        self.0.as_ref().unwrap()
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.running().signal(Signal::TERM);
        self.0.take().map(Running::finish);
    }
}

#[test]
fn under_run_the_absent_rank_is_named_and_the_timeout_ends_the_job() {
    let bed = gloo_bed();
    let output = bed.run("--stall-timeout 6s", &absent_rank("--steps 20"));
    assert!(output.code != Some(0) && output.stderr.contains("--stall-timeout ends"), "{output:?}");
    let report = bed.report();
    assert_rank_1_is_absent(&report);
    assert!(list(&report["payload"]["processes"]).iter().all(|process| !process["exit"].is_null()));
}

#[test]
fn two_directories_whose_clocks_differ_name_it_together() {
    let bed = gloo_bed();
    let job = Launcher::start(&bed, &format!("--steps 20 --count-from {}", bed.path("go")));
    let children = format!("/proc/{0}/task/{0}/children", job.running().pid());
    let children = fs::read_to_string(children).unwrap();
    let ranks: Vec<_> = children.split_whitespace().collect();
    let pids = [format!("{},{}", ranks[0], ranks[2]), ranks[1].into()];
    let observers = bed.attach_two_hosts(pids, 3600, "--job-id 7");
    fs::write(bed.path("go"), "").unwrap();
    let report = || RunOutput::of(&mut bed.observer("analyze host0 host1 --json")).json();
    eventually("the hosts agree on a rank", || {
        hang(&report()).is_some_and(|finding| {
            finding["severity"] == "warning" && !finding["metrics"]["rank"].is_null()
        })
    });
    for observer in observers {
        observer.signal(Signal::INT);
        observer.finish().ok();
    }
    assert_rank_1_is_absent(&report());
}

#[test]
fn after_a_late_attach_it_is_named_and_then_diagnose_puts_it_first() {
    let bed = gloo_bed();
    let job = Launcher::start(&bed, &format!("--steps 20 --count-from {}", bed.path("go")));
    let observer = bed.attach(job.running(), "");
    fs::write(bed.path("go"), "").unwrap();
    assert_rank_1_is_absent(&bed.wait_for_hang());
    observer.signal(Signal::INT);
    observer.finish().ok();

    for options in ["", "--no-ebpf"] {
        let pid = job.running().pid();
        let output = RunOutput::of(&mut bed.observer(&format!("diagnose --pid {pid} {options}")));
        assert_eq!(output.code, Some(3), "{output:?}");
        assert_rank_1_is_absent(&bed.report());
        let sections: Vec<_> = output.stdout.split("\nThreads of ").skip(1).collect();
        for (section, parts) in sections.iter().zip([
            ["rank 1: did not arrive", "in wait_for_a_batch_that_never_comes", "(libc.so.6)"],
            ["ranks 0, 2: entered", "in all_reduce", "c10d::Work::wait"],
        ]) {
            assert!(parts.iter().all(|part| section.contains(part)), "{section}");
        }
        assert!(sections.len() >= 2, "{}", output.stdout);
    }
}

#[test]
fn ranks_that_mostly_wait_but_go_on_are_no_hang_with_or_without_probes() {
    let bed = gloo_bed();
    let program = "lockstep.py --steps 100000 --slow-rank 1 --delay-ms 200";
    let job = Launcher(Some(bed.start(&torchrun("--nproc-per-node 2", program))));
    for options in ["", "--no-ebpf"] {
        let pid = job.running().pid();
        RunOutput::of(&mut bed.observer(&format!("diagnose --pid {pid} {options}")));
        let report = bed.report();
        // Had `diagnose` failed, this would be the session before.
        assert_eq!(report["payload"]["coverage"]["ebpf"], options.is_empty());
        assert!(hang(&report).is_none() && report["payload"]["hang"].is_null(), "{report:#}");
    }
}

#[test]
fn the_profile_gives_each_python_function_its_share() {
    for minor in [10, 12, 14] {
        let bed = real_bed();
        let python = asset(&format!("python-3.{minor}/bin/python"));
        bed.run("--cpu-profile", &[python, source("workloads/shares.py")]).ok();
        let process = bed.payload()["profile"]["processes"][0].take();
        let share = |name: &str| {
            let mut functions = list(&process["python_functions"]).iter();
            let found =
                functions.find(|function| function["name"].as_str().unwrap().ends_with(name));
            found.map_or(0.0, |function| function["total_share"].as_f64().unwrap())
        };
        for (name, truth) in [(" heavy", 0.75), (" light", 0.25), (" nap", 0.0)] {
            assert!((share(name) - truth).abs() < 0.12, "3.{minor}, {name}: {process:#}");
        }
        let hottest = process["python_lines"][0]["name"].as_str().unwrap();
        assert!(hottest.contains(&line("workloads/shares.py", "# HOT")), "3.{minor}: {hottest}");
    }
}
