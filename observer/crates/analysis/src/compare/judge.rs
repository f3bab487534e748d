//! Whether one measure differs.

use serde::Serialize;
use strum::IntoStaticStr;

use super::run::{ComparedRun, MeasureKind};
use super::{ComparisonRound, LEAST_RUNS};
use crate::percentile::median;

/// Median deviations, which come to two standard deviations and ignore a stray run.
const SCATTER: f64 = 3.0;

#[derive(Clone, Debug, Default)]
pub enum Noise {
    #[default]
    Usual,
    /// This share, for every measure.
    Given(f64),
    /// Runs of one command. Their range raises the usual floor.
    Measured(Vec<ComparedRun>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MeasureVerdict {
    Same,
    Better,
    Worse,
    /// The medians differ, and the runs overlap or a second round disagrees.
    Unclear,
}

/// One figure, such as step time, compared between the two sides.
#[derive(Clone, Debug, Serialize)]
pub struct Measure {
    pub name: String,
    #[serde(rename = "unit")]
    pub kind: MeasureKind,
    pub a: MeasureSide,
    pub b: MeasureSide,
    /// Of B's median, as a share of A's.
    pub change: Option<f64>,
    /// The least difference that counts, in the unit.
    pub noise_floor: f64,
    pub verdict: MeasureVerdict,
}

#[derive(Clone, Debug, Serialize)]
pub struct MeasureSide {
    pub median: f64,
    /// From the lowest up.
    pub values: Vec<f64>,
}

impl MeasureSide {
    fn new(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        Self { median: median(&values), values }
    }

    fn of<'a>(runs: impl IntoIterator<Item = &'a ComparedRun>, name: &str) -> Option<Self> {
        let values = runs.into_iter().flat_map(|run| &run.values).filter(|figure| figure.0 == name);
        Some(Vec::from_iter(values.map(|figure| figure.2)))
            .filter(|values| values.len() >= LEAST_RUNS)
            .map(Self::new)
    }

    pub fn range(&self) -> (f64, f64) {
        (self.values[0], self.values[self.values.len() - 1])
    }
}

impl Measure {
    fn of(
        rounds: &[&ComparisonRound],
        name: &str,
        kind: MeasureKind,
        noise: &Noise,
    ) -> Option<Self> {
        let a = MeasureSide::of(rounds.iter().flat_map(|round| &round.a), name)?;
        let b = MeasureSide::of(rounds.iter().flat_map(|round| &round.b), name)?;
        let (share, least) = kind.floors();
        let floor = match noise {
            Noise::Usual => share * a.median,
            Noise::Given(share) => share * a.median,
            Noise::Measured(runs) => {
                let (low, high) =
                    MeasureSide::of(runs, name).map_or((0.0, 0.0), |side| side.range());
                f64::max(share * a.median, high - low)
            }
        };
        let deviations = [&a, &b]
            .into_iter()
            .flat_map(|side| side.values.iter().map(|value| (value - side.median).abs()));
        let noise_floor =
            floor.max(least).max(SCATTER * MeasureSide::new(deviations.collect()).median);
        let (difference, is_apart) =
            (b.median - a.median, a.range().1 < b.range().0 || b.range().1 < a.range().0);
        let verdict = if difference.abs() > noise_floor && is_apart {
            if is_worse(kind, difference) { MeasureVerdict::Worse } else { MeasureVerdict::Better }
        } else if difference.abs() > floor.max(least) {
            MeasureVerdict::Unclear
        } else {
            MeasureVerdict::Same
        };
        let change = (a.median > 0.0).then(|| difference / a.median);
        Some(Self { name: name.into(), kind, a, b, change, noise_floor, verdict })
    }

    pub fn looks_worse(&self) -> bool {
        self.verdict != MeasureVerdict::Same && is_worse(self.kind, self.b.median - self.a.median)
    }
}

fn is_worse(kind: MeasureKind, difference: f64) -> bool {
    (difference > 0.0) != (kind == MeasureKind::Throughput)
}

/// Figures are of both rounds. A measure that looked worse in the first is settled by the second.
pub(super) fn measures(
    first: &ComparisonRound,
    again: Option<&ComparisonRound>,
    noise: &Noise,
) -> Vec<Measure> {
    let measure = |(name, kind, _): &(String, MeasureKind, f64)| {
        let of = |rounds: &[&ComparisonRound]| Measure::of(rounds, name, *kind, noise);
        let once = of(&[first])?;
        let Some(again) = again else { return Some(once) };
        let (twice, both) = (of(&[again])?, of(&[first, again])?);
        let verdict = match (once.verdict, twice.verdict, both.verdict) {
            (_, _, MeasureVerdict::Same) => MeasureVerdict::Same,
            (_, MeasureVerdict::Worse, _) if once.looks_worse() => MeasureVerdict::Worse,
            (MeasureVerdict::Better, MeasureVerdict::Better, _)
            | (_, _, MeasureVerdict::Better) => MeasureVerdict::Better,
            _ => MeasureVerdict::Unclear,
        };
        Some(Measure { verdict, ..both })
    };
    let fullest = first.a.iter().max_by_key(|run| run.values.len());
    fullest.iter().flat_map(|run| &run.values).filter_map(measure).collect()
}
