//! What went wrong with an inference server under load: `server_failure`, `cut_short`, `slo`,
//! `failed_requests`, `kv_cache_full`, `kv_cache_unused`, `late_load` and `bend`.

use observer_model::units::{bytes, count, milliseconds, number, percent};
use observer_model::{Failure, FailureKind, LatencyMetric, Objective, RequestOutcome};

use super::input::DetectorInput;
use crate::numbers::share;
use crate::state::serving::bend::FULL_CACHE;
use crate::summary::{
    Bend, CaseSummary, Confidence, Finding, FindingKind, ServingSummary, Severity,
};

/// Below this at the heaviest load, most of the cache's memory would serve better elsewhere.
const UNUSED_CACHE: f64 = 0.25;
/// Twice what the benchmark allows at 1,000 streams.
const LATE_MS: f64 = 10.0;
/// Lateness matters only beside the latency that it is part of.
const LATE_SHARE: f64 = 0.05;

pub(super) fn detect(&DetectorInput { summary, .. }: &DetectorInput) -> Vec<Finding> {
    let (Some(serving), Some(cases)) = (&summary.serving, &summary.cases) else {
        return Vec::new();
    };
    let objectives = serving.setup.objectives.iter().map(|objective| missed(objective, cases));
    let bends = serving.bends.iter().map(|point| bend(point, cases));
    let others = [failed_requests(cases), cache(serving, cases), late(cases)];
    let failure = serving.setup.failure.as_ref().map(|cause| failure(cause, cases));
    [failure].into_iter().chain(objectives).chain(others).chain(bends).flatten().collect()
}

fn about(case: &CaseSummary, kind: FindingKind, severity: Severity, title: String) -> Finding {
    Finding::new(kind, severity, Confidence::High, title)
        .evidence("case", (case.start_ns, case.end_ns), format!("the case {}", case.name))
        .metric("concurrency", case.concurrency)
}

fn failure(Failure { kind, at_ns, detail }: &Failure, cases: &[CaseSummary]) -> Finding {
    let (title, next_step) = match kind {
        FailureKind::NotReady => {
            ("the server never got ready", "Check its output, --url and --ready-timeout.")
        }
        FailureKind::Died => {
            ("the server died", "Read the end of its output, and any finding on memory.")
        }
        FailureKind::Stalled => (
            "the server stopped answering",
            "Raise --timeout if it is only slow, or look at it with `diagnose`.",
        ),
        FailureKind::CacheNotReset => {
            ("the prefix cache could not be reset", "Check --reset-url, which is sent a POST.")
        }
        FailureKind::Interrupted => ("the load was cut short", ""),
    };
    let is_ours = *kind == FailureKind::Interrupted;
    let (kind, severity) = if is_ours {
        (FindingKind::CutShort, Severity::Info)
    } else {
        (FindingKind::ServerFailure, Severity::Critical)
    };
    let kept: u64 = cases.iter().map(|case| case.requests - case.failed).sum();
    let during = cases.last().map(|case| {
        format!(
            "The last case was {}, and the figures are of the {} that finished.",
            case.name,
            count(kept, "request")
        )
    });
    Finding::new(kind, severity, Confidence::High, title)
        .say(format!("The load ended because {detail}."))
        .say(during.unwrap_or_default())
        .next_step(next_step)
        .evidence("serving", (*at_ns, *at_ns), title)
}

fn failed_requests(cases: &[CaseSummary]) -> Option<Finding> {
    let failures = |case: &CaseSummary| case.failed - case.outcomes[&RequestOutcome::Cancelled];
    let worst = cases.iter().filter(|case| failures(case) > 0).max_by_key(|case| failures(case))?;
    let (failed, all) =
        cases.iter().fold((0, 0), |sum, case| (sum.0 + failures(case), sum.1 + case.requests));
    let problems =
        worst.problems.iter().map(|(problem, &n)| format!("{} with \"{problem}\"", number(n)));
    let title = format!("{} of {} failed", number(failed), count(all, "request"));
    let finding = about(worst, FindingKind::FailedRequests, Severity::Warning, title)
        .say(format!("Most were in {}: {}.", worst.name, Vec::from_iter(problems).join(", ")))
        .say("The latencies that are shown are of the others alone.")
        .next_step("The server's own words were shown during the run. Lower the load or the lengths, or raise --timeout.")
        .metric("failed", failed);
    Some(finding)
}

