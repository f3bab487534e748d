//! The options that say what load to send.

use std::time::Duration;

use observer_host::target::Caller;
use observer_load::{Address, ApiKey, Arrival, LoadPlan, Matrix, Prompts};
use observer_model::{LatencyMetric, Objective, Serving};

use super::{Error, usage, values};

const OBJECTIVES: &str = "expected ttft, tpot, itl or e2e with _p50, _p95 or _p99, as in \
                          ttft_p95=200ms; or failed=1%; or output_tokens_per_second=100";

#[derive(Clone, clap::Args)]
#[group(id = "traffic")]
#[command(next_help_heading = "Load")]
pub(super) struct Arguments {
    /// The server, such as http://localhost:8000 [default: the port that the command opens]
    #[arg(long)]
    pub url: Option<String>,
    /// [default: the first that the server lists]
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    model: Option<String>,
    /// Never stored [default: OPENAI_API_KEY, for loopback and the origin of OPENAI_BASE_URL]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// Clients, a case for each. In an open loop, the most requests in flight [default: 1,4,8]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = values::whole)]
    concurrency: Vec<u32>,
    /// For each case [default: 4 for each client and at least 16; in an open loop 64]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    requests: Option<u32>,
    /// The length of a prompt, a case for each
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "128", value_parser = values::whole)]
    input_tokens: Vec<u32>,
    /// The length of an answer, a case for each
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "64", value_parser = values::whole)]
    max_tokens: Vec<u32>,
    /// closed, fixed:RATE, poisson:RATE, burst:COUNT/TIME or trace:FILE. RATE may be a list
    #[arg(long, value_name = "HOW", default_value = "closed")]
    arrival: String,
    /// unique, repeated, shared-prefix[:SHARE], mix, or a JSONL file
    #[arg(long, value_name = "KIND|FILE", default_value = "unique")]
    prompts: String,
    /// Decides the arrivals. Prompts have other words in each run
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Ask for whole answers. There is then no time to the first token
    #[arg(long)]
    no_stream: bool,
    /// Requests that come first, and are left out of the figures
    #[arg(long, alias = "warmup", value_name = "N", default_value = "2")]
    warm_up: u32,
    /// Give up on a request that gets no token for this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = values::duration)]
    timeout: Duration,
    /// POST here before each case, such as /reset_prefix_cache
    #[arg(long, value_name = "URL|PATH")]
    reset_url: Option<String>,
    /// Exit with 4 unless each case keeps it, such as ttft_p95=200ms or failed=1%. May repeat
    #[arg(long, value_name = "FIGURE=LIMIT", value_delimiter = ',', value_parser = objective)]
    slo: Vec<Objective>,
}

impl Arguments {
    /// With the first record of what it is.
    pub fn plan(self) -> Result<(LoadPlan, Serving), Error> {
        let arrival = match Arrival::parse(&self.arrival) {
            Err(why) if Arrival::file(&self.arrival).is_none() => {
                usage(&format!("--arrival: {why}"))
            }
            arrival => arrival.map_err(Error::Input)?,
        };
        let matrix = Matrix {
            concurrency: self.concurrency,
            input_lengths: self.input_tokens,
            max_tokens: self.max_tokens,
            requests: self.requests,
            warm_up: self.warm_up,
            arrival,
            prompts: Prompts::parse(&self.prompts).map_err(Error::Input)?,
            stream: !self.no_stream,
            seed: self.seed,
        };
        matrix.check().unwrap_or_else(|why| usage(&why));
        let needs_stream = |objective: &Objective| {
            [LatencyMetric::Ttft, LatencyMetric::Tpot, LatencyMetric::Itl]
                .contains(&objective.figure)
        };
        if self.no_stream && self.slo.iter().any(needs_stream) {
            usage("with --no-stream, e2e is the only latency that --slo can hold");
        }
        let plan = LoadPlan {
            address: self.url.map(|url| Address::parse(&url).unwrap_or_else(|why| usage(&why))),
            api_key: ApiKey::find(self.api_key, |name| Caller::get().variable(name)),
            model: self.model,
            engine: None,
            ready_timeout: None,
            timeout: self.timeout,
            reset_url: self.reset_url.map(|url| match url.split('/').next() {
                Some(host) if host.contains(':') && !url.contains("://") => format!("http://{url}"),
                _ => url,
            }),
            matrix,
        };
        let serving =
            Serving { workload: plan.workload(), objectives: self.slo, ..Serving::default() };
        Ok((plan, serving))
    }
}

fn objective(text: &str) -> Result<Objective, String> {
    let text = text.trim().to_ascii_lowercase();
    let (name, limit) = text.split_once('=').ok_or(OBJECTIVES)?;
    let (name, limit) = (name.trim().replace(['-', '.'], "_"), limit.trim());
    let percentile =
        [50, 95, 99].into_iter().find(|percentile| name.ends_with(&format!("_p{percentile}")));
    let figure = name[..name.len() - percentile.map_or(0, |_| "_p50".len())].parse();
    let figure: LatencyMetric = figure.map_err(|_| OBJECTIVES)?;
    let number =
        |text: &str| text.trim().parse().ok().filter(|number: &f64| (0.0..1e12).contains(number));
    let limit = match (figure, percentile) {
        (LatencyMetric::Failed, None) if limit == "0" => Some(0.0),
        (LatencyMetric::Failed, None) => {
            limit.strip_suffix('%').and_then(number).map(|percent| percent / 100.0)
        }
        (LatencyMetric::OutputTokensPerSecond, None) => number(limit),
        (LatencyMetric::Failed | LatencyMetric::OutputTokensPerSecond, Some(_)) | (_, None) => None,
        // A bare number could be seconds or milliseconds.
        _ => humantime::parse_duration(limit).ok().map(|duration| duration.as_secs_f64() * 1e3),
    };
    Ok(Objective { figure, percentile, limit: limit.ok_or(OBJECTIVES)? })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_objective_needs_its_percentile_and_its_unit() {
        let expected =
            Objective { figure: LatencyMetric::Ttft, percentile: Some(95), limit: 1500.0 };
        assert_eq!(objective(" TTFT-p95 = 1.5s"), Ok(expected));
        assert_eq!(objective("failed=2%").unwrap().limit, 0.02);
        for text in
            ["ttft=1s", "ttft_p95=200", "ttft_p90=1s", "failed=2", "failed_p50=1%", "e2e_p50"]
        {
            assert!(objective(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(observer_model::testing::seeded(128))]

        #[test]
        fn any_objective_is_refused_or_has_a_finite_limit(
            text in "(ttft|failed|e2e|é)?(_p95)?=[0-9.e-]{0,8}(ms|%)?|.{0,12}",
        ) {
            if let Ok(Objective { limit, .. }) = objective(&text) {
                prop_assert!(limit.is_finite() && limit >= 0.0);
            }
        }
    }
}
