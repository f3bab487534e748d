//! The load generator against the scripted server: many streams at once, and how late it sends.

use std::process::Stdio;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::rig::{Estimate, ResultRow, Rig, TargetRange, number};

/// 250 arrivals a second that each last 4.1 s, with ten tokens a second.
const LOAD: &str = "--arrival fixed:250 --requests 3000 --max-tokens 41";
const SCRIPT: &str = "--first-ms 100 --token-ms 100";
const RUNS: usize = 3;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let once = |_| -> Result<[f64; 4]> {
        let (out, server) = (rig.folder()?, rig.script("python3", "../workloads/chat_server.py"));
        let mut serve = rig.command(&rig.observer);
        serve
            .args(["serve", "--json", "--warm-up", "0", "--out"])
            .arg(out.path())
            .args(LOAD.split(' '));
        serve.arg("--").arg(server.get_program()).args(server.get_args()).args(SCRIPT.split(' '));
        let report: Value = serde_json::from_slice(&serve.stderr(Stdio::null()).output()?.stdout)?;
        let figure = |key: &str| number(&report, &format!("/payload/cases/0/{key}"));
        ensure!(figure("failed")? == 0.0, "requests failed");
        Ok([
            figure("peak_in_flight")?,
            figure("send_lateness_ms/p99")?,
            figure("ttft_ms/p50")?,
            figure("itl_ms/p50")?,
        ])
    };
    let runs = (0..RUNS).map(once).collect::<Result<Vec<_>>>()?;
    let over = |figure: fn(&[f64; 4]) -> f64| Estimate::median(runs.iter().map(figure));
    Ok(vec![
        ResultRow::new("Streams at once", over(|run| run[0]), "")
            .target(TargetRange::AtLeast(1000.0)),
        ResultRow::new("Send lateness, p99", over(|run| run[1]), " ms")
            .target(TargetRange::AtMost(5.0)),
        ResultRow::new(
            "Median first token, over the scripted 100 ms",
            over(|run| run[2] - 100.0),
            " ms",
        )
        .target(TargetRange::AtMost(2.0)),
        ResultRow::new(
            "Median between tokens, off the scripted 100 ms",
            over(|run| (run[3] - 100.0).abs()),
            " ms",
        )
        .target(TargetRange::AtMost(2.0)),
    ])
}