/// A case that lacks the figure has not shown that it keeps the limit.
fn missed(objective: &Objective, cases: &[CaseSummary]) -> Option<Finding> {
    let Objective { figure, percentile, limit } = *objective;
    let value = |case: &CaseSummary| measured(objective, case);
    let is_least = figure == LatencyMetric::OutputTokensPerSecond;
    let keeps = |value| if is_least { value >= limit } else { value <= limit };
    let words = |value: f64| match figure {
        LatencyMetric::Failed => percent(value),
        LatencyMetric::OutputTokensPerSecond => format!("{value:.1}"),
        _ => milliseconds(value),
    };
    let missing: Vec<_> = cases.iter().filter(|case| !value(case).is_some_and(keeps)).collect();
    let name = <&str>::from(figure).to_owned()
        + &percentile.map(|percentile| format!("_p{percentile}")).unwrap_or_default();
    let title = format!(
        "{name} misses its limit of {} in {} of {}",
        words(limit),
        missing.len(),
        count(cases.len() as u64, "case")
    );
    let each = missing.iter().map(|case| match value(case) {
        Some(f64::INFINITY) => format!(
            "not reached in {}, where {} of {} failed",
            case.name,
            number(case.failed),
            count(case.requests, "request")
        ),
        value => format!("{} in {}", value.map_or("unknown".into(), words), case.name),
    });
    let counts_failures = percentile.is_some() && missing.iter().any(|case| case.failed > 0);
    let finding = about(missing.first()?, FindingKind::Slo, Severity::Warning, title)
        .say(format!("It is {}.", Vec::from_iter(each).join("; ")))
        .say(if counts_failures {
            "A request that failed counts as slower than any limit."
        } else {
            ""
        })
        .next_step("Stay at a load that keeps the limit, or give the server more capacity.")
        .metric("limit", limit)
        .metric("value", value(missing[0]).filter(|value| value.is_finite()))
        .metric("attainment", missing[0].attainment);
    Some(finding)
}

fn cache(serving: &ServingSummary, cases: &[CaseSummary]) -> Option<Finding> {
    let shares = cases.iter().filter_map(|case| Some((case, case.engine?.peak_cache_share?)));
    let (fullest, share) = shares.max_by(|a, b| a.1.total_cmp(&b.1))?;
    let size =
        serving.setup.memory_bytes.get("kv_cache").map(|&size| format!(" of its {}", bytes(size)));
    let finding = if share >= FULL_CACHE {
        about(fullest, FindingKind::KvCacheFull, Severity::Warning, "the KV cache is full".into())
            .next_step("Give the cache more memory, quantise it, or admit fewer requests at once.")
    } else if share < UNUSED_CACHE && serving.setup.failure.is_none() {
        about(
            fullest,
            FindingKind::KvCacheUnused,
            Severity::Info,
            "the KV cache is mostly unused".into(),
        )
        .next_step("If this is the heaviest load that it will see, give the engine less memory.")
    } else {
        return None;
    };
    let sentence = format!(
        "At most {}{} was in use, in {}.",
        percent(share),
        size.unwrap_or_default(),
        fullest.name
    );
    Some(finding.say(sentence).metric("cache_share", share))
}

fn late(cases: &[CaseSummary]) -> Option<Finding> {
    cases.iter().find_map(|case| {
        let (late_ms, latency) = (case.send_lateness_ms?.p99, case.ttft_ms.or(case.e2e_ms)?);
        let finding = about(
            case,
            FindingKind::LateLoad,
            Severity::Info,
            "requests were sent late".into(),
        )
        .say(format!(
            "In {}, one in 100 left {} or more after it was due, and its latency includes that.",
            case.name,
            milliseconds(late_ms)
        ))
        .next_step("Send the load from a machine with a free core.")
        .metric("lateness_ms", late_ms);
        (late_ms > LATE_MS.max(LATE_SHARE * latency.p99)).then_some(finding)
    })
}

fn bend(bend: &Bend, cases: &[CaseSummary]) -> Option<Finding> {
    let [before, after] =
        [&bend.before, &bend.after].map(|name| cases.iter().find(|case| case.name == *name));
    let title = format!("past {}, more load mostly adds latency", before?.load_in_words());
    let remedy = match bend.cause {
        "kv_cache" => "give the KV cache more memory",
        "queue" => "let the engine run more requests at once",
        _ => "add a replica",
    };
    let finding = about(after?, FindingKind::Bend, Severity::Info, title).say(&bend.why);
    let finding = Finding { confidence: Confidence::Medium, ..finding };
    Some(finding.next_step(format!("Stay at {}, or {remedy}.", before?.load_in_words())))
}

/// The figure that the objective limits. A latency is infinite where its percentile falls among the
/// requests that failed.
fn measured(objective: &Objective, case: &CaseSummary) -> Option<f64> {
    let latencies = &case.of_all_requests;
    let spread = match objective.figure {
        LatencyMetric::Failed => return share(case.failed, case.requests),
        LatencyMetric::OutputTokensPerSecond => return case.output_tokens_per_second,
        LatencyMetric::Ttft => latencies.ttft_ms,
        LatencyMetric::Tpot => latencies.tpot_ms,
        LatencyMetric::Itl => latencies.itl_ms,
        LatencyMetric::E2e => latencies.e2e_ms,
    };
    Some(spread?.at(objective.percentile?))
}
