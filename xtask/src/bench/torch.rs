//! How much a PyTorch training loop on the CPU slows.

use anyhow::Result;

use super::rig::paired::{Pairs, SLICE_SECONDS, SLOWDOWN};
use super::rig::{Job, Rig, Row};

const PAIRS: usize = 24;

pub fn run(rig: &Rig) -> Result<Vec<Row>> {
    let mut command = rig.script(rig.assets.join("torch/bin/python"), "train.py");
    let job = Job::start(command.arg(rig.seconds(SLICE_SECONDS).as_secs_f64().to_string()))?;
    let pairs = Pairs::observed(rig, PAIRS, job.pid(), || job.slice())?;
    Ok(vec![pairs.slowdown("Slowdown of a PyTorch training loop", "steps").target(SLOWDOWN)])
}
