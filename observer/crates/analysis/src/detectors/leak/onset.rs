//! When a rise began.
//!
//! [`rise::find`](super::rise::find) picks the cleanest stretch, which may be only the last part of a
//! leak: one step or one noisy moment is enough to cut it short. So the floor is followed back from
//! there, for as long as it mostly rose at a similar pace.

use std::ops::Range;

use super::rise::{FloorRise, seconds};
use crate::curve::Curve;

/// The past is looked at in windows of this part of the stretch, each of which showed a clear gain.
const WINDOW_PARTS: u64 = 5;
/// As a share of the rise's pace. A window below this was flat. One above it has a step or a warm-up
/// in it, and says nothing either way.
const SIMILAR: Range<f64> = 0.35..3.0;
/// The search ends once flat windows are this far ahead of rising ones...
const PATIENCE: i32 = 3;
/// ...or here, where the curve is kept too coarsely to show one.
const WINDOWS: u64 = 64;

/// The same rise, from its true start.
pub(super) fn traced_back(curve: &Curve, rise: FloorRise) -> FloorRise {
    let first_ns = curve.first_ns().unwrap_or(rise.since_ns);
    let window_ns = ((rise.until_ns - rise.since_ns) / WINDOW_PARTS).max(1);
    let floor = |from_ns: u64| curve.floor(from_ns, from_ns.saturating_add(window_ns)).unwrap_or(0);
    let (mut found, mut lead, mut to_ns) = (rise, 0, rise.since_ns);
    for _ in 0..WINDOWS {
        if to_ns <= first_ns || lead <= -PATIENCE {
            break;
        }
        let from_ns = to_ns.saturating_sub(window_ns).max(first_ns);
        let gain = floor(to_ns) as f64 - floor(from_ns) as f64;
        let pace = gain / seconds(to_ns - from_ns) / rise.bytes_per_second;
        // The first moments are too short to show a gain, and go with what follows them.
        let is_stub =
            to_ns - from_ns < window_ns / 2 && to_ns == found.since_ns && pace < SIMILAR.end;
        if SIMILAR.contains(&pace) || is_stub {
            lead += 1;
        } else if pace < SIMILAR.start {
            lead -= 1;
        }
        if lead > 0 {
            let from_bytes = floor(from_ns).min(found.from_bytes);
            (found, lead) = (FloorRise { since_ns: from_ns, from_bytes, ..rise }, 0);
        }
        to_ns = from_ns;
    }
    found
}
