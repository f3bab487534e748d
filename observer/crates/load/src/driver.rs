//! The course of a run: the wait for the server, the warm-up, and each case.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use observer_host::Clock;
use observer_model::units::count;
use observer_model::{Body, Case, FailureKind};
use reqwest::Method;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::watch;

use crate::case::RequestSender;
use crate::plan::PlannedCase;
use crate::prompts::seed_of;
use crate::stop::unless_stopped;
use crate::{LoadControl, LoadEvent, LoadEventSender, LoadFailure, LoadPlan, engine, ready};

/// Often enough for a case of a few seconds. A scrape takes an engine a few milliseconds.
const SCRAPE_PAUSE: Duration = Duration::from_millis(250);
const KEY_WITHHELD: &str = "OPENAI_API_KEY is not sent, since the server is neither on loopback nor \
                            at OPENAI_BASE_URL; if it needs a key, give --api-key";

/// Runs the plan on a new thread, whose last event is [`LoadEvent::Done`]. Call it after a server
/// of ours is forked, because it raises our limit on open files.
pub fn start(
    plan: LoadPlan,
    clock: Clock,
    events: LoadEventSender,
) -> io::Result<watch::Sender<LoadControl>> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let (control, received) = watch::channel(LoadControl::default());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new().name("load".into()).spawn(move || {
        let work = || runtime.block_on(run(plan, clock, events.clone(), received));
        // The server must be stopped whatever becomes of us.
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        let failed = |_| Err((FailureKind::Interrupted, "the load generator failed".into()));
        events.send(LoadEvent::Done(result.unwrap_or_else(failed)));
    })?;
    Ok(control)
}

async fn run(
    plan: LoadPlan,
    clock: Clock,
    events: LoadEventSender,
    control: watch::Receiver<LoadControl>,
) -> Result<(), LoadFailure> {
    let stop = watch::Sender::new(None);
    let (mut watched, relay) = (control.clone(), stop.clone());
    tokio::spawn(async move {
        let requested = watched
            .wait_for(|control| control.stop.is_some())
            .await
            .ok()
            .and_then(|control| control.stop.clone());
        relay.send_modify(|reason| *reason = reason.take().or(requested));
    });
    let server = unless_stopped(&stop, ready::wait(&plan, &control)).await?;
    let server = server.map_err(|why| (FailureKind::NotReady, why))?;
    events.send(LoadEvent::Found {
        url: server.endpoint.address.shown(),
        engine: server.engine.map(|engine| engine.name),
        model: observer_model::secrets::redact(std::slice::from_ref(&server.model)),
        at_ns: clock.now_ns(),
    });
    if plan.api_key.as_ref().is_some_and(|key| key.for_server(&server.endpoint.address).is_none()) {
        events.send(LoadEvent::Say(KEY_WITHHELD.into()));
    }
    let (salt, health) = (uuid::Uuid::new_v4().as_u64_pair().1, Default::default());
    let sender = Arc::new(RequestSender { plan, server, salt, clock, events, stop, health });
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

async fn cases(sender: &Arc<RequestSender>) -> Result<(), LoadFailure> {
    let RequestSender { plan, clock, events, stop, .. } = &**sender;
    let planned_cases = plan.matrix.planned_cases();
    if let Some(first) = planned_cases.first().filter(|_| plan.matrix.warm_up > 0) {
        events.send(LoadEvent::Phase(clock.now_ns(), "warm-up".into()));
        let (requests, seed) = (plan.matrix.warm_up, seed_of(plan.matrix.seed, u32::MAX));
        sender
            .send(&PlannedCase { case: first.case.clone(), requests, seed, before: 0 }, false)
            .await?;
    }
    for (planned, number) in planned_cases.iter().zip(1..) {
        let (name, requests) = (&planned.case.name, count(planned.requests.into(), "request"));
        events.send(LoadEvent::Say(format!(
            "case {number} of {}: {name}, {requests}",
            planned_cases.len()
        )));
        unless_stopped(stop, sender.reset_cache()).await??;
        // Counters are read on both sides, so that the case gets its own share of them.
        unless_stopped(stop, sender.scrape()).await?;
        let case = Case { start_ns: clock.now_ns(), ..planned.case.clone() };
        events.send(LoadEvent::Phase(case.start_ns, name.clone()));
        events.send(LoadEvent::Record(case.start_ns, Body::Case(case.clone().into())));
        let sent = sender.send(planned, true).await;
        let end_ns = Some(clock.now_ns());
        let _ = unless_stopped(stop, sender.scrape()).await;
        events.send(LoadEvent::Record(clock.now_ns(), Body::Case(Case { end_ns, ..case }.into())));
        sent?;
    }
    Ok(())
}

impl RequestSender {
    async fn scrape(&self) {
        let endpoint = &self.server.endpoint;
        if self.server.has_metrics
            && let Ok((200, page)) =
                endpoint.fetch(Method::GET, endpoint.address.root("metrics")).await
            && let Some(sample) = engine::sample(&page)
        {
            self.events
                .send(LoadEvent::Record(self.clock.now_ns(), Body::EngineSample(sample.into())));
        }
    }

    /// A failed reset ends the run, or a case on a warm cache would be taken for one on a cold
    /// cache.
    async fn reset_cache(&self) -> Result<(), LoadFailure> {
        let (Some(place), endpoint) = (&self.plan.reset_url, &self.server.endpoint) else {
            return Ok(());
        };
        let failed = |why| (FailureKind::CacheNotReset, why);
        let url =
            endpoint.address.root("").join(place).map_err(|error| failed(error.to_string()))?;
        match endpoint.fetch(Method::POST, url).await.map_err(failed)? {
            (_, text) if text.replace(' ', "").contains(r#""success":false"#) => {
                Err(failed("--reset-url says that it failed".into()))
            }
            (200..300, _) => Ok(()),
            (status, _) => Err(failed(format!("--reset-url answers {status}"))),
        }
    }
}
