//! The time that a probe adds to a launch on the real driver: ours, an empty one, and bpftrace's.

use anyhow::{Context, Result, ensure};

use super::rig::bpftrace::Bpftrace;
use super::rig::empty::EmptyProbe;
use super::rig::{
    Estimate, LaunchFunction, Observer, ResultRow, Rig, Slice, SlicedJob, TargetRange, number,
};

const ROUNDS: usize = 40;
/// A turn is the median of several short slices, which leaves out the first touch and preemption.
const SLICES: usize = 15;
const CALLS_PER_SLICE: usize = 2000;
const CALLS_PER_TURN: f64 = (SLICES * CALLS_PER_SLICE) as f64;
const EXACT: &[&str] = &["--budget", "off"];

// The turns of a round. Every other round takes them backwards.
const ALONE: usize = 0;
const EMPTY: usize = 1;
const OURS: usize = 2;
const BPFTRACE: usize = 3;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let driver = rig.real_driver()?;
    let job = SlicedJob::rate(rig, &format!("--calls {CALLS_PER_SLICE}"), Some(&driver))?;
    let function = LaunchFunction::find(job.pid(), &driver)?;

    let observer = Observer::attach(rig, &[job.pid()], EXACT)?;
    let site = function.breakpoint()?.context("the observer set no breakpoint")?;
    let multi = observer.has_multi_links()?;
    observer.stop()?;

    let take = |turn: usize| -> Result<Vec<Slice>> {
        let slices = || (0..SLICES).map(|_| job.slice()).collect::<Result<Vec<_>>>();
        function.wait_until_probed(false)?;
        match turn {
            ALONE => slices(),
            EMPTY => {
                let empty = EmptyProbe::attach(rig, &function, site, multi)?;
                let (runs, Slice { calls, .. }) = empty.runs_during(|| job.slice())?;
                ensure!(runs == calls, "the empty program saw {runs} of {calls} launches");
                slices()
            }
            OURS => {
                let observer = Observer::attach(rig, &[job.pid()], EXACT)?;
                let slices = slices()?;
                let seen = number(&observer.stop()?.summary, "/processes/0/launches/count")?;
                ensure!(seen == CALLS_PER_TURN, "counted {seen} of {CALLS_PER_TURN} launches");
                Ok(slices)
            }
            _ => {
                let (bpftrace, slices) = (Bpftrace::attach(&function)?, slices()?);
                bpftrace.stop(CALLS_PER_TURN).map(|()| slices)
            }
        }
    };
    let mut rounds = vec![<[Vec<Slice>; 4]>::default(); rig.repeats(ROUNDS)];
    let mut order = [ALONE, EMPTY, OURS, BPFTRACE];
    for round in &mut rounds {
        for turn in order {
            round[turn] = take(turn)?;
        }
        order.reverse();
    }

    // `figure` is given the nanoseconds that each turn of a round added to a call.
    let row = |measure: &str, unit, figure: fn([f64; 4]) -> f64| {
        let by = |time: fn(&Slice) -> f64| {
            Estimate::median(rounds.iter().map(|round| {
                let ns =
                    round.each_ref().map(|slices| Estimate::median(slices.iter().map(time)).value);
                figure(ns.map(|turn_ns| turn_ns - ns[ALONE]))
            }))
        };
        let cpu = by(Slice::cpu_ns_per_call).value;
        ResultRow::new(measure, by(Slice::wall_ns_per_call), unit)
            .beside(format!("CPU time {cpu:.2}{unit}"))
    };
    let link = if multi { "uprobe_multi" } else { "perf" };
    Ok(vec![
        row("Added to a launch on libcuda 595", " us", |ns| ns[OURS] / 1e3),
        row(&format!("By an empty program (+{site}, {link} link)"), " us", |ns| ns[EMPTY] / 1e3),
        row("By bpftrace", " us", |ns| ns[BPFTRACE] / 1e3),
        row("Ours over the empty program's", "x", |ns| ns[OURS] / ns[EMPTY])
            .target(TargetRange::AtMost(1.25)),
        row("bpftrace's over ours", "x", |ns| ns[BPFTRACE] / ns[OURS])
            .target(TargetRange::AtLeast(8.0)),
    ])
}
