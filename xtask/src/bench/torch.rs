//! How much a PyTorch training loop on the CPU slows.

use anyhow::Result;

use super::rig::{Job, Rig, Row, twins};

const SLICE_SECONDS: f64 = 1.5;

pub fn run(rig: &Rig) -> Result<Vec<Row>> {
    let start = || {
        let mut command = rig.script(rig.assets.join("torch/bin/python"), "train.py");
        Job::start(command.arg(rig.seconds(SLICE_SECONDS).as_secs_f64().to_string()))
    };
    let both = [start()?, start()?].map(Job::into_twin);
    Ok(vec![twins::slowdown(rig, "Slowdown of a PyTorch training loop".into(), both)?])
}
