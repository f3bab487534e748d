//! How often `compare` is right: on a command against itself, and on costs that are planted.

use std::process::Stdio;

use anyhow::Result;
use serde_json::Value;

use super::rig::{Estimate, ResultRow, Rig, TargetRange};

const SAME_TRIALS: usize = 20;
const PLANTED_TRIALS: usize = 3;

/// Fills some host memory, does some arithmetic, and waits as if for a GPU.
fn job(python: &str, percent: u32, mib: u32) -> String {
    let work =
        format!("sum(range({})); time.sleep({})", 10_000 * percent, f64::from(percent) / 250.0);
    format!("{python} -S -c \"import time; held = b'x' * ({mib} << 20); {work}\"")
}

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    // A wrapper such as pyenv's takes time that would not grow with the planted work.
    let found =
        rig.command("python3").args(["-c", "import sys; print(sys.executable)"]).output()?;
    let python = String::from_utf8(found.stdout)?;
    let job = |percent, mib| job(python.trim_end(), percent, mib);
    let share_worse = |trials: usize, changed: String, measure: Option<&str>| -> Result<Estimate> {
        let (trials, mut worse) = (rig.repeats(trials), 0);
        for _ in 0..trials {
            let (out, mut compare) = (rig.folder()?, rig.command(&rig.observer));
            compare.args(["compare", "--json", "--wait-quiet", "off", "--out"]).arg(out.path());
            compare.args(["--a", &job(100, 16), "--b", &changed]).stderr(Stdio::null());
            let report: Value = serde_json::from_slice(&compare.output()?.stdout)?;
            let mut titles = report["findings"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|finding| finding["title"].as_str());
            worse += u32::from(titles.any(|title| title.starts_with(measure.unwrap_or_default())));
        }
        Ok(Estimate::single(100.0 * f64::from(worse) / trials as f64))
    };
    let same = share_worse(SAME_TRIALS, job(100, 16), None)?;
    let slower = share_worse(PLANTED_TRIALS, job(110, 16), Some("time"))?;
    let larger = share_worse(PLANTED_TRIALS, job(100, 22), Some("host memory"))?;
    Ok(vec![
        ResultRow::new(
            format!("Worse than itself, of {} trials", rig.repeats(SAME_TRIALS)),
            same,
            "%",
        )
        .target(TargetRange::AtMost(0.0)),
        ResultRow::new(format!("10% more work is found, of {PLANTED_TRIALS}"), slower, "%")
            .target(TargetRange::AtLeast(100.0)),
        ResultRow::new(format!("6 MiB more is found, of {PLANTED_TRIALS}"), larger, "%")
            .target(TargetRange::AtLeast(100.0)),
    ])
}
