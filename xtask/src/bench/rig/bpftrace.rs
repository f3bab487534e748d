//! The peer: bpftrace counting launches.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::site::SYMBOL;
use super::{ChildProcess, LaunchFunction};
use crate::cache;

/// It says that it has attached before it has, and sets the breakpoint before the program.
const GRACE: Duration = Duration::from_millis(100);

pub struct Bpftrace(ChildProcess);

impl Bpftrace {
    pub fn attach(function: &LaunchFunction) -> Result<Self> {
        let bpftrace = cache::require("bpftrace", "install it, to compare with it")?;
        let program = format!("uprobe:{}:{SYMBOL} {{ @ = count(); }}", function.library.display());
        let pid = function.pid.to_string();
        function.wait_until_probed(false)?;
        let process = ChildProcess::start(
            Command::new(bpftrace).args(["-f", "json", "-p", &pid, "-e", &program]),
        )?;
        process.line_starting(r#"{"type": "attached_probes""#)?;
        function.wait_until_probed(true)?;
        thread::sleep(GRACE);
        Ok(Self(process))
    }

    /// Fails unless it counted `calls`.
    pub fn stop(self, calls: f64) -> Result<()> {
        let (_, said) = self.0.interrupt()?;
        let mut messages = said.iter().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let counted = messages.find_map(|message| message["data"]["@"].as_f64()).unwrap_or(0.0);
        ensure!(counted == calls, "bpftrace counted {counted} of {calls} launches");
        Ok(())
    }
}
