//! From the results of one lane's NVML calls to figures, a condition, and the loss of its GPU.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nvml_wrapper::error::NvmlError;
use observer_model::{Body, DeviceEvent, DeviceEventKind};

use super::raw;
use crate::source::health::Condition;
use crate::source::lane::Poll;

/// A call must work for this long to count as mended, or a flaky one would flood the journal.
const MEND_TIME: Duration = Duration::from_millis(900);

/// A call that has not been made for this long is no longer needed, however it last ended.
const FORGET_TIME: Duration = Duration::from_secs(15);

pub(super) struct Calls {
    index: u32,
    /// How many of the GPU's lanes find it lost. The first tells the session.
    witnesses: Arc<AtomicU32>,
    is_witness: bool,
    /// This poll's.
    results: Vec<(&'static str, Option<NvmlError>)>,
    faults: BTreeMap<&'static str, (Instant, NvmlError)>,
    had_an_answer: bool,
}

impl Calls {
    pub fn new(index: u32) -> Self {
        let (witnesses, results, faults) = Default::default();
        Self { index, witnesses, is_witness: false, results, faults, had_an_answer: false }
    }

    /// For another lane of the same GPU.
    pub fn sibling(&self) -> Self {
        Self { witnesses: self.witnesses.clone(), ..Self::new(self.index) }
    }

    /// The figure called `what`, if the call gave it. That a GPU does not offer it is no fault.
    pub fn ask<T>(&mut self, what: &'static str, result: Result<T, NvmlError>) -> Option<T> {
        match result {
            Err(error) if is_not_offered(&error) => {
                self.faults.remove(what);
                None
            }
            result => self.demand(what, result),
        }
    }

    /// As [`Self::ask`], where any error is a fault.
    pub fn demand<T>(&mut self, what: &'static str, result: Result<T, NvmlError>) -> Option<T> {
        let (value, error) = match result {
            Ok(value) => (Some(value), None),
            Err(error) => (None, Some(error)),
        };
        self.results.push((what, error));
        value
    }

    /// Ends a poll. `None` when nothing is wrong.
    pub fn trouble(&mut self, poll: &Poll) -> Option<Condition> {
        if !self.results.is_empty() {
            self.had_an_answer = self.results.iter().any(|(_, error)| error.is_none());
        }
        let age = |since: &Instant| poll.now.duration_since(*since);
        self.faults.retain(|what, (since, _)| {
            let was_made = self.results.iter().any(|(made, _)| made == what);
            age(since) < if was_made { MEND_TIME } else { FORGET_TIME }
        });
        let errors = self.results.drain(..).filter_map(|(what, error)| Some((what, error?)));
        self.faults.extend(errors.map(|(what, error)| (what, (poll.now, error))));

        let index = self.index;
        if self.testify(poll) {
            return Some(Condition::failed(format!("GPU {index} has fallen off the bus")));
        }
        let (what, (_, error)) = self.faults.first_key_value()?;
        let more = if self.faults.len() > 1 { " and more" } else { "" };
        let cause = format!("cannot read the {what}{more} of GPU {index}: {error}");
        Some(if self.had_an_answer { Condition::degraded(cause) } else { Condition::failed(cause) })
    }

    /// Returns whether this lane finds the GPU lost.
    fn testify(&mut self, poll: &Poll) -> bool {
        let is_lost = self.faults.values().any(|(_, error)| matches!(error, NvmlError::GpuLost));
        match (std::mem::replace(&mut self.is_witness, is_lost), is_lost) {
            (false, true) if self.witnesses.fetch_add(1, Ordering::SeqCst) == 0 => {
                let kind = DeviceEventKind::Lost;
                poll.hub.emit(Body::DeviceEvent(DeviceEvent {
                    index: self.index,
                    kind,
                    code: None,
                }));
            }
            (true, false) => _ = self.witnesses.fetch_sub(1, Ordering::SeqCst),
            _ => {}
        }
        is_lost
    }
}

/// MIG answers `InvalidArg` and `NoPermission` for what belongs to the other level.
fn is_not_offered(error: &NvmlError) -> bool {
    use NvmlError::{InvalidArg, NoData, NoPermission, NotFound, NotSupported};
    raw::is_missing(error)
        || matches!(error, NotSupported | InvalidArg | NoPermission | NotFound | NoData)
}

#[cfg(test)]
mod tests {
    use observer_model::HealthState;
    use observer_model::HealthState::{Degraded, Failed};

    use super::*;
    use crate::source::fixture::{Bench, only};

    type Answer = Result<(), NvmlError>;

    fn state(calls: &mut Calls, poll: &Poll, power: Answer, clock: Answer) -> Option<HealthState> {
        calls.ask("power", power);
        calls.ask("clock", clock);
        calls.trouble(poll).map(|condition| condition.state)
    }

    #[test]
    fn a_figure_that_is_not_offered_is_no_fault_but_an_error_is() {
        let (mut bench, mut calls) = (Bench::new(), Calls::new(0));
        let mut state = |power, clock| state(&mut calls, &bench.next_second(), power, clock);
        assert_eq!(state(Err(NvmlError::NotSupported), Ok(())), None);
        assert_eq!(state(Err(NvmlError::Unknown), Ok(())), Some(Degraded));
        assert_eq!(state(Err(NvmlError::Unknown), Err(NvmlError::Timeout)), Some(Failed));
        assert_eq!(state(Ok(()), Ok(())), None);
    }

    #[test]
    fn a_call_that_works_again_at_once_is_not_yet_mended() {
        let (mut bench, mut calls) = (Bench::new(), Calls::new(0));
        let poll = bench.next_second();
        assert_eq!(state(&mut calls, &poll, Err(NvmlError::Unknown), Ok(())), Some(Degraded));
        assert_eq!(state(&mut calls, &poll, Ok(()), Ok(())), Some(Degraded));
    }

    #[test]
    fn a_loss_that_two_lanes_see_is_one_event_each_time() {
        let (mut bench, first) = (Bench::new(), Calls::new(0));
        let mut lanes = [first.sibling(), first];
        let events = [true, true, false, true].map(|is_lost| {
            let poll = bench.next_second();
            for calls in &mut lanes {
                let power = if is_lost { Err(NvmlError::GpuLost) } else { Ok(()) };
                assert_eq!(state(calls, &poll, power, Ok(())), is_lost.then_some(Failed));
            }
            only!(DeviceEvent, bench.take()).len()
        });
        assert_eq!(events, [1, 0, 0, 1]);
    }
}
