//! How much llama.cpp's decoding slows.

use std::time::Instant;

use anyhow::Result;

use super::rig::twins::{self, TwinJob};
use super::rig::{ChildProcess, ResultRow, Rig, Slice};

const SLICE_SECONDS: f64 = 1.5;
/// It never stops decoding, and announces each token, so the slices are timed from outside.
const FLAGS: &str = "--threads 1 --n-prompt 0 --n-gen 1 --repetitions 1000000 --progress";
const TOKEN: &str = "llama-bench: benchmark 1/1: generation run";

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let both = [start(rig)?, start(rig)?];
    Ok(vec![twins::slowdown(rig, "Slowdown of llama.cpp decode".into(), both)?])
}

fn start(rig: &Rig) -> Result<TwinJob<impl FnMut() -> Result<Slice> + Send>> {
    let mut command = rig.pinned(rig.assets.join("llama/bin/llama-bench"));
    command.args(FLAGS.split(' ')).arg("--model").arg(rig.assets.join("model/smollm2.gguf"));
    let llama = ChildProcess::start(&mut command)?;
    let (pid, length) = (llama.pid(), rig.seconds(SLICE_SECONDS));
    let slice = move || {
        llama.skip_lines();
        llama.line_starting(TOKEN)?;
        let (start, cpu_start_ns, mut calls) = (Instant::now(), llama.cpu_ns()?, 0.0);
        while start.elapsed() < length {
            llama.line_starting(TOKEN)?;
            calls += 1.0;
        }
        let elapsed_ns = start.elapsed().as_nanos() as f64;
        Ok(Slice { calls, elapsed_ns, cpu_ns: llama.cpu_ns()? - cpu_start_ns })
    };
    Ok(TwinJob { pid, slice })
}
