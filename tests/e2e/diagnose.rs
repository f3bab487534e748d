//! `diagnose`: stacks from a job that is never stopped, and the bundle that holds them.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::*;

fn bundle(bed: &TestBed) -> PathBuf {
    let entries = fs::read_dir(bed.out()).unwrap().map(|entry| entry.unwrap().path());
    let bundles: Vec<_> =
        entries.filter(|path| path.to_string_lossy().contains("stormlog-diagnose-")).collect();
    let [bundle] = bundles.try_into().unwrap();
    bundle
}

fn read(bed: &TestBed, name: &str) -> Value {
    serde_json::from_slice(&fs::read(bundle(bed).join(name)).unwrap()).unwrap()
}

fn diagnose(bed: &TestBed, target: &Running, options: &str) -> Running {
    let arguments = format!("diagnose --pid {} {options}", target.pid());
    Running::until("observing", &mut bed.observer(&arguments))
}

fn switches(pid: u32) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().filter(|line| line.contains("ctxt_switches")).collect()
}

#[test]
fn a_blocked_thread_is_unwound_without_waking_it_and_a_running_one_without_stopping_it() {
    let bed = TestBed::new();
    let spinner = ["thread", "name spinner", "ready", "spin 600000", "end"];
    let mut target = bed.start(&script(&[&spinner[..], &["sleep 600000"]].concat()));
    target.go_on();
    let pid = target.pid();
    eventually("one thread sleeps and the other spins", || {
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        let calls =
            tasks.map(|task| fs::read_to_string(task.unwrap().path().join("syscall")).unwrap());
        let wchan = fs::read_to_string(format!("/proc/{pid}/wchan")).unwrap();
        calls.filter(|call| call.starts_with("running")).count() == 1 && wchan.contains("nanosleep")
    });
    let before = switches(pid);
    let printed = diagnose(&bed, &target, "--duration 500ms").finish().ok().stdout;
    assert_eq!(switches(pid), before);

    let threads = read(&bed, "report.json")["payload"]["processes"][0]["threads"].take();
    let [main, spinner] = list(&threads) else { panic!("{threads:#}") };
    assert_eq!(
        [&main["state"], &spinner["state"], &spinner["name"]],
        ["sleeping", "running", "spinner"]
    );
    assert!(main["wchan"].as_str().unwrap().contains("nanosleep"), "{main:#}");
    assert!(
        list(&main["native_stack"]).iter().any(|frame| frame["function"] == "main"),
        "{main:#}"
    );
    assert!(
        list(&spinner["native_stack"]).iter().any(|frame| frame["function"] == "spin"),
        "{spinner:#}"
    );
    assert!(main["python_stack"].is_null() && bed.payload()["hang"].is_null());
    assert!(printed.contains("spinner, running"), "{printed}");
    assert_eq!(bed.payload()["processes"][0]["threads"], threads);

    let manifest = read(&bed, "manifest.json");
    assert!(list(&manifest["files"]).contains(&"report.json".into()), "{manifest:#}");
    assert!(
        list(&manifest["files"])
            .iter()
            .all(|file| bundle(&bed).join(file.as_str().unwrap()).is_file())
    );
    assert_eq!(
        (manifest["risk_detected"].as_bool(), number(&manifest["exit_code"])),
        (Some(false), 0)
    );
}

#[test]
fn a_finding_gives_exit_code_3() {
    let bed = TestBed::new();
    let mut target = bed.start(&script(&["load", "ready", "alloc model 1T", "exit 1"]));
    let observer = diagnose(&bed, &target, "--duration 10min");
    target.go_on();
    assert_eq!(observer.finish().code, Some(3));
    assert_eq!(read(&bed, "diagnostic_summary.json")["risk_flags"]["oom_occurred"], true);
    assert_eq!(read(&bed, "manifest.json")["risk_detected"], true);
}

#[test]
fn an_interrupt_gives_130_and_a_bundle_and_a_missing_process_gives_5() {
    let bed = TestBed::new();
    let target = bed.start(&script(&["ready"]));
    let observer = diagnose(&bed, &target, "--no-ebpf --duration 10min");
    observer.signal(Signal::INT);
    assert_eq!(observer.finish().code, Some(130));
    assert_eq!(read(&bed, "manifest.json")["exit_code"], 130);

    let pid = target.pid();
    target.finish();
    assert_eq!(RunOutput::of(&mut bed.observer(&format!("diagnose --pid {pid}"))).code, Some(5));
}
