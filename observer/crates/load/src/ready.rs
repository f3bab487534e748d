//! Waiting until a server answers, and learning what it is.

use std::time::{Duration, Instant};

use observer_model::units::duration;
use reqwest::Method;
use serde_json::Value;
use tokio::sync::watch;

use crate::endpoint::ServerEndpoint;
use crate::{Address, Engine, LoadControl, LoadPlan};

/// How often a starting server is asked, which is also the precision of its load time.
const POLL: Duration = Duration::from_millis(25);

pub(super) struct ReadyServer {
    pub endpoint: ServerEndpoint,
    pub engine: Option<&'static Engine>,
    pub model: String,
    pub has_metrics: bool,
}

enum NotReady {
    NotYet(String),
    /// Waiting will not help.
    Never(String),
}

pub(super) async fn wait(
    plan: &LoadPlan,
    control: &watch::Receiver<LoadControl>,
) -> Result<ReadyServer, String> {
    let (start, mut why) =
        (Instant::now(), "it listens on no port that we know of; give --url".to_owned());
    loop {
        let addresses = match &plan.address {
            Some(address) => vec![address.clone()],
            None => control
                .borrow()
                .listeners
                .iter()
                .flat_map(|&listener| Address::of(listener))
                .collect(),
        };
        let asks = addresses.into_iter().map(|address| Box::pin(ask(plan, address)));
        // A port that is not the API may never answer.
        let mut answers = futures_util::stream::FuturesUnordered::from_iter(asks);
        let mut refusal = None;
        while let Some(answer) = futures_util::StreamExt::next(&mut answers).await {
            match answer {
                Ok(server) => return Ok(server),
                Err(NotReady::Never(cause)) => refusal = Some(cause),
                Err(NotReady::NotYet(cause)) => why = cause,
            }
        }
        match (refusal, plan.ready_timeout) {
            (Some(cause), _) => return Err(cause),
            (None, None) => return Err(why),
            (None, Some(limit)) if start.elapsed() >= limit => {
                return Err(format!("after {}, {why}", duration(limit.as_nanos() as u64)));
            }
            _ => tokio::time::sleep(POLL.max(start.elapsed() / 200)).await,
        }
    }
}

async fn ask(plan: &LoadPlan, address: Address) -> Result<ReadyServer, NotReady> {
    let shown = address.shown();
    let endpoint =
        ServerEndpoint::new(address.clone(), plan.api_key.as_ref()).map_err(NotReady::Never)?;
    let get = async |url| match endpoint.fetch(Method::GET, url).await {
        Err(cause) => Err(NotReady::NotYet(format!("{shown} does not answer: {cause}"))),
        Ok((status @ 502..=504, _)) => Err(NotReady::NotYet(format!("{shown} answers {status}"))),
        Ok(answer) => Ok(answer),
    };
    get(address.root("health")).await?;
    let (status, models) = get(address.api("models")).await?;
    let models = serde_json::from_str::<Value>(&models).unwrap_or_default();
    let first = &models["data"][0];
    let Some(model) = plan.model.as_deref().or(first["id"].as_str()) else {
        return Err(match status {
            401 | 403 => NotReady::Never(format!("{shown} answers {status}; give its --api-key")),
            // It may be a port for something else, which opened first.
            404 if plan.address.is_none() && plan.engine.is_some() => {
                NotReady::NotYet(format!("{shown} lists no model"))
            }
            _ => NotReady::Never(format!("{shown} lists no model; name one with --model")),
        });
    };
    let metrics = get(address.root("metrics")).await.ok().filter(|response| response.0 == 200);
    let page = metrics.as_ref().map_or("", |response| &response.1);
    let engine = Engine::of_answers(first["owned_by"].as_str(), page).or(plan.engine);
    Ok(ReadyServer { endpoint, engine, model: model.into(), has_metrics: metrics.is_some() })
}
