//! One verdict for a phase of several ranks, from each rank's own.
//!
//! Ranks wait for each other, so one that is starved limits them all.

use super::{GpuUse, Limit, Verdict, alone};
use crate::Confidence;
use crate::phases::view::View;
use crate::phases::world::Lane;

/// A rank with a lower one holds up those with a higher.
fn precedence(limit: Limit) -> u8 {
    match limit {
        Limit::Ram => 0,
        Limit::Disk(_) => 1,
        Limit::Contention => 2,
        Limit::Throttled => 3,
        Limit::Imbalance => 4,
        Limit::OneThread | Limit::ManyThreads => 5,
        Limit::HostWait => 6,
        Limit::Gpu => 7,
        Limit::Idle => 8,
        Limit::TooShort | Limit::Unknown => 9,
    }
}

pub(super) fn combine(job: View, ranks: &[View]) -> Verdict {
    let each: Vec<_> = ranks.iter().map(|&rank| (rank.rank.unwrap_or(0), alone(rank))).collect();
    let agreeing = |limit| each.iter().filter(|it| it.1.limit == limit).count();
    let order =
        |it: &&(u32, Verdict)| (precedence(it.1.limit), std::cmp::Reverse(agreeing(it.1.limit)));
    let Some((rank, verdict)) = each.iter().min_by_key(order).cloned() else { return alone(job) };
    if verdict.limit == Limit::TooShort {
        return verdict;
    }
    let gpus = GpuUse::of(job);
    let is_starved = precedence(verdict.limit) <= precedence(Limit::Throttled);
    let together = gpus.imbalance().or_else(|| gpus.full()).filter(|_| !is_starved);
    let launcher = || Some(alone(job.of_lane(Lane::UNRANKED))).filter(|it| it.limit != Limit::Idle);
    let outside = || launcher().filter(|_| verdict.limit == Limit::Idle);
    let outside =
        || outside().map(|it| it.but(Confidence::Medium, "The ranks themselves were idle."));
    together.or_else(outside).unwrap_or_else(|| {
        let (count, all) = (agreeing(verdict.limit), each.len());
        let (who, confidence) = match count {
            1 => (format!("Only rank {rank} of {all}"), Confidence::Medium),
            _ if count < all => {
                (format!("{count} of {all} ranks, such as rank {rank}"), Confidence::Medium)
            }
            _ => (format!("All {all} ranks, such as rank {rank}"), Confidence::High),
        };
        Verdict { why: format!("{who}. {}", verdict.why), ..verdict.at_most(confidence) }
    })
}
