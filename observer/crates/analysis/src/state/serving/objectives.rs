//! Whether one request keeps a service-level objective.

use observer_model::{Figure, Objective, Request};

use crate::summary::Percentiles;

/// Whether a request that succeeded keeps the objective by itself.
pub(super) fn is_kept_by(objective: &Objective, request: &Request) -> bool {
    let latency_ms = match objective.figure {
        // These are figures of a whole case.
        Figure::Failed | Figure::OutputTokensPerSecond => return true,
        Figure::Tpot | Figure::Itl if request.tokens_after_first() == 0 => return true,
        Figure::Ttft => request.ttft_ms(),
        Figure::Tpot => request.tpot_ms(),
        Figure::E2e => Some(request.e2e_ms()),
        Figure::Itl => {
            let gaps_ms = Vec::from_iter(request.gaps_us.iter().map(|&gap_us| f64::from(gap_us) / 1e3));
            Percentiles::of(&gaps_ms).zip(objective.percentile).map(|(gaps, at)| gaps.at(at))
        }
    };
    latency_ms.is_some_and(|ms| ms <= objective.limit)
}
