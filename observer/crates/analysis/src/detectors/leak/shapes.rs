//! Made-up memory curves whose truth is known by construction.

use std::f64::consts::TAU;

use fastrand::Rng;

const MIB: f64 = (1 << 20) as f64;
/// A longer run is read less often, as with a larger `--interval`.
const READINGS: f64 = 2000.0;

pub(super) const LEAKING: [&str; 14] = [
    "steady",
    "after a warm-up",
    "late start",
    "very late start",
    "stair",
    "uneven stair",
    "under activations",
    "under a sawtooth",
    "under a slow sawtooth",
    "with a step up",
    "with dips",
    "after an overshoot",
    "speeding up",
    "in bursts",
];
pub(super) const HEALTHY: [&str; 16] = [
    "flat",
    "warm-up",
    "cache that fills",
    "cache that fills ever slower",
    "logarithm",
    "one step",
    "three steps",
    "high-water mark",
    "sawtooth",
    "slow sawtooth",
    "activations",
    "wave",
    "wandering",
    "recurring climb",
    "final checkpoint",
    "shrinking",
];

/// Which record carries the curve.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum CurveSource {
    Device,
    Pinned,
    Tensors,
    Driver,
    Resident,
}

#[derive(Debug)]
pub(super) struct ShapeCase {
    pub shape: &'static str,
    pub source: CurveSource,
    pub interval_seconds: f64,
    /// Seconds from the start, and bytes.
    pub readings: Vec<(f64, u64)>,
    /// `None` for a healthy curve.
    pub bytes_per_second: Option<f64>,
}

fn between(rng: &mut Rng, low: f64, high: f64) -> f64 {
    low + rng.f64() * (high - low)
}

/// Even over the orders of magnitude.
fn spread(rng: &mut Rng, low: f64, high: f64) -> f64 {
    between(rng, low.ln(), high.ln()).exp()
}

fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
}

