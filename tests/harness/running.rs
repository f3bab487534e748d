//! A program that runs beside the test.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStderr, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{RunOutput, shell_code};

/// Killed when dropped, so that a failed test leaves nothing behind.
pub struct Running {
    child: Child,
    stderr: BufReader<ChildStderr>,
    said: String,
}

impl Running {
    /// Starts it, and waits for a line on standard error that starts with `prefix`.
    pub fn until(prefix: &str, command: &mut Command) -> Self {
        let mut running = Self::spawn(command);
        running.wait_for(prefix);
        running
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        Self { child, stderr, said: String::new() }
    }

    pub fn wait_for(&mut self, prefix: &str) {
        loop {
            let start = self.said.len();
            let read = self.stderr.read_line(&mut self.said).unwrap();
            assert!(read > 0, "it ended without saying {prefix:?}:\n{}", self.said);
            if self.said[start..].starts_with(prefix) {
                return;
            }
        }
    }

    /// Its standard error, as far as it has been waited for.
    pub fn said(&self) -> &str {
        &self.said
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Ends one wait of a workload's.
    pub fn go_on(&mut self) {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    /// Ends one wait of a workload's, and waits for its next.
    pub fn step(&mut self) {
        self.go_on();
        self.wait_for("ready");
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Ends every wait of a workload's, and waits for the program to end.
    pub fn finish(mut self) -> RunOutput {
        drop(self.child.stdin.take());
        let mut stdout = String::new();
        let mut pipe = self.child.stdout.take().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| pipe.read_to_string(&mut stdout).unwrap());
            self.stderr.read_to_string(&mut self.said).unwrap();
        });
        RunOutput {
            code: shell_code(self.child.wait().unwrap()),
            stdout,
            stderr: std::mem::take(&mut self.said),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
