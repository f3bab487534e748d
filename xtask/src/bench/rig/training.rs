//! A job in the shape of training, on the simulated GPU.

use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};

use super::{BenchSession, ChildProcess, Observer, Rig, number};

/// Until the observer has named the kernels and the budget has settled.
const START_UP_SECONDS: f64 = 4.0;
const KERNELS: usize = 50;

/// Some 20 steps and 10,000 launches a second. As under a caching allocator, a step makes no driver
/// allocation; an evaluation does, about once a second.
fn script(kernel: &str, layers_to_a_sleep: usize) -> String {
    let sleep = format!(", sleep {}", 0.8 * layers_to_a_sleep as f32);
    let layer = |index: usize| {
        let sleep = if index.is_multiple_of(layers_to_a_sleep) { &sleep } else { "" };
        format!("{kernel} layer_{index}, launch 10{sleep}")
    };
    let layers = (0..KERNELS).map(layer).collect::<Vec<_>>().join(", ");
    format!(
        "alloc model 1G, alloc batch 64M pinned, repeat, \
         repeat 20, copy to-device 4M, {layers}, copy to-host 4, sync stream, sleep 6, end, \
         alloc evaluation 512M, launch 50, sync device, free evaluation, end"
    )
}

/// One process for each rank, each on its own device.
pub struct Training(Vec<ChildProcess>);

impl Training {
    /// The same work, with a tenth of the sleeps and each kernel looked up once, so that 64 ranks
    /// fit one CPU.
    pub fn script_for_a_crowd() -> String {
        script("known-kernel", 10)
    }

    /// The ranks have loaded the driver, and make no call yet.
    pub fn waiting(rig: &Rig, ranks: usize, driver: Option<&Path>) -> Result<Self> {
        let load = driver.map_or("load".into(), |path| format!("load {}", path.display()));
        let start = |rank: usize| {
            let mut command = rig.workload("script");
            rig.share_gpus(&mut command, ranks)?;
            command
                .args([&load, "ready", &format!("device {rank}")])
                .args(script("kernel", 1).split(", "));
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
            ChildProcess::ready(command.env("WORLD_SIZE", ranks.to_string()))
        };
        (0..ranks).map(start).collect::<Result<_>>().map(Self)
    }

    /// A running job and its observer, once both are past their start-up.
    pub fn observed(rig: &Rig, ranks: usize) -> Result<(Self, Observer)> {
        let job = Self::waiting(rig, ranks, None)?;
        let observer = Observer::attach(rig, &job.pids(), &[])?;
        for rank in &job.0 {
            rank.send_line()?;
        }
        thread::sleep(rig.seconds(START_UP_SECONDS));
        Ok((job, observer))
    }

    pub fn pids(&self) -> Vec<u32> {
        self.0.iter().map(ChildProcess::pid).collect()
    }

    /// Fails unless every rank still ran, and was seen by both the probes and NVML.
    pub fn finish(self, observer: Observer) -> Result<BenchSession> {
        let session = observer.stop()?;
        for rank in 0..self.0.len() {
            let process = &session.summary["processes"][rank];
            ensure!(process["exit"].is_null(), "a rank ended early: {}", process["exit"]);
            for figure in ["/launches/count", "/devices/0/driver_peak_bytes"] {
                ensure!(number(process, figure)? > 0.0, "a rank has 0 at {figure}");
            }
        }
        Ok(session)
    }
}