/// The shapes come in turn, and all else follows from the seed.
pub(super) fn case(seed: u64) -> ShapeCase {
    use CurveSource::*;
    let rng = &mut Rng::with_seed(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let turn = seed as usize % (LEAKING.len() + HEALTHY.len());
    let shape = *LEAKING.iter().chain(&HEALTHY).nth(turn).expect("within both lists");
    let source = [Device, Pinned, Tensors, Driver, Resident][rng.usize(..5)];
    let period = if matches!(source, Device | Pinned) { 0.1 } else { 1.0 };
    // Some shapes take many readings to exist at all.
    let shortest: f64 = match shape {
        "very late start" => 4.0 * 3600.0,
        "under activations" | "recurring climb" => 1000.0 * period,
        "under a sawtooth" | "under a slow sawtooth" => 100.0 * period,
        "late start" | "in bursts" | "wandering" => 30.0 * period,
        _ => 0.0,
    };
    // Half are under ten minutes, where the readings are fewest.
    let longest = if shortest < 600.0 && rng.bool() { 600.0 } else { 28.0 * 86_400.0 };
    let seconds = spread(rng, shortest.max(10.0), longest);
    let interval_seconds = (seconds / READINGS).max(period);
    let count = (seconds / interval_seconds) as usize;

    let size = spread(rng, 64.0, 8192.0) * MIB;
    let base = size * spread(rng, 1.0, 20.0);
    let noise = if rng.u8(..4) == 0 { 0.0 } else { spread(rng, 0.001, 0.05) };
    let (mut level, slope) = form(shape, rng, count, seconds);
    let mut readings = Vec::new();
    for n in 0..=count {
        let progress = (n as f64 + 0.2 * rng.f64()) / count as f64;
        let bytes = base + size * (level(progress, rng) + noise * normal(rng));
        readings.push((progress * seconds, bytes as u64));
    }
    // A third free everything as they end.
    if rng.u8(..3) == 0 {
        let (last, bytes) = readings[count];
        let steps = if count > 100 { rng.u64(1..=4) } else { 1 };
        let step = |n| (last + n as f64 * interval_seconds, bytes / steps * (steps - n));
        readings.extend((1..=steps).map(step));
    }
    let bytes_per_second = slope.map(|slope| slope * size / seconds);
    ShapeCase { shape, source, interval_seconds, readings, bytes_per_second }
}

/// From the share of the run that has passed to a level, on a scale where a leak gains about 1.
type ShapeFunction = Box<dyn FnMut(f64, &mut Rng) -> f64>;

/// A form, and its slope if it leaks.
fn form(shape: &str, rng: &mut Rng, count: usize, seconds: f64) -> (ShapeFunction, Option<f64>) {
    fn leak(
        slope: f64,
        level: impl FnMut(f64, &mut Rng) -> f64 + 'static,
    ) -> (ShapeFunction, Option<f64>) {
        (Box::new(level), Some(slope))
    }
    fn healthy(level: impl FnMut(f64, &mut Rng) -> f64 + 'static) -> (ShapeFunction, Option<f64>) {
        (Box::new(level), None)
    }
    let passed =
        |times: &[f64], progress: f64| times.iter().filter(|&&at| at <= progress).count() as f64;
    let (phase, tall, readings) = (rng.f64(), spread(rng, 0.5, 10.0), count as f64);
    let tooth = move |progress: f64, teeth: f64| (progress * teeth + phase).fract();
    let mut pick = |low, high| between(rng, low, high);
    match shape {
        "steady" => leak(1.0, |progress, _| progress),
        "after a warm-up" => {
            let end = pick(0.02, 0.3);
            leak(1.0, move |progress, _| progress + tall * (progress / end).min(1.0))
        }
        "late start" | "very late start" => {
            let share = if shape == "late start" { pick(0.25, 0.7) } else { pick(0.03, 0.15) };
            leak(1.0 / share, move |progress, _| (progress - 1.0 + share).max(0.0) / share)
        }
        "stair" => {
            let steps = spread(rng, 6.0, 60.0);
            leak(1.0, move |progress, _| (progress * steps + phase).floor() / steps)
        }
        "uneven stair" => {
            let steps = pick(8.0, 40.0).floor();
            let times: Vec<_> = (0..steps as u32).map(|n| (n as f64 + rng.f64()) / steps).collect();
            leak(1.0, move |progress, _| passed(&times, progress) / steps)
        }
        "under activations" | "activations" => {
            // A reading catches the bottom of the step in 5 to 30 cases of 100.
            let (bottom, height) = (pick(0.05, 0.3), pick(5.0, 100.0));
            let swing = move |rng: &mut Rng| height * (rng.f64() - bottom).max(0.0);
            match shape {
                "activations" => healthy(move |_, rng| swing(rng)),
                _ => leak(1.0, move |progress, rng| progress + swing(rng)),
            }
        }
        "under a sawtooth" => {
            let teeth = readings / pick(3.0, (readings / 20.0).min(20.0));
            leak(1.0, move |progress, _| progress + tall.min(2.0) * tooth(progress, teeth))
        }
        "under a slow sawtooth" => {
            let (teeth, height) = (pick(6.0, 15.0), pick(0.2, 2.0));
            leak(1.0, move |progress, _| progress + height * tooth(progress, teeth))
        }
        "with a step up" => {
            let at = pick(0.1, 0.9);
            leak(1.0, move |progress, _| progress + if progress > at { tall / 3.0 } else { 0.0 })
        }
        "with dips" => {
            let times = [pick(0.1, 0.5), pick(0.5, 0.85)];
            leak(1.0, move |progress, _| {
                progress - 0.5 * (passed(&times, progress) - passed(&times, progress - 0.01))
            })
        }
        "after an overshoot" => {
            let end = pick(0.02, 0.15);
            leak(1.0, move |progress, _| progress + if progress < end { tall } else { 0.0 })
        }
        "speeding up" => leak(1.25, |progress, _| 0.5 * progress + 0.6 * progress * progress),
        "in bursts" => {
            let bursts = pick(6.0, 20.0);
            let done = move |progress: f64| (progress * bursts + phase).floor();
            leak(1.0, move |progress, _| {
                (done(progress) + (3.0 * tooth(progress, bursts)).min(1.0)) / bursts
            })
        }
        "flat" => healthy(|_, _| 0.0),
        "warm-up" | "cache that fills" => {
            let end = if shape == "warm-up" { pick(0.02, 0.3) } else { pick(0.3, 0.7) };
            healthy(move |progress, _| (progress / end).min(1.0))
        }
        "cache that fills ever slower" => {
            let scale = pick(0.03, 0.3);
            healthy(move |progress, _| 1.0 - (-progress / scale).exp())
        }
        "logarithm" => {
            let scale = spread(rng, 50.0, 5000.0);
            healthy(move |progress, _| (progress * scale).ln_1p() / scale.ln_1p())
        }
        "one step" | "three steps" => {
            let steps = if shape == "one step" { 1 } else { 3 };
            let times: Vec<_> = (0..steps).map(|_| rng.f64()).collect();
            healthy(move |progress, _| passed(&times, progress) / steps as f64)
        }
        "high-water mark" => {
            let mut most = 0.0_f64;
            healthy(move |_, rng| {
                most = most.max(normal(rng) / 3.0);
                most
            })
        }
        "sawtooth" | "slow sawtooth" => {
            let teeth = if shape == "sawtooth" { pick(6.0, 60.0) } else { pick(1.5, 6.0) };
            // Teeth that are narrower than a few readings would alias into other shapes.
            healthy(move |progress, _| tooth(progress, teeth.min(readings / 3.0)))
        }
        "wave" => {
            let waves = pick(1.5, 12.0).min(readings / 3.0);
            healthy(move |progress, _| 0.5 * (TAU * tooth(progress, waves)).sin())
        }
        "wandering" => {
            let (memory, mut level) = ((-1.0 / (pick(0.005, 0.1) * readings)).exp(), normal(rng));
            healthy(move |_, rng| {
                level = memory * level + (1.0 - memory * memory).sqrt() * normal(rng);
                0.2 * level
            })
        }
        "recurring climb" => {
            // The run ends at the top of one.
            let (climbs, share) = (pick(3.0, 12.0), pick(0.05, 0.3));
            healthy(move |progress, _| {
                (1.0 - ((1.001 - progress) * climbs).fract() / share).max(0.0)
            })
        }
        "final checkpoint" => {
            let share = pick(0.01, 0.15).min(pick(10.0, 120.0) / seconds);
            healthy(move |progress, _| (progress - 1.0 + share).max(0.0) / share)
        }
        "shrinking" => healthy(|progress, _| 1.0 - progress),
        _ => unreachable!("{shape} is in neither list"),
    }
}
