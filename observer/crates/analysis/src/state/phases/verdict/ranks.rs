//! One verdict for a phase of several ranks, from each rank's own.
//!
//! Ranks wait for each other, so one that is starved limits them all.

use super::gpu::GpuEvidence;
use super::{LimitVerdict, alone};
use crate::state::phases::rank_group::RankGroup;
use crate::state::phases::view::PhaseView;
use crate::summary::{Confidence, PhaseLimit};

/// A rank whose limit has a lower number holds up the ranks whose limits have a higher one.
fn precedence(limit: PhaseLimit) -> u8 {
    match limit {
        PhaseLimit::Ram => 0,
        PhaseLimit::Disk(_) => 1,
        PhaseLimit::Contention => 2,
        PhaseLimit::Throttled => 3,
        PhaseLimit::Imbalance => 4,
        PhaseLimit::OneThread | PhaseLimit::ManyThreads => 5,
        PhaseLimit::HostWait => 6,
        PhaseLimit::Gpu => 7,
        PhaseLimit::Idle => 8,
        PhaseLimit::TooShort | PhaseLimit::Unknown => 9,
    }
}

pub(super) fn combine(job: PhaseView, ranks: &[PhaseView]) -> LimitVerdict {
    let each: Vec<_> = ranks.iter().map(|&rank| (rank.rank.unwrap_or(0), alone(rank))).collect();
    let agreeing = |limit| each.iter().filter(|ranked| ranked.1.limit == limit).count();
    let order = |ranked: &&(u32, LimitVerdict)| {
        (precedence(ranked.1.limit), std::cmp::Reverse(agreeing(ranked.1.limit)))
    };
    let Some((rank, verdict)) = each.iter().min_by_key(order).cloned() else { return alone(job) };
    if verdict.limit == PhaseLimit::TooShort {
        return verdict;
    }
    let gpus = GpuEvidence::of(job);
    let is_starved = precedence(verdict.limit) <= precedence(PhaseLimit::Throttled);
    let together = gpus.imbalance().or_else(|| gpus.full()).filter(|_| !is_starved);
    let launcher = || {
        Some(alone(job.of_group(RankGroup::UNRANKED)))
            .filter(|verdict| verdict.limit != PhaseLimit::Idle)
    };
    let outside = || launcher().filter(|_| verdict.limit == PhaseLimit::Idle);
    let outside = || {
        outside().map(|verdict| verdict.but(Confidence::Medium, "The ranks themselves were idle."))
    };
    together.or_else(outside).unwrap_or_else(|| {
        let (count, all) = (agreeing(verdict.limit), each.len());
        let (who, confidence) = match count {
            1 => (format!("Only rank {rank} of {all}"), Confidence::Medium),
            _ if count < all => {
                (format!("{count} of {all} ranks, such as rank {rank}"), Confidence::Medium)
            }
            _ => (format!("All {all} ranks, such as rank {rank}"), Confidence::High),
        };
        LimitVerdict { why: format!("{who}. {}", verdict.why), ..verdict.at_most(confidence) }
    })
}
