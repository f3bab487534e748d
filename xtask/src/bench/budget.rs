//! A launch-bound loop under the default budget: how much it slows, and how well it is counted.

use anyhow::Result;

use super::rig::bpftrace::Bpftrace;
use super::rig::paired::{Pairs, SLICE_SECONDS};
use super::rig::{
    Estimate, LaunchFunction, Observer, ResultRow, Rig, SlicedJob, TargetRange, number, twins,
};

const THOUSANDS_A_SECOND: [f64; 3] = [10.0, 100.0, 400.0];
const PAIRS: usize = 6;
const BPFTRACE_PAIRS: usize = 4;
const COUNTED_RUNS: usize = 9;
const COUNTED_SECONDS: f64 = 6.0;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let driver = rig.simulated_driver()?;
    let mut rows = Vec::new();
    for thousands in THOUSANDS_A_SECOND {
        let at = format!("at {thousands}k launches/s");
        let work = SlicedJob::work_for(rig, 1e6 / thousands)?;
        let start = |seconds| {
            let seconds = rig.seconds(seconds).as_secs_f64();
            SlicedJob::rate(rig, &format!("--work {work} --seconds {seconds}"), Some(&driver))
        };

        let both = [start(SLICE_SECONDS)?, start(SLICE_SECONDS)?].map(SlicedJob::into_twin);
        rows.push(twins::slowdown(rig, format!("Slowdown {at}"), both)?);

        let job = start(SLICE_SECONDS)?;
        let pairs = Pairs::observed(rig, PAIRS, job.pid(), || job.slice())?;
        rows.push(pairs.slowdown(format!("By the clock, in a new session, {at}"), "launches"));

        let function = LaunchFunction::find(job.pid(), &driver)?;
        let attach = || Bpftrace::attach(&function);
        let pairs = Pairs::measure(BPFTRACE_PAIRS, || job.slice(), attach, Bpftrace::stop)?;
        rows.push(pairs.slowdown(format!("By the clock, under bpftrace, {at}"), "launches"));

        let (mut errors, mut covered) = (Vec::new(), Vec::new());
        for _ in 0..COUNTED_RUNS {
            let job = start(COUNTED_SECONDS)?;
            let observer = Observer::attach(rig, &[job.pid()], &[])?;
            let made = job.slice()?.calls;
            let launches = &observer.stop()?.summary["processes"][0]["launches"];
            errors.push(100.0 * (number(launches, "/count")? / made - 1.0));
            covered.push(100.0 * number(launches, "/covered")?);
        }
        let worst = errors.iter().map(|error| error.abs()).fold(0.0, f64::max);
        let covered = Estimate::mean(covered).value;
        rows.push(
            ResultRow::new(format!("Error of the count {at}"), Estimate::median(errors), "%")
                .target(TargetRange::Within(10.0))
                .beside(format!("worst {worst:.1}%; probes on for {covered:.1}% of the time")),
        );
    }
    Ok(rows)
}
