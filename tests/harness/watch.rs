//! Looking at a live process from outside.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use super::{Running, TestBed, eventually};

impl Running {
    /// A line of `/proc/PID/status` or `/proc/PID/io`, without its name.
    pub fn proc_field(&self, file: &str, name: &str) -> String {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.pid())).unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap().trim().into()
    }

    pub fn proc_number(&self, file: &str, name: &str) -> u64 {
        self.proc_field(file, name).trim_end_matches(" kB").parse().unwrap()
    }

    /// `S` is asleep, `T` stopped and `Z` ended.
    pub fn wait_for_state(&self, state: char) {
        eventually(&format!("its state is {state}"), || {
            self.proc_field("status", "State").starts_with(state)
        });
    }

    /// An observer sleeps only when no backlog of events is left.
    pub fn catch_up(&self) {
        self.wait_for_state('S');
    }

    pub fn stop(&self) {
        self.signal(rustix::process::Signal::STOP);
        self.wait_for_state('T');
    }

    /// The eBPF programs, maps and links that it holds.
    pub fn kernel_objects(&self) -> BTreeSet<KernelObject> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.pid())).unwrap().flatten();
        let text: String =
            entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect();
        let object = |line: &str| {
            let (name, id) = line.split_once(':')?;
            let kind = KINDS.into_iter().find(|(known, _)| *known == name)?;
            Some(KernelObject { kind, id: id.trim().parse().ok()? })
        };
        text.lines().filter_map(object).collect()
    }
}

/// Each kind's name in `fdinfo`, and its `BPF_*_GET_NEXT_ID` command.
const KINDS: [(&str, i32); 3] = [("prog_id", 11), ("map_id", 12), ("link_id", 31)];

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelObject {
    kind: (&'static str, i32),
    id: u32,
}

impl KernelObject {
    pub fn is_in_kernel(&self) -> bool {
        let mut ids = [self.id - 1, 0];
        // SAFETY: the command reads the first number and writes the second.
        let result =
            unsafe { libc::syscall(libc::SYS_bpf, self.kind.1, &raw mut ids, size_of_val(&ids)) };
        result == 0 && ids[1] == self.id
    }
}

impl TestBed {
    /// The only session's `status.json`.
    pub fn heartbeat(&self) -> Value {
        serde_json::from_slice(&fs::read(self.session().join("status.json")).unwrap()).unwrap()
    }

    pub fn wait_for_heartbeat(&self) {
        let before = self.heartbeat()["heartbeat_ns"].take();
        eventually("the heart beats", || self.heartbeat()["heartbeat_ns"] != before);
    }

    pub fn wait_for_record(&self, kind: &str, is_wanted: impl Fn(&Value) -> bool) {
        eventually(&format!("the {kind} record is written"), || {
            self.records(kind).iter().any(&is_wanted)
        });
    }

    /// Waits until a library has been probed this many times.
    pub fn wait_for_libraries(&self, count: usize) {
        eventually("the library is probed", || self.records("library").len() >= count);
    }
}

/// The words of `line`, split at spaces, and then `words`.
pub fn behind(line: &str, words: Vec<String>) -> Vec<String> {
    line.split_whitespace().map(String::from).chain(words).collect()
}
