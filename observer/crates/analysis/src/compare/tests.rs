use super::judge::Noise;
use super::run::{ComparedRun, MeasureKind};
use super::*;

const MIB: f64 = (1 << 20) as f64;

fn runs(times: &[f64], mib: f64) -> Vec<ComparedRun> {
    let values = |time| {
        vec![
            ("time".into(), MeasureKind::Time, time),
            ("host memory".into(), MeasureKind::Memory, mib * MIB),
        ]
    };
    times
        .iter()
        .map(|&time| ComparedRun { values: values(time), ..ComparedRun::default() })
        .collect()
}

fn compare(first: &ComparisonRound, again: Option<&ComparisonRound>, noise: &Noise) -> Comparison {
    Comparison::new(None, Default::default(), first, again, noise)
}

fn against_a_second(times: &[f64], mib: f64) -> ComparisonRound {
    ComparisonRound { a: runs(&[995.0, 1000.0, 1005.0], 100.0), b: runs(times, mib) }
}

#[test]
fn speed_and_memory_are_judged_together() {
    for (times, mib, expected) in [
        ([1015.0, 1020.0, 1025.0], 101.0, ComparisonOutcome::Neutral),
        ([895.0, 900.0, 905.0], 100.0, ComparisonOutcome::Improvement),
        ([895.0, 900.0, 905.0], 120.0, ComparisonOutcome::Tradeoff),
        ([1095.0, 1100.0, 1105.0], 100.0, ComparisonOutcome::Regression),
        ([995.0, 1000.0, 1005.0], 120.0, ComparisonOutcome::Regression),
        ([1000.0, 1100.0, 1105.0], 100.0, ComparisonOutcome::Inconclusive),
        ([1000.0, 1100.0, 1105.0], 50.0, ComparisonOutcome::Inconclusive),
    ] {
        let outcome = compare(&against_a_second(&times, mib), None, &Noise::Usual).outcome;
        assert_eq!(outcome, expected, "{times:?} {mib}");
    }
}

#[test]
fn the_second_round_settles_what_looked_worse() {
    let [worse, strayed, same] =
        [[1095.0, 1100.0, 1105.0], [1000.0, 1100.0, 1105.0], [995.0, 1000.0, 1005.0]]
            .map(|times| against_a_second(&times, 100.0));
    let outcome = |first, again| compare(first, Some(again), &Noise::Usual).outcome;
    assert_eq!(outcome(&strayed, &worse), ComparisonOutcome::Regression);
    assert_eq!(outcome(&worse, &same), ComparisonOutcome::Inconclusive);
    assert_eq!(outcome(&same, &worse), ComparisonOutcome::Inconclusive);
}

#[test]
fn a_floor_that_is_given_or_measured_hides_less_than_itself() {
    let round = against_a_second(&[1095.0, 1100.0, 1105.0], 100.0);
    for noise in [Noise::Given(0.15), Noise::Measured(runs(&[900.0, 1050.0], 100.0))] {
        assert_eq!(compare(&round, None, &noise).outcome, ComparisonOutcome::Neutral);
    }
}

#[test]
fn other_workloads_and_unfit_runs_are_not_compared() {
    let mut round = against_a_second(&[2000.0; 3], 100.0);
    round.b[0].digest = Some("other".into());
    assert!(compare(&round, None, &Noise::Usual).refusal.unwrap().contains("different workloads"));
    round.b[0].unfit = Some("perturbed");
    assert_eq!(compare(&round, None, &Noise::Usual).measures[0].b.values.len(), 2);
    round.b[1].unfit = Some("perturbed");
    assert_eq!(compare(&round, None, &Noise::Usual).outcome, ComparisonOutcome::Inconclusive);
}

#[test]
fn a_noisy_command_is_hardly_ever_worse_than_itself() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut side = || runs(&[(); 5].map(|()| 1000.0 + 300.0 * random.f64()), 100.0);
    let mut round = || ComparisonRound { a: side(), b: side() };
    let is_alarm = |_: &u32| {
        compare(&round(), Some(&round()), &Noise::Usual).outcome >= ComparisonOutcome::Tradeoff
    };
    assert!((0..5000).filter(is_alarm).count() <= 10);
}
