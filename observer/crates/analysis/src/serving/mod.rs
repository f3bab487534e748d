//! An inference server under load: each case's figures, where its curve bends, and why.

mod bend;
mod case;
mod findings;
mod live;
mod objectives;
mod spread;
#[cfg(test)]
mod tests;

use observer_model::{Body, EndReason, EngineSample, FailureKind, Outcome, Record};
use serde::Serialize;

pub use self::bend::{Bend, curves};
use self::case::CaseState;
pub use self::case::CaseSummary;
pub use self::findings::{of as findings, temper};
pub use self::live::{LATENCY_BUCKETS, RequestTotals};
pub use self::spread::Percentiles;
use super::{Analysis, Summary};

/// More than a run can have.
const CASES: usize = 64;
pub const SHUTDOWN: &str = "shutdown";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ServingSummary {
    #[serde(flatten)]
    pub setup: observer_model::Serving,
    pub warm_up_requests: u64,
    pub bends: Vec<Bend>,
}

#[derive(Debug, Default)]
pub struct ServingState {
    setup: Option<observer_model::Serving>,
    cases: Vec<CaseState>,
    warm_up_requests: u64,
    engine: Option<EngineSample>,
    last_outcome: Outcome,
    pub(super) served: Option<RequestTotals>,
}

impl ServingState {
    pub fn push(&mut self, record: &Record) {
        match &record.body {
            Body::Serving(setup) => {
                self.setup = Some(observer_model::Serving::clone(setup));
                self.served.get_or_insert_default();
            }
            Body::Case(case) => match self.cases.iter().position(|it| it.case.name == case.name) {
                Some(at) => self.cases[at].end(case.end_ns),
                None if self.cases.len() < CASES => {
                    self.cases.push(CaseState::new(case, self.engine))
                }
                None => {}
            },
            Body::Request(request) => {
                self.last_outcome = request.outcome;
                self.warm_up_requests += u64::from(request.case.is_none());
                let is_its = |it: &&mut CaseState| Some(&it.case.name) == request.case.as_ref();
                if let Some(tally) = self.cases.iter_mut().rfind(is_its) {
                    tally.request(request, self.setup.as_ref().map_or(&[], |it| &it.objectives));
                    self.served.get_or_insert_default().request(request);
                }
            }
            Body::EngineSample(sample) => {
                self.engine = Some(**sample);
                self.served.get_or_insert_default().engine = Some((record.timestamp_ns, **sample));
                let open = self.cases.last_mut().filter(|it| it.case.end_ns.is_none());
                open.into_iter().for_each(|it| it.sample(record.timestamp_ns, **sample));
            }
            _ => {}
        }
    }

    /// `summary` has its phases.
    pub fn complete(&self, summary: &mut Summary) {
        let Some(setup) = self.setup.clone() else { return };
        // The server is elsewhere, and this machine says nothing of what limits it.
        summary.phases.take_if(|_| summary.processes.is_empty());
        let phase = |name| summary.phases.iter().flatten().find(|it| it.name == name);
        let cases: Vec<_> = self.cases.iter().map(|it| it.summary(phase(&*it.case.name))).collect();
        let bends = curves(&cases).iter().filter_map(|it| bend::find(it)).collect();
        summary.serving =
            Some(ServingSummary { setup, warm_up_requests: self.warm_up_requests, bends });
        summary.cases = Some(cases);
    }
}

impl Summary {
    /// Whether a server of ours was being shut down then, when no exit is a failure.
    pub fn is_in_shutdown(&self, at_ns: u64) -> bool {
        let mut phases = self.phases.iter().flatten().filter(|_| self.serving.is_some());
        phases.any(|it| it.name == SHUTDOWN && it.start_ns <= at_ns)
    }

    /// Of `serve` and `load`, by Stormlog's table.
    pub fn load_exit_code(&self) -> u8 {
        match self.serving.as_ref().and_then(|it| Some(it.setup.failure.as_ref()?.kind)) {
            Some(FailureKind::Interrupted)
                if self.session.end_reason == Some(EndReason::Signal) =>
            {
                130
            }
            Some(kind) if kind != FailureKind::Interrupted => 1,
            // Cases that never ran have not kept them.
            Some(_) if self.serving.iter().any(|it| !it.setup.objectives.is_empty()) => 4,
            _ if self.findings.iter().any(|it| it.kind == "slo") => 4,
            _ if self.cases.iter().flatten().all(|it| it.failed == it.requests) => 3,
            _ => 0,
        }
    }
}

impl Analysis {
    pub fn last_request_failed(&self) -> bool {
        self.serving.last_outcome != Outcome::Ok
    }
}
