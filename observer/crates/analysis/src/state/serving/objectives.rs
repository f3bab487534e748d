//! Whether one request keeps a service-level objective.

use observer_model::{LatencyMetric, Objective, Request};

use crate::summary::Percentiles;

/// Whether a request that succeeded keeps the objective by itself.
pub(super) fn is_kept_by(objective: &Objective, request: &Request) -> bool {
    let latency_ms = match objective.figure {
        // These are figures of a whole case.
        LatencyMetric::Failed | LatencyMetric::OutputTokensPerSecond => return true,
        LatencyMetric::Tpot | LatencyMetric::Itl if request.tokens_after_first() == 0 => {
            return true;
        }
        LatencyMetric::Ttft => request.ttft_ms(),
        LatencyMetric::Tpot => request.tpot_ms(),
        LatencyMetric::E2e => Some(request.e2e_ms()),
        LatencyMetric::Itl => {
            let gaps_ms =
                Vec::from_iter(request.gaps_us.iter().map(|&gap_us| f64::from(gap_us) / 1e3));
            Percentiles::of(&gaps_ms).zip(objective.percentile).map(|(gaps, at)| gaps.at(at))
        }
    };
    latency_ms.is_some_and(|ms| ms <= objective.limit)
}
