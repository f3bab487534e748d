//! When to look for leaking sites in a process whose tensor calls are too many to watch all the time.

use observer_model::SECOND_NS;

use super::holdings::Catch;

/// In probe time. The first covers some 4,000 calls; the longest covers several steps of a large model.
const COST_NS: (f64, f64) = (6e6, 250e6);
/// A hunt that finds nothing may have been too short to hold a rare leak.
const AFTER_EMPTY: f64 = 1.25;
/// With nothing to follow up, the pause is this part of the time spent looking so far.
const PAUSE_PART: u64 = 4;
const MAX_PAUSE_NS: u64 = 300 * SECOND_NS;
/// Growth of the process's memory, as a share, that ends a pause.
const GROWTH: f64 = 0.01;

pub(super) struct Hunts {
    cost_ns: f64,
    began_ns: Option<u64>,
    resume_ns: u64,
    last_rose: bool,
    high_bytes: u64,
}

impl Default for Hunts {
    fn default() -> Self {
        Self { cost_ns: COST_NS.0, began_ns: None, resume_ns: 0, last_rose: false, high_bytes: 0 }
    }
}

impl Hunts {
    /// The probe time that the next hunt should have, if one is wanted.
    pub fn wanted(&self, now_ns: u64) -> Option<f64> {
        (now_ns >= self.resume_ns).then_some(self.cost_ns)
    }

    pub fn ended(&mut self, catch: Catch, now_ns: u64) {
        let factor = match catch {
            Catch { too_short: true, .. } => 2.0,
            Catch { any_rose: false, .. } => AFTER_EMPTY,
            _ => 1.0,
        };
        self.cost_ns = COST_NS.1.min(self.cost_ns * factor);
        let looked_ns = now_ns - *self.began_ns.get_or_insert(now_ns);
        let has_lead = std::mem::replace(&mut self.last_rose, catch.any_rose) || catch.any_rose;
        self.resume_ns =
            if has_lead { now_ns } else { now_ns + MAX_PAUSE_NS.min(looked_ns / PAUSE_PART) };
    }

    pub fn note_memory(&mut self, bytes: u64) {
        if bytes as f64 > self.high_bytes as f64 * (1.0 + GROWTH) {
            (self.high_bytes, self.resume_ns) = (bytes, 0);
        }
    }
}
