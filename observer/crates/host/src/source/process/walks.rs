//! When to walk the page tables of a job's processes, to learn which pages they share.
//!
//! Reading `smaps_rollup` costs about 10 ms for each GiB, and holds up the process's `mmap` calls
//! meanwhile. So a job is walked only if its total is uncertain, seldom, and a little at each poll.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use super::sharing;
use super::sharing::{MemorySharer, PageWalk, ProcessPages};
use crate::source::pace;

/// A job is walked only if its total may be too low by this many bytes, and by one part in this
/// many.
const MIN_UNCERTAIN_BYTES: u64 = 16 << 20;
const UNCERTAINTY_PARTS: u64 = 50;
/// Rounds are this many times their CPU time apart: the first while they find a change, and
/// doubling up to the second while they find none.
const REST_FACTORS: (u32, u32) = (100, 800);
/// When the uncertainty has moved by one part in this many of the total, workers have come or gone.
const LARGE_CHANGE_PARTS: u64 = 8;
/// A poll starts no further walk after this much.
const TIME_PER_POLL: Duration = Duration::from_millis(100);
/// A process that drives a GPU may be held up for some tens of milliseconds...
const MAX_BYTES: u64 = 4 << 30;
/// ...and a forked worker, which has batches queued, for under a second.
const MAX_FORKED_BYTES: u64 = 64 << 30;

/// One of the job's processes.
#[derive(Clone, Copy)]
pub(super) struct WalkCandidate {
    pub serial: u64,
    pub is_forked: bool,
    /// It may be a child of `vfork`, whose page tables are its parent's and would count twice.
    pub is_just_forked: bool,
    pub faults: u64,
}

#[derive(Default)]
pub(super) struct WalkSchedule {
    round: Option<WalkRound>,
    last: Option<FinishedRound>,
    has_waited: bool,
}

#[derive(Default)]
struct WalkRound {
    /// By serial. A process that comes later is left out, since the others' parts ignore it.
    waiting: Vec<u64>,
    walks: BTreeMap<u64, PageWalk>,
    cost: Duration,
}

#[derive(Clone, Copy)]
struct FinishedRound {
    at: Instant,
    cost: Duration,
    rest_factor: u32,
    uncertain_bytes: u64,
    /// The job's faults at the time. Without a fault or an exit, no page changes its owner.
    faults: u64,
}

impl WalkSchedule {
    /// Goes on with a round, or starts one that is due. `jobs` share the CPU time that walks may take.
    pub fn advance(
        &mut self,
        (now, jobs): (Instant, u32),
        candidates: &[WalkCandidate],
        members: &mut [MemorySharer],
        mut walk: impl FnMut(usize) -> Option<PageWalk>,
    ) {
        let faults = candidates.iter().fold(0, |sum, candidate| candidate.faults.wrapping_add(sum));
        let (total_bytes, uncertain_bytes) = total_and_uncertainty(members);
        let is_uncertain =
            uncertain_bytes >= MIN_UNCERTAIN_BYTES.max(total_bytes / UNCERTAINTY_PARTS);
        let is_due = |last: FinishedRound| {
            let is_large_change =
                uncertain_bytes.abs_diff(last.uncertain_bytes) > total_bytes / LARGE_CHANGE_PARTS;
            let factor = if is_large_change { REST_FACTORS.0 } else { last.rest_factor };
            faults != last.faults && now - last.at >= last.cost * factor.saturating_mul(jobs)
        };
        if self.round.is_none() && is_uncertain && self.last.is_none_or(is_due) {
            // Workers that have just started are worth a second's wait, but there may always be some.
            if candidates.iter().any(|candidate| candidate.is_just_forked)
                && !mem::replace(&mut self.has_waited, true)
            {
                return;
            }
            let is_ready = |(candidate, member): &(&WalkCandidate, &MemorySharer)| {
                let limit = if candidate.is_forked { MAX_FORKED_BYTES } else { MAX_BYTES };
                !candidate.is_just_forked && member.held.resident() <= limit
            };
            let ready = candidates.iter().zip(&*members).filter(is_ready);
            let waiting = ready.map(|pair| pair.0.serial).collect();
            (self.round, self.has_waited) =
                (Some(WalkRound { waiting, ..WalkRound::default() }), false);
        }
        let Some(round) = &mut self.round else { return };

        let limit = round.cost + TIME_PER_POLL / jobs;
        while round.cost < limit
            && let Some(serial) = round.waiting.pop()
        {
            let at = candidates.iter().position(|candidate| candidate.serial == serial);
            let (found, cost) = pace::cpu_time_of(|| walk(at?));
            round.walks.extend(found.map(|found| (serial, found)));
            round.cost += cost;
        }
        let Some(WalkRound { walks, cost, .. }) =
            self.round.take_if(|round| round.waiting.is_empty())
        else {
            return;
        };
        let walks = Vec::from_iter(
            candidates.iter().map(|candidate| walks.get(&candidate.serial).copied()),
        );
        sharing::correct(members, &walks);
        let (corrected_bytes, uncertain_bytes) = total_and_uncertainty(members);
        let has_moved = corrected_bytes.abs_diff(total_bytes) > total_bytes / UNCERTAINTY_PARTS;
        let rest_factor = match self.last {
            Some(last) if !has_moved => REST_FACTORS.1.min(2 * last.rest_factor),
            _ => REST_FACTORS.0,
        };
        self.last = Some(FinishedRound { at: now, cost, rest_factor, uncertain_bytes, faults });
    }
}

