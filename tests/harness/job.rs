//! A program with descendants that would outlive it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;

use super::{Running, TestBed, eventually, list};

/// Its whole process group is killed when it is dropped.
pub struct ProcessGroup(pub Running);

impl ProcessGroup {
    pub fn until(prefix: &str, command: &mut Command) -> Self {
        let mut job = Self(Running::spawn(command.process_group(0)));
        job.0.wait_for(prefix);
        job
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // The leader has not been reaped, so the id is still this group's.
        let _ = kill_process_group(Pid::from_raw(self.0.pid() as i32).unwrap(), Signal::KILL);
    }
}

/// The `hang` finding of a report, if it has one.
pub fn hang(report: &Value) -> Option<&Value> {
    list(&report["findings"]).iter().find(|finding| finding["kind"] == "hang")
}

impl TestBed {
    /// The report of a session that goes on, once it warns of a hang.
    pub fn wait_for_hang(&self) -> Value {
        let mut report = Value::Null;
        self.wait_for_record("stall", |_| true);
        eventually("a hang is found", || {
            report = self.report();
            hang(&report).is_some_and(|finding| finding["severity"] == "warning")
        });
        report
    }
}
