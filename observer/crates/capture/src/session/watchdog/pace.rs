//! How often stacks are read. A server that idles between requests stalls all day.

use observer_analysis::hang::HangState;
use observer_model::SECOND_NS;

/// Looks that may follow each other closely.
const BURST: u64 = 4;
/// After those, one in this long. At a second of CPU time each, that is 0.3% of a core at worst.
const PERIOD_NS: u64 = 300 * SECOND_NS;
/// A stall that was recorded is looked at again when it has lasted this many times as long.
const AGAIN: u64 = 4;

#[derive(Default)]
pub(super) struct Pace {
    /// When all looks so far are paid for: those at any stall, and those at a call that is known not
    /// to have returned, which idleness cannot use up.
    paid_ns: [u64; 2],
    /// The start of the stall that was looked at last, and when it is due again.
    seen: Option<(u64, u64)>,
}

impl Pace {
    pub fn allows(&self, hangs: &HangState, now_ns: u64) -> bool {
        let is_seen = |(since_ns, due_ns)| since_ns == hangs.progress_ns() && now_ns < due_ns;
        !self.seen.is_some_and(is_seen)
            && self.paid_ns[usize::from(hangs.has_open_call())] < now_ns + (BURST - 1) * PERIOD_NS
    }

    pub fn note_look(&mut self, hangs: &HangState, now_ns: u64) {
        let paid_ns = &mut self.paid_ns[usize::from(hangs.has_open_call())];
        *paid_ns = now_ns.max(*paid_ns) + PERIOD_NS;
        // Without probes, a job can go on and hang later with no sign of either.
        self.seen = Some((hangs.progress_ns(), now_ns + PERIOD_NS));
    }

    pub fn look_again(&mut self, since_ns: u64, now_ns: u64) {
        self.seen = Some((since_ns, since_ns + AGAIN * now_ns.saturating_sub(since_ns)));
    }
}

#[cfg(test)]
mod tests {
    use observer_analysis::fixture::Stream;

    use super::*;

    #[test]
    fn a_server_that_idles_between_requests_gets_a_burst_of_looks_and_then_few() {
        let (mut pace, mut stream, mut looks) = (Pace::default(), Stream::new(true), 0);
        for request in 1..=180 {
            let hangs = stream.launches(1, request).wait_seconds(20).analysis().hangs;
            if pace.allows(&hangs, stream.now_ns) {
                pace.note_look(&hangs, stream.now_ns);
                assert!(!pace.allows(&hangs, stream.now_ns + SECOND_NS));
                looks += 1;
            }
        }
        assert_eq!(looks, BURST + 3600 * SECOND_NS / PERIOD_NS - 1);
    }
}
