//! The cases of a run under load, as the tables that the summary and the report share.

use observer_analysis::summary::{CaseSummary, Percentiles, ServingSummary};
use observer_model::units::{bytes, duration, milliseconds, percent};
use serde_json::json;

use super::table::Table;

/// Labelled lists of facts about the server and the workload.
pub(super) fn setup(
    ServingSummary { setup, warm_up_requests, .. }: &ServingSummary,
) -> [(&'static str, Vec<String>); 3] {
    let ready = setup.load_ns.map(|it| format!("ready after {}", duration(it)));
    let model = setup.model.as_ref().map(|it| format!("model {it}"));
    let parts = setup
        .memory_bytes
        .iter()
        .map(|(part, &size)| format!("{} {}", part.replace("kv_", "KV "), bytes(size)));
    let workload = &setup.workload;
    let load = vec![
        format!("{} arrivals", workload.arrival),
        format!("{} prompts", workload.prompts),
        format!("{warm_up_requests} to warm up"),
        format!("seed {}", workload.seed),
        format!("digest {:.12}", workload.digest),
    ];
    let server = [setup.engine.clone(), setup.url.clone(), model, ready];
    [
        ("Server", server.into_iter().flatten().collect()),
        ("Engine memory", parts.collect()),
        ("Load", load),
    ]
}

/// What the client saw.
pub(super) fn latencies(cases: &[CaseSummary]) -> Table {
    let mut table = Table::new(&[
        "case",
        "ok",
        "failed",
        "in SLO",
        "out tok/s",
        "TTFT p50",
        "TTFT p99",
        "TPOT p50",
        "ITL p99",
        "e2e p50",
    ]);
    let at =
        |spread: Option<Percentiles>, percentile| spread.map(|it| milliseconds(it.at(percentile)));
    for it in cases {
        table.push(json!([
            it.name,
            it.requests - it.failed,
            it.failed,
            it.attainment.map(percent),
            rate(it.output_tokens_per_second, it.output_tokens_source),
            at(it.ttft_ms, 50),
            at(it.ttft_ms, 99),
            at(it.tpot_ms, 50),
            at(it.itl_ms, 99),
            at(it.e2e_ms, 50),
        ]));
    }
    table
}

/// What the server did meanwhile.
pub(super) fn work(cases: &[CaseSummary]) -> Table {
    let mut table = Table::new(&[
        "case",
        "in tok/s",
        "prefill/s",
        "decode/s",
        "cached",
        "queue",
        "KV",
        "limit",
    ]);
    for it in cases {
        let engine = it.engine.unwrap_or_default();
        let cached = it
            .cached_tokens
            .filter(|_| it.input_tokens > 0)
            .map(|cached| cached as f64 / it.input_tokens as f64);
        table.push(json!([
            it.name,
            rate(it.input_tokens_per_second, it.input_tokens_source),
            rate(it.server_prefill_tokens_per_second, Some("server")),
            rate(it.decode_tokens_per_second, it.output_tokens_source),
            engine.prefix_hit_share.or(cached).map(percent),
            engine.mean_waiting.map(|it| format!("{it:.1}")),
            engine.peak_cache_share.map(percent),
            it.limit,
        ]));
    }
    table
}

pub(super) fn notes(cases: &[CaseSummary]) -> Vec<&'static str> {
    let sources = cases.iter().flat_map(|it| [it.input_tokens_source, it.output_tokens_source]);
    let notes = [
        (true, "TTFT is the time to the first token, TPOT per later token, and ITL between tokens"),
        (true, "prefill/s and decode/s are tokens a second within one request"),
        (
            sources.flatten().any(|it| it != "server"),
            "~ marks our estimate, where the server gave no token count",
        ),
        (
            cases.iter().all(|it| it.engine.is_none()),
            "for its queue and cache, turn on the server's metrics, as with --metrics",
        ),
    ];
    notes.into_iter().filter(|it| it.0 && !cases.is_empty()).map(|it| it.1).collect()
}

fn rate(per_second: Option<f64>, source: Option<&str>) -> Option<String> {
    Some(format!("{}{:.1}", if source? == "server" { "" } else { "~" }, per_second?))
}
