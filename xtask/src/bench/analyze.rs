//! `analyze` on a sink of Stormlog's, beside `gpumemprof analyze`, and on one ten times as large.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::rig::{Estimate, ResultRow, Rig, TargetRange};

const EVENTS: usize = 200_000;
const PAIRS: usize = 3;
const FINDINGS: i32 = 3;

pub fn run(rig: &Rig) -> Result<Vec<ResultRow>> {
    let (folder, events) =
        (rig.folder()?, if rig.repeats(EVENTS) < EVENTS { EVENTS / 10 } else { EVENTS });
    let [small, large] = ["small", "large"].map(|name| folder.path().join(name));
    for (sink, events) in [(&small, events), (&large, 10 * events)] {
        let mut make = rig.script(rig.assets.join("stormlog/bin/python"), "make_sink.py");
        ensure!(make.arg(sink).arg(events.to_string()).status()?.success(), "no sink was made");
    }
    let said = folder.path().join("said");
    let ours = |sink: &Path| {
        let cost = CommandCost::of(Command::new(&rig.observer).arg("analyze").arg(sink), &said)?;
        ensure!(
            cost.code == FINDINGS && fs::read_to_string(&said)?.contains(" leaks "),
            "no leak was found"
        );
        Ok(cost)
    };
    let round = |_| {
        let mut stormlog = Command::new(rig.assets.join("stormlog-torch/bin/gpumemprof"));
        let theirs = CommandCost::of(stormlog.arg("analyze").arg(&small), &said)?;
        ensure!([0, FINDINGS].contains(&theirs.code), "gpumemprof ended with {}", theirs.code);
        Ok([theirs, ours(&small)?, ours(&large)?])
    };
    let rounds = (0..PAIRS).map(round).collect::<Result<Vec<_>>>()?;
    let over = |figure: fn(&[CommandCost; 3]) -> f64| Estimate::median(rounds.iter().map(figure));
    Ok(vec![
        ResultRow::new(
            format!("Faster than `gpumemprof analyze`, {events} events"),
            over(|costs| costs[0].seconds / costs[1].seconds),
            "x",
        )
        .target(TargetRange::AtLeast(20.0))
        .beside(format!(
            "{:.2} s against {:.1} s",
            over(|costs| costs[1].seconds).value,
            over(|costs| costs[0].seconds).value
        )),
        ResultRow::new("Peak RSS", over(|costs| costs[1].mib), " MiB")
            .target(TargetRange::AtMost(100.0))
            .beside(format!("against {:.0} MiB", over(|costs| costs[0].mib).value)),
        ResultRow::new(
            "Time at ten times the size",
            over(|costs| costs[2].seconds / costs[1].seconds),
            "x",
        )
        .target(TargetRange::AtMost(12.0)),
        ResultRow::new(
            "Peak RSS at ten times the size",
            over(|costs| costs[2].mib / costs[1].mib),
            "x",
        )
        .target(TargetRange::AtMost(1.2)),
    ])
}

const RESET_PEAK_RSS: &str = "5";

struct CommandCost {
    code: i32,
    seconds: f64,
    mib: f64,
}

impl CommandCost {
    fn of(command: &mut Command, output: &Path) -> Result<Self> {
        // A child's peak starts at its parent's, and earlier benchmarks have raised ours.
        // SAFETY: it only gives free memory back.
        unsafe { libc::malloc_trim(0) };
        std::fs::write("/proc/self/clear_refs", RESET_PEAK_RSS)?;
        let start = Instant::now();
        let pid = command.stdout(File::create(output)?).stderr(Stdio::null()).spawn()?.id() as i32;
        // SAFETY: all zeros are a valid `rusage`.
        let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
        // SAFETY: it writes only to the two locals.
        let ended = unsafe { libc::wait4(pid, &mut status, 0, &mut usage) };
        ensure!(ended == pid && libc::WIFEXITED(status), "{command:?} was killed");
        let (seconds, mib) = (start.elapsed().as_secs_f64(), usage.ru_maxrss as f64 / 1024.0);
        Ok(Self { code: libc::WEXITSTATUS(status), seconds, mib })
    }
}
