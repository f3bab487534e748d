//! What observing a PyTorch training loop on the CPU costs, beside py-spy and torch.profiler.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::rig::paired::Pairs;
use super::rig::{
    ChildProcess, Estimate, Observer, ResultRow, Rig, SlicedJob, TargetRange, growth, twins,
};

const SLICE_SECONDS: f64 = 1.5;
const PEER_PAIRS: usize = 8;
/// By then the sampler has spent its head start, and its records have their full length.
const SETTLE_SECONDS: f64 = 40.0;
const WINDOWS: usize = 3;
/// Two of the sampler's records.
const WINDOW_SECONDS: f64 = 16.0;
/// Left to trim its heap, each twin faults pages in again at a rate that wanders, and that moves its
/// speed by a percent. Minor faults run none of our programs.
const KEEP_THE_HEAP: &str =
    "glibc.malloc.trim_threshold=1073741824:glibc.malloc.mmap_threshold=33554432";

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let folder = rig.folder()?;
    let flag = folder.path().join("profiled");
    let start =
        || SlicedJob::start(&mut training(rig, rig.seconds(SLICE_SECONDS).as_secs_f64(), &flag));
    let both = [start()?, start()?].map(SlicedJob::into_twin);
    let mut rows = vec![twins::slowdown(rig, "Slowdown of a PyTorch training loop".into(), both)?];

    let (job, pairs) = (start()?, rig.repeats(PEER_PAIRS));
    let ours = Pairs::observed(rig, PEER_PAIRS, job.pid(), || job.slice())?;
    let attach_spy = || py_spy(rig, job.pid(), folder.path());
    let spied =
        Pairs::measure(pairs, || job.slice(), attach_spy, |spy, _| spy.interrupt().map(drop))?;
    let begin_profile = || Ok(fs::write(&flag, "")?);
    let profiled =
        Pairs::measure(pairs, || job.slice(), begin_profile, |(), _| Ok(fs::remove_file(&flag)?))?;
    drop(job);
    for (pairs, tool) in
        [(ours, "a new session"), (spied, "`py-spy record`"), (profiled, "`torch.profiler`")]
    {
        rows.push(pairs.slowdown(format!("By the clock, under {tool}"), "steps"));
    }
    rows.extend(footprint(rig, &flag, folder.path())?);
    Ok(rows)
}

fn training(rig: &Rig, slice_seconds: f64, flag: &Path) -> Command {
    let mut command = rig.script(rig.assets.join("torch/bin/python"), "torch_loop.py");
    command.env("GLIBC_TUNABLES", KEEP_THE_HEAP).arg(slice_seconds.to_string()).arg(flag);
    command
}

fn py_spy(rig: &Rig, pid: u32, folder: &Path) -> Result<ChildProcess> {
    let mut command = Command::new(rig.assets.join("frameworks/bin/py-spy"));
    command.args(["record", "--pid", &pid.to_string(), "--output"]).arg(folder.join("flame.svg"));
    let spy = ChildProcess::start(&mut command)?;
    spy.line_starting("py-spy> Sampling")?;
    Ok(spy)
}

fn footprint(rig: &Rig, flag: &Path, folder: &Path) -> Result<[ResultRow; 4]> {
    let job = ChildProcess::ready(&mut training(rig, 0.0, flag))?;
    let observer = Observer::attach(rig, &[job.pid()], &[])?;
    let percent = |ns_a_second: Vec<f64>| Estimate::mean(ns_a_second.iter().map(|ns| ns / 1e7));
    let early = growth(1, rig.seconds(SETTLE_SECONDS), || observer.process.cpu_ns())?;
    let window = rig.seconds(WINDOW_SECONDS);
    let bytes_before = observer.bytes_in(".jsonl")?;
    let cpu = growth(WINDOWS, window, || observer.process.cpu_ns())?;
    let bytes_a_second =
        (observer.bytes_in(".jsonl")? - bytes_before) / (WINDOWS as f64 * window.as_secs_f64());
    observer.stop()?;
    let spy = py_spy(rig, job.pid(), folder)?;
    let spy_cpu = growth(WINDOWS, rig.seconds(2.0), || spy.cpu_ns())?;
    spy.interrupt()?;
    let daily = Estimate::single(bytes_a_second * 86_400.0 / 1e6);
    Ok([
        ResultRow::new("Share of a core", percent(cpu), "%").target(TargetRange::AtMost(0.8)),
        ResultRow::new("The same in a session's first 40 s", percent(early), "%"),
        ResultRow::new("The same for `py-spy record`", percent(spy_cpu), "%"),
        ResultRow::new("Written in a day", daily, " MB").target(TargetRange::AtMost(200.0)),
    ])
}
