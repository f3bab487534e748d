//! Sending one case's requests, each at its time.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use observer_host::Clock;
use observer_model::units::duration;
use observer_model::{Body, FailureKind, Request, RequestOutcome, Tokens};
use tokio::sync::{Semaphore, watch};

use crate::plan::PlannedCase;
use crate::ready::ReadyServer;
use crate::request::{Exchange, RequestProblem};
use crate::stop::unless_stopped;
use crate::timer::PreciseTimer;
use crate::{Arrival, LoadEvent, LoadEventSender, LoadFailure, LoadPlan, request};

/// Connections that are refused in a row mean that the server has gone.
const MAX_REFUSED: u32 = 3;
/// If nothing but timeouts happens for this many timeouts' time, the run stops, since the rest
/// would take hours.
const MAX_SILENCES: u64 = 3;
/// How many different problems are shown with the server's own words, and how many characters of
/// each.
const SHOWN: (usize, usize) = (8, 300);

pub(super) struct RequestSender {
    pub plan: LoadPlan,
    pub server: ReadyServer,
    /// Returns this run prompts of its own, which a server that is up cannot have in its cache.
    pub salt: u64,
    pub clock: Clock,
    pub events: LoadEventSender,
    pub stop: watch::Sender<Option<LoadFailure>>,
    pub health: Mutex<ServerHealth>,
}

#[derive(Default)]
pub(super) struct ServerHealth {
    refused: u32,
    silent_since_ns: Option<u64>,
    heard_ns: u64,
    shown: BTreeSet<String>,
}

impl RequestSender {
    /// Returns when each request that was sent is over. The warm-up is a closed loop, and no case.
    pub async fn send(
        self: &Arc<Self>,
        planned: &PlannedCase,
        is_measured: bool,
    ) -> Result<(), LoadFailure> {
        let (matrix, case) = (&self.plan.matrix, &planned.case);
        let arrival = if is_measured { &matrix.arrival } else { &Arrival::Closed };
        let slots = Arc::new(Semaphore::new(case.concurrency as usize));
        let broken =
            |cause: std::io::Error| (FailureKind::Interrupted, format!("no timer: {cause}"));
        let arrivals = async {
            let (timer, mut start_ns) = (PreciseTimer::new(self.clock).map_err(broken)?, None);
            let mut freed_ns = 0;
            for (due, index) in
                arrival.schedule(case.rate, planned.requests, planned.seed).into_iter().zip(0..)
            {
                let length = due.input_length.or(case.input_length).unwrap_or(0);
                let prompt =
                    matrix.prompts.make(planned.seed ^ self.salt, (planned.before, index), length);
                let max_tokens = due.max_tokens.or(prompt.max_tokens).unwrap_or(case.max_tokens);
                let input = Tokens { count: prompt.estimate(), from_server: false };
                let body = request::body(&self.server, prompt, max_tokens, matrix.stream);

                let due_ns = *start_ns.get_or_insert_with(|| self.clock.now_ns()) + due.offset_ns;
                timer.until(due_ns).await.map_err(broken)?;
                let must_wait = slots.available_permits() == 0;
                let slot = slots.clone().acquire_owned().await;
                freed_ns = if must_wait { self.clock.now_ns() } else { freed_ns };
                let is_open = *arrival != Arrival::Closed;
                let (case, held) =
                    (is_measured.then(|| case.name.clone()), is_open && freed_ns > due_ns);
                let request = Request { case, index, held, input, ..Request::default() };
                let sender = self.clone();
                tokio::spawn(async move {
                    sender.exchange(request, is_open.then_some(due_ns), body, max_tokens).await;
                    drop(slot);
                });
                // It is sent before the next is prepared.
                tokio::task::yield_now().await;
            }
            Ok(())
        };
        let sent = unless_stopped(&self.stop, arrivals).await.flatten();
        let _ = slots.acquire_many(case.concurrency).await;
        sent.and(self.stop.borrow().clone().map_or(Ok(()), Err))
    }

    async fn exchange(
        &self,
        mut request: Request,
        due_ns: Option<u64>,
        body: String,
        max_tokens: u32,
    ) {
        request.sent_ns = self.clock.now_ns();
        request.intended_ns = due_ns.unwrap_or(request.sent_ns);
        let mut exchange = Exchange {
            request: &mut request,
            clock: self.clock,
            timeout: self.plan.timeout,
            max_tokens,
            streamed: None,
        };
        let problem = match unless_stopped(&self.stop, exchange.run(&self.server, body)).await {
            Ok(result) => result.err(),
            Err((FailureKind::Died, _)) => {
                Some(RequestProblem::new(RequestOutcome::Error, "the server died"))
            }
            Err(_) => Some(RequestProblem::new(RequestOutcome::Cancelled, "the load was stopped")),
        };
        let end_ns = self.clock.now_ns();
        let problem = exchange.finish(problem);
        request.end_ns = end_ns;
        self.check_server_health(&request, problem.as_ref());
        if let Some(RequestProblem { outcome, summary, .. }) = problem {
            (request.outcome, request.problem) = (outcome, Some(summary));
        }
        self.events.send(LoadEvent::Record(request.end_ns, Body::Request(request.into())));
    }

    /// Gives up on a server that has gone or fallen silent.
    fn check_server_health(&self, request: &Request, problem: Option<&RequestProblem>) {
        let health = &mut *self.health.lock().unwrap_or_else(PoisonError::into_inner);
        health.refused = if problem.is_some_and(|problem| problem.is_unreachable) {
            health.refused + 1
        } else {
            0
        };
        let silent_ns = if problem.is_some_and(|problem| problem.outcome == RequestOutcome::Timeout)
        {
            request.end_ns
                - *health.silent_since_ns.get_or_insert(request.sent_ns.max(health.heard_ns))
        } else {
            (health.silent_since_ns, health.heard_ns) = (None, request.end_ns);
            0
        };
        let Some(RequestProblem { outcome, summary, server_text, .. }) = problem else { return };
        if *outcome != RequestOutcome::Cancelled
            && health.shown.len() < SHOWN.0
            && health.shown.insert(summary.clone())
        {
            let quote = |text: &String| {
                format!(": {}", String::from_iter(text.trim().chars().take(SHOWN.1)))
            };
            let server_text =
                server_text.as_ref().filter(|text| !text.trim().is_empty()).map(quote);
            self.events.send(LoadEvent::Say(format!(
                "a request failed: {summary}{}",
                server_text.unwrap_or_default()
            )));
        }
        let failure = if health.refused >= MAX_REFUSED {
            (FailureKind::Died, format!("it takes no more connections: {summary}"))
        } else if silent_ns / MAX_SILENCES >= self.plan.timeout.as_nanos() as u64 {
            (FailureKind::Stalled, format!("every request timed out for {}", duration(silent_ns)))
        } else {
            return;
        };
        self.stop.send_modify(|stop| _ = stop.get_or_insert(failure));
    }
}