/// The job's total, and how much more it would be if no page were shared.
fn total_and_uncertainty(members: &[MemorySharer]) -> (u64, u64) {
    let held = members.iter().map(|member| member.held.resident()).fold(0, u64::saturating_add);
    let counted = sharing::counted(members).into_iter().map(ProcessPages::resident);
    let total = counted.fold(0, u64::saturating_add);
    (total, held - total)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const COST: Duration = Duration::from_millis(5);

    /// How often each of a parent and its children is walked in a minute, in which they keep faulting.
    fn walked<const N: usize>(held_bytes: [u64; N], is_forked: bool) -> [u32; N] {
        let held =
            held_bytes.map(|bytes| ProcessPages { private: [bytes, 0], mapped: [1 << 20, 0] });
        let parent = MemorySharer::unforked(0, held[0]);
        let mut members: [_; N] = std::array::from_fn(|at| match at > 0 && is_forked {
            true => MemorySharer::child_of(&parent, held[at], 0),
            false => MemorySharer::unforked(at as u64, held[at]),
        });
        let (mut schedule, mut counts, start) = (WalkSchedule::default(), [0; N], Instant::now());
        for second in 0..60 {
            let candidates: [_; N] = std::array::from_fn(|at| WalkCandidate {
                serial: at as u64,
                is_forked: at > 0 && is_forked,
                is_just_forked: second == 0,
                faults: second,
            });
            let now = start + Duration::from_secs(second);
            schedule.advance((now, 1), &candidates, &mut members, |at| {
                counts[at] += 1;
                let mut spent = Duration::ZERO;
                while spent < COST {
                    spent += pace::cpu_time_of(|| ()).1;
                }
                Some(PageWalk { private_of_others: [held_bytes[at] / 2, 0], ..PageWalk::default() })
            });
        }
        counts
    }

    #[test]
    fn a_job_that_can_share_little_is_never_walked() {
        assert_eq!(walked([GIB], true), [0]);
        assert_eq!(walked([1 << 20, GIB, GIB], false), [0; 3]);
    }

    #[test]
    fn walks_that_find_no_change_grow_rare_and_spare_a_large_parent() {
        let [parent, child] = walked([GIB; 2], true);
        assert!((1..=11).contains(&parent) && child == parent, "{parent} and {child}");
        assert!(matches!(walked([20 * GIB; 2], true), [0, (1..)]));
    }
}
