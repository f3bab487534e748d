//! Probes beside a debugger, and beside a library that patches the driver as UCX does.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn patches(steps: &str) -> Vec<String> {
    workload(&format!("patches {steps}"))
}

fn reasons(payload: &Value) -> String {
    Vec::from_iter(list(&payload["coverage"]["gaps"]).iter().map(|gap| gap["reason"].to_string()))
        .concat()
}

#[test]
fn hooks_on_allocations_and_our_probes_both_work_whichever_comes_first() {
    let hooks = "hook:cuMemAlloc_v2 hook:cuMemFree_v2";
    for steps in [format!("{hooks} ready work"), format!("ready {hooks} work")] {
        let bed = TestBed::new();
        bed.run_attached("", &patches(&steps)).ok();
        let payload = bed.payload();
        let memory = &payload["processes"][0]["device_memory"];
        assert_eq!([&memory["allocations"], &memory["frees"]], [5, 5], "{steps}");
        assert!(memory["exact"] == true && !reasons(&payload).contains("patched"), "{steps}");
    }
}

#[test]
fn a_patch_over_a_probes_site_is_left_whole_and_is_a_gap() {
    for steps in
        ["overwrite:cuLaunchKernel ready work ready", "ready overwrite:cuLaunchKernel work ready"]
    {
        let bed = TestBed::new();
        let mut job = bed.start(&patches(steps));
        let observer = bed.attach(&job, "");
        job.step();
        observer.terminate();
        job.finish().ok();
        let payload = bed.payload();
        let seen = &payload["processes"][0];
        assert!(reasons(&payload).contains("patched cuLaunchKernel"), "{steps}: {payload:#}");
        assert_eq!([&seen["launches"]["exact"], &seen["device_memory"]["exact"]], [false, true]);
    }
}

/// Does to a function's first bytes what gdb does to the one under a breakpoint.
struct Debugger {
    pid: i32,
    memory: File,
    address: u64,
    saved: [u8; 16],
}

impl Debugger {
    fn attach(job: &Running) -> Self {
        let pid = job.pid() as i32;
        // SAFETY: neither call is given memory.
        unsafe {
            assert_eq!(libc::ptrace(libc::PTRACE_ATTACH, pid, 0, 0), 0);
            assert_eq!(libc::waitpid(pid, std::ptr::null_mut(), 0), pid);
        }
        let address = job.said().lines().find_map(|line| line.strip_prefix("address ")).unwrap();
        let memory =
            File::options().read(true).write(true).open(format!("/proc/{pid}/mem")).unwrap();
        Self { pid, memory, address: address.parse().unwrap(), saved: [0; _] }
    }

    fn set_breakpoint(&mut self) {
        self.memory.read_exact_at(&mut self.saved, self.address).unwrap();
        self.memory.write_all_at(&[0xcc], self.address + 10).unwrap();
    }

    fn detach(self) {
        self.memory.write_all_at(&self.saved, self.address).unwrap();
        // SAFETY: the call is given no memory.
        assert_eq!(unsafe { libc::ptrace(libc::PTRACE_DETACH, self.pid, 0, 0) }, 0);
    }
}

/// Gives a job that has worked once under the observer, and whose debugger has set a breakpoint.
fn debugged(bed: &TestBed) -> (Running, Running, Debugger) {
    let mut job = bed.start(&patches("address:cuLaunchKernel ready work ready work"));
    let observer = bed.attach(&job, "");
    job.step();
    let mut debugger = Debugger::attach(&job);
    for _ in 0..3 {
        bed.wait_for_heartbeat();
    }
    debugger.set_breakpoint();
    (job, observer, debugger)
}

#[test]
fn a_job_survives_a_debugger_that_outlasts_the_observer() {
    let bed = TestBed::new();
    let (job, observer, debugger) = debugged(&bed);
    observer.signal(Signal::INT);
    observer.finish().ok();
    debugger.detach();
    job.finish().ok();
    assert!(reasons(&bed.payload()).contains("debugger"));
}

#[test]
fn probes_come_back_when_the_debugger_has_left() {
    let bed = TestBed::new();
    let (job, observer, debugger) = debugged(&bed);
    debugger.detach();
    bed.wait_for_record("gap", |gap| {
        gap["reason"].to_string().contains("debugger") && !gap["end_ns"].is_null()
    });
    job.finish().ok();
    observer.finish().ok();
    let seen = bed.payload()["processes"][0].take();
    assert_eq!(
        (&seen["launches"]["count"], &seen["launches"]["exact"]),
        (&json!(10), &json!(false))
    );
    assert_eq!(seen["device_memory"]["exact"], false);
}
