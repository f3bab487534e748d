//! How much a PyTorch training loop on the CPU slows.

use anyhow::Result;

use super::rig::{ResultRow, Rig, SlicedJob, twins};

const SLICE_SECONDS: f64 = 1.5;
/// Left to trim its heap, each twin faults pages in again at a rate that wanders, and that moves its
/// speed by a percent. Minor faults run none of our programs.
const KEEP_THE_HEAP: &str =
    "glibc.malloc.trim_threshold=1073741824:glibc.malloc.mmap_threshold=33554432";

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let start = || {
        let mut command = rig.script(rig.assets.join("torch/bin/python"), "torch_loop.py");
        command.env("GLIBC_TUNABLES", KEEP_THE_HEAP);
        SlicedJob::start(command.arg(rig.seconds(SLICE_SECONDS).as_secs_f64().to_string()))
    };
    let both = [start()?, start()?].map(SlicedJob::into_twin);
    Ok(vec![twins::slowdown(rig, "Slowdown of a PyTorch training loop".into(), both)?])
}
