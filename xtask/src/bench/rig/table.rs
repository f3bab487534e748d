//! Verdicts, and the table that shows them.

use std::{fs, thread};

use anyhow::Result;

use super::{Estimate, field, field_mib};

const MISSED: &str = "MISSED";

#[derive(Clone, Copy)]
pub enum TargetRange {
    AtMost(f64),
    AtLeast(f64),
    /// The same distance on either side of zero.
    Within(f64),
}

pub struct ResultRow {
    pub measure: String,
    estimate: Estimate,
    unit: &'static str,
    target: Option<TargetRange>,
    beside: String,
}

impl ResultRow {
    /// `unit` is written straight after the number.
    pub fn new(measure: impl Into<String>, estimate: Estimate, unit: &'static str) -> Self {
        Self { measure: measure.into(), estimate, unit, target: None, beside: String::new() }
    }

    pub fn target(self, target: TargetRange) -> Self {
        Self { target: Some(target), ..self }
    }

    pub fn beside(self, text: impl Into<String>) -> Self {
        Self { beside: text.into(), ..self }
    }

    pub fn is_missed(&self) -> bool {
        self.verdict() == MISSED
    }

    fn verdict(&self) -> &'static str {
        let (least, most) = match self.target {
            None => return "",
            Some(TargetRange::AtMost(most)) => (f64::NEG_INFINITY, most),
            Some(TargetRange::AtLeast(least)) => (least, f64::INFINITY),
            Some(TargetRange::Within(most)) => (-most, most),
        };
        let Estimate { low, high, .. } = self.estimate;
        if least <= low && high <= most {
            "held"
        } else if high < least || most < low {
            MISSED
        } else {
            "too noisy to tell"
        }
    }

    fn cells(&self) -> [String; 6] {
        let (Estimate { value, low, high, samples, confident }, unit) = (self.estimate, self.unit);
        let kind = if confident { "95%" } else { "range" };
        let spread = format!("{} to {} ({kind}, n={samples})", rounded(low), rounded(high));
        let target = self.target.map(|target| match target {
            TargetRange::AtMost(most) => format!("at most {most}{unit}"),
            TargetRange::AtLeast(least) => format!("at least {least}{unit}"),
            TargetRange::Within(most) => format!("within {most}{unit}"),
        });
        [
            self.measure.clone(),
            format!("{}{unit}", rounded(value)),
            if samples > 1 { spread } else { String::new() },
            target.unwrap_or_default(),
            self.verdict().into(),
            self.beside.clone(),
        ]
    }
}

fn rounded(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

pub fn markdown(rows: &[(&str, ResultRow)]) -> String {
    let mut table = "| Benchmark | Measure | Figure | Spread | Target | Verdict | Beside it |\n\
                     | --- | --- | --- | --- | --- | --- | --- |\n"
        .to_owned();
    for (name, row) in rows {
        table += &format!("| `{name}` | {} |\n", row.cells().join(" | "));
    }
    table
}

/// The hardware, and how busy it is.
pub fn machine() -> Result<String> {
    let read = |name: &str| fs::read_to_string(format!("/proc/{name}"));
    let (cpus, load) = (read("cpuinfo")?, read("loadavg")?);
    Ok(format!(
        "{} CPUs ({}{}), {:.0} GiB, Linux {}. Load average at the start: {}.",
        thread::available_parallelism()?,
        field(&cpus, "model name").unwrap_or(std::env::consts::ARCH.into()),
        if cpus.contains(" hypervisor") { ", in a VM" } else { "" },
        field_mib(&read("meminfo")?, "MemTotal")? / 1024.0,
        read("sys/kernel/osrelease")?.trim(),
        load.split(' ').next().unwrap_or_default(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_needs_the_whole_spread_on_one_side_of_the_target() {
        let of =
            |ends: [f64; 2], target| ResultRow::new("", Estimate::mean(ends), "").target(target);
        assert_eq!(of([-2.0, 1.0], TargetRange::AtMost(1.0)).verdict(), "held");
        assert_eq!(of([0.9, 5.0], TargetRange::AtMost(1.0)).verdict(), "too noisy to tell");
        assert!(of([1.1, 1.2], TargetRange::AtMost(1.0)).is_missed());
        assert!(of([6.0, 7.0], TargetRange::AtLeast(8.0)).is_missed());
        assert!(of([-12.0, -11.0], TargetRange::Within(10.0)).is_missed());
    }
}
