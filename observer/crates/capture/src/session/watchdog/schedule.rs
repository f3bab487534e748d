//! Limits how often stacks are read, since a server that idles between requests stalls all day.

use observer_analysis::HangState;
use observer_model::SECOND_NS;

/// How many snapshots may follow each other closely.
const BURST: u64 = 4;
/// After those, one in this long. At a second of CPU time each, that is 0.3% of a core at worst.
const PERIOD_NS: u64 = 300 * SECOND_NS;
/// A stall that was recorded gets another snapshot when it has lasted this many times as long.
const BACKOFF: u64 = 4;

#[derive(Default)]
pub(super) struct SnapshotSchedule {
    /// When each of two allowances is whole again. The second is for calls that are known not to
    /// have returned, so that an idle job cannot use it up.
    refilled_ns: [u64; 2],
    /// The start of the stall that had the latest snapshot, and when that stall may have another.
    latest: Option<(u64, u64)>,
}

impl SnapshotSchedule {
    pub fn allows(&self, hangs: &HangState, now_ns: u64) -> bool {
        let is_too_soon = |(since_ns, due_ns)| since_ns == hangs.progress_ns() && now_ns < due_ns;
        let refilled_ns = self.refilled_ns[usize::from(hangs.has_open_call())];
        !self.latest.is_some_and(is_too_soon) && refilled_ns < now_ns + (BURST - 1) * PERIOD_NS
    }

    pub fn note_snapshot(&mut self, hangs: &HangState, now_ns: u64) {
        let refilled_ns = &mut self.refilled_ns[usize::from(hangs.has_open_call())];
        *refilled_ns = now_ns.max(*refilled_ns) + PERIOD_NS;
        // Without probes, a job can go on and hang later with no sign of either.
        self.latest = Some((hangs.progress_ns(), now_ns + PERIOD_NS));
    }

    /// The snapshot has shown a stall that began at `since_ns`.
    pub fn note_stall(&mut self, since_ns: u64, now_ns: u64) {
        self.latest = Some((since_ns, since_ns + BACKOFF * now_ns.saturating_sub(since_ns)));
    }
}

#[cfg(test)]
mod tests {
    use observer_analysis::fixture::RecordStream;

    use super::*;

    #[test]
    fn a_server_that_idles_between_requests_gets_a_burst_of_snapshots_and_then_few() {
        let (mut schedule, mut stream) = (SnapshotSchedule::default(), RecordStream::new(true));
        let mut snapshots = 0;
        for request in 1..=180 {
            let analysis = stream.launches(1, request).wait_seconds(20).analysis();
            let hangs = analysis.hangs();
            if schedule.allows(hangs, stream.now_ns) {
                schedule.note_snapshot(hangs, stream.now_ns);
                assert!(!schedule.allows(hangs, stream.now_ns + SECOND_NS));
                snapshots += 1;
            }
        }
        assert_eq!(snapshots, BURST + 3600 * SECOND_NS / PERIOD_NS - 1);
    }
}
