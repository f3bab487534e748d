//! A long-lived workload that does one timed slice of work whenever it is asked.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use super::twins::TwinJob;
use super::{ChildProcess, Rig, number};

#[derive(Clone, Copy)]
pub struct Slice {
    pub calls: f64,
    pub elapsed_ns: f64,
    pub cpu_ns: f64,
}

impl Slice {
    pub fn wall_ns_per_call(&self) -> f64 {
        self.elapsed_ns / self.calls
    }

    pub fn cpu_ns_per_call(&self) -> f64 {
        self.cpu_ns / self.calls
    }

    pub fn calls_per_second(&self) -> f64 {
        1e9 / self.wall_ns_per_call()
    }
}

pub struct SlicedJob(ChildProcess);

impl SlicedJob {
    pub fn start(command: &mut Command) -> Result<Self> {
        ChildProcess::ready(command).map(Self)
    }

    /// The `rate` workload, with flags that hold no path, and a driver if not the simulated one.
    pub fn rate(rig: &Rig, flags: &str, driver: Option<&Path>) -> Result<Self> {
        let mut command = rig.workload("rate");
        rig.share_gpus(&mut command, 1)?;
        command.args(["--wait", "--repeat"]).args(flags.split(' '));
        if let Some(driver) = driver {
            command.arg("--lib").arg(driver);
        }
        Self::start(&mut command)
    }

    /// The `--work` with which `rate` spends this long between calls.
    pub fn work_for(rig: &Rig, ns: f64) -> Result<u64> {
        let rate = ChildProcess::start(rig.workload("rate").args(["--rate", "1", "--calls", "0"]))?;
        let per_second = number(&serde_json::from_str(&rate.line_starting("{")?)?, "/work")?;
        Ok((per_second * ns / 1e9) as u64)
    }

    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    pub fn into_twin(self) -> TwinJob<impl FnMut() -> Result<Slice> + Send> {
        TwinJob { pid: self.pid(), slice: move || self.slice() }
    }

    pub fn slice(&self) -> Result<Slice> {
        self.0.send_line()?;
        let json: Value = serde_json::from_str(&self.0.line_starting("{")?)?;
        Ok(Slice {
            calls: number(&json, "/calls")?,
            elapsed_ns: number(&json, "/elapsed_ns")?,
            cpu_ns: number(&json, "/cpu_ns")?,
        })
    }
}
