//! The course of a run: the wait for the server, the warm-up, and each case.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use observer_host::Clock;
use observer_model::units::count;
use observer_model::{Body, Case, FailureKind};
use reqwest::Method;
use tokio::sync::watch;

use super::case::Sender;
use super::plan::Cell;
use super::prompts::seed_of;
use super::{News, Orders, Outbox, Plan, Trouble, engine, ready};

/// Often enough for a case of a few seconds. A scrape takes an engine a few milliseconds.
const SCRAPE_PAUSE: Duration = Duration::from_millis(250);
const KEY_WITHHELD: &str = "OPENAI_API_KEY is not sent, since the server is neither on loopback nor \
                            at OPENAI_BASE_URL; if it needs a key, give --api-key";

pub(super) async fn run(
    plan: Plan,
    clock: Clock,
    outbox: Outbox,
    orders: watch::Receiver<Orders>,
) -> Result<(), Trouble> {
    let stop = watch::Sender::new(None);
    let (mut told, relay) = (orders.clone(), stop.clone());
    tokio::spawn(async move {
        let order = told.wait_for(|it| it.stop.is_some()).await.ok().and_then(|it| it.stop.clone());
        relay.send_modify(|it| *it = it.take().or(order));
    });
    let server = unless_stopped(&stop, ready::wait(&plan, &orders)).await?;
    let server = server.map_err(|why| (FailureKind::NotReady, why))?;
    outbox.send(News::Found {
        url: server.endpoint.address.shown(),
        engine: server.engine.map(|it| it.name),
        model: observer_model::secrets::redact(std::slice::from_ref(&server.model)),
        at_ns: clock.now_ns(),
    });
    if plan.api_key.as_ref().is_some_and(|it| it.for_server(&server.endpoint.address).is_none()) {
        outbox.send(News::Say(KEY_WITHHELD.into()));
    }
    let (salt, health) = (uuid::Uuid::new_v4().as_u64_pair().1, Default::default());
    let sender = Arc::new(Sender { plan, server, salt, clock, outbox, stop, health });
    let scraper = sender.clone();
    let scraper = tokio::spawn(async move {
        loop {
            scraper.scrape().await;
            tokio::time::sleep(SCRAPE_PAUSE).await;
        }
    });
    let result = cases(&sender).await;
    scraper.abort();
    result
}

async fn cases(sender: &Arc<Sender>) -> Result<(), Trouble> {
    let Sender { plan, clock, outbox, stop, .. } = &**sender;
    let cells = plan.matrix.cells();
    if let Some(first) = cells.first().filter(|_| plan.matrix.warm_up > 0) {
        outbox.send(News::Phase(clock.now_ns(), "warm-up".into()));
        let (requests, seed) = (plan.matrix.warm_up, seed_of(plan.matrix.seed, u32::MAX));
        sender.send(&Cell { case: first.case.clone(), requests, seed, before: 0 }, false).await?;
    }
    for (cell, number) in cells.iter().zip(1..) {
        let (name, requests) = (&cell.case.name, count(cell.requests.into(), "request"));
        outbox.send(News::Say(format!("case {number} of {}: {name}, {requests}", cells.len())));
        unless_stopped(stop, sender.reset_cache()).await??;
        // Counters are read on both sides, so that the case gets its own share of them.
        unless_stopped(stop, sender.scrape()).await?;
        let case = Case { start_ns: clock.now_ns(), ..cell.case.clone() };
        outbox.send(News::Phase(case.start_ns, name.clone()));
        outbox.send(News::Record(case.start_ns, Body::Case(case.clone().into())));
        let sent = sender.send(cell, true).await;
        let end_ns = Some(clock.now_ns());
        let _ = unless_stopped(stop, sender.scrape()).await;
        outbox.send(News::Record(clock.now_ns(), Body::Case(Case { end_ns, ..case }.into())));
        sent?;
    }
    Ok(())
}

impl Sender {
    async fn scrape(&self) {
        let endpoint = &self.server.endpoint;
        if self.server.has_metrics
            && let Ok((200, page)) =
                endpoint.fetch(Method::GET, endpoint.address.root("metrics")).await
            && let Some(sample) = engine::sample(&page)
        {
            self.outbox.send(News::Record(self.clock.now_ns(), Body::EngineSample(sample.into())));
        }
    }

    /// A case on a cache that was not reset would pass for one that was.
    async fn reset_cache(&self) -> Result<(), Trouble> {
        let (Some(place), endpoint) = (&self.plan.reset_url, &self.server.endpoint) else {
            return Ok(());
        };
        let failed = |why| (FailureKind::CacheNotReset, why);
        let url = endpoint.address.root("").join(place).map_err(|it| failed(it.to_string()))?;
        match endpoint.fetch(Method::POST, url).await.map_err(failed)? {
            (_, text) if text.replace(' ', "").contains(r#""success":false"#) => {
                Err(failed("--reset-url says that it failed".into()))
            }
            (200..300, _) => Ok(()),
            (status, _) => Err(failed(format!("--reset-url answers {status}"))),
        }
    }
}

pub(super) async fn unless_stopped<T>(
    stop: &watch::Sender<Option<Trouble>>,
    work: impl Future<Output = T>,
) -> Result<T, Trouble> {
    let mut stop = stop.subscribe();
    let stopped = async { stop.wait_for(Option::is_some).await.ok().and_then(|it| it.clone()) };
    match select(pin!(stopped), pin!(work)).await {
        Either::Left((Some(trouble), _)) => Err(trouble),
        Either::Left((None, work)) => Ok(work.await),
        Either::Right((done, _)) => Ok(done),
    }
}
