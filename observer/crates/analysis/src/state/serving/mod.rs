//! An inference server under load: each case's figures, where its curve bends, and why.

pub(crate) mod bend;
mod case;
mod latency;
mod objectives;
#[cfg(test)]
mod tests;
pub(crate) mod totals;

use observer_model::{Body, EngineSample, Record, RequestOutcome};

use self::case::CaseState;
use self::totals::RequestTotals;
use crate::summary::{ServingSummary, Summary, curves};

/// More than a run can have.
const CASES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct ServingState {
    setup: Option<observer_model::Serving>,
    cases: Vec<CaseState>,
    warm_up_requests: u64,
    engine: Option<EngineSample>,
    pub last_outcome: RequestOutcome,
    pub served: Option<RequestTotals>,
}

impl ServingState {
    pub fn push(&mut self, record: &Record) {
        match &record.body {
            Body::Serving(setup) => {
                self.setup = Some(observer_model::Serving::clone(setup));
                self.served.get_or_insert_default();
            }
            Body::Case(case) => {
                match self.cases.iter().position(|known| known.case.name == case.name) {
                    Some(at) => self.cases[at].end(case.end_ns),
                    None if self.cases.len() < CASES => {
                        self.cases.push(CaseState::new(case, self.engine))
                    }
                    None => {}
                }
            }
            Body::Request(request) => {
                self.last_outcome = request.outcome;
                self.warm_up_requests += u64::from(request.case.is_none());
                let is_its =
                    |state: &&mut CaseState| Some(&state.case.name) == request.case.as_ref();
                if let Some(tally) = self.cases.iter_mut().rfind(is_its) {
                    tally.request(
                        request,
                        self.setup.as_ref().map_or(&[], |setup| &setup.objectives),
                    );
                    self.served.get_or_insert_default().request(request);
                }
            }
            Body::EngineSample(sample) => {
                self.engine = Some(**sample);
                self.served.get_or_insert_default().engine = Some((record.timestamp_ns, **sample));
                let open = self.cases.last_mut().filter(|state| state.case.end_ns.is_none());
                if let Some(state) = open {
                    state.sample(record.timestamp_ns, **sample);
                }
            }
            _ => {}
        }
    }

    /// `summary` has its phases.
    pub fn complete(&self, summary: &mut Summary) {
        let Some(setup) = self.setup.clone() else { return };
        // The server is elsewhere, and this machine says nothing of what limits it.
        summary.phases.take_if(|_| summary.processes.is_empty());
        let phase = |name| summary.phases.iter().flatten().find(|phase| phase.name == name);
        let cases: Vec<_> =
            self.cases.iter().map(|state| state.summary(phase(&*state.case.name))).collect();
        let bends = curves(&cases).iter().filter_map(|curve| bend::find(curve)).collect();
        summary.serving =
            Some(ServingSummary { setup, warm_up_requests: self.warm_up_requests, bends });
        summary.cases = Some(cases);
    }
}
