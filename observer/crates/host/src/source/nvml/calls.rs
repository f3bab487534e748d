//! From the results of one thread's NVML calls to figures, a condition, and the loss of its GPU.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use nvml_wrapper::error::NvmlError;
use observer_model::{Body, DeviceEvent, DeviceEventKind};

use super::raw;
use crate::source::health::SourceCondition;
use crate::source::polling::Poll;

/// A call must work for this long to count as recovered, or a flaky one would flood the journal.
const RECOVERY_TIME: Duration = Duration::from_millis(900);

/// A call that has not been made for this long is no longer needed, however it last ended.
const FORGET_TIME: Duration = Duration::from_secs(15);

pub(super) struct NvmlCalls {
    index: u32,
    /// How many of the GPU's threads find it lost. The first to do so emits the event.
    threads_seeing_loss: Arc<AtomicU32>,
    sees_loss: bool,
    /// The results of the current poll's calls.
    results: Vec<(&'static str, Option<NvmlError>)>,
    faults: BTreeMap<&'static str, (Instant, NvmlError)>,
    had_an_answer: bool,
}

impl NvmlCalls {
    pub fn new(index: u32) -> Self {
        let (threads_seeing_loss, results, faults) = Default::default();
        Self { index, threads_seeing_loss, sees_loss: false, results, faults, had_an_answer: false }
    }

    /// For another thread of the same GPU.
    pub fn sibling(&self) -> Self {
        Self { threads_seeing_loss: self.threads_seeing_loss.clone(), ..Self::new(self.index) }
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

    /// Ends a poll, and returns the condition that its faults amount to. `None` when nothing is
    /// wrong.
    pub fn end_poll(&mut self, poll: &Poll) -> Option<SourceCondition> {
        if !self.results.is_empty() {
            self.had_an_answer = self.results.iter().any(|(_, error)| error.is_none());
        }
        let age = |since: &Instant| poll.now.duration_since(*since);
        self.faults.retain(|what, (since, _)| {
            let was_made = self.results.iter().any(|(made, _)| made == what);
            age(since) < if was_made { RECOVERY_TIME } else { FORGET_TIME }
        });
        let errors = self.results.drain(..).filter_map(|(what, error)| Some((what, error?)));
        self.faults.extend(errors.map(|(what, error)| (what, (poll.now, error))));

        let index = self.index;
        if self.update_loss(poll) {
            return Some(SourceCondition::failed(format!("GPU {index} has fallen off the bus")));
        }
        let (what, (_, error)) = self.faults.first_key_value()?;
        let more = if self.faults.len() > 1 { " and more" } else { "" };
        let cause = format!("cannot read the {what}{more} of GPU {index}: {error}");
        Some(if self.had_an_answer {
            SourceCondition::degraded(cause)
        } else {
            SourceCondition::failed(cause)
        })
    }

    /// Emits an event if this thread is the first to find the GPU lost. Returns whether it finds
    /// the GPU lost.
    fn update_loss(&mut self, poll: &Poll) -> bool {
        let is_lost = self.faults.values().any(|(_, error)| matches!(error, NvmlError::GpuLost));
        match (std::mem::replace(&mut self.sees_loss, is_lost), is_lost) {
            (false, true) if self.threads_seeing_loss.fetch_add(1, Ordering::SeqCst) == 0 => {
                let kind = DeviceEventKind::Lost;
                poll.hub.emit(Body::DeviceEvent(DeviceEvent {
                    index: self.index,
                    kind,
                    code: None,
                }));
            }
            (true, false) => _ = self.threads_seeing_loss.fetch_sub(1, Ordering::SeqCst),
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
    use crate::source::fixture::{FakeMachine, only};

    type CallResult = Result<(), NvmlError>;

    fn state(
        calls: &mut NvmlCalls,
        poll: &Poll,
        power: CallResult,
        clock: CallResult,
    ) -> Option<HealthState> {
        calls.ask("power", power);
        calls.ask("clock", clock);
        calls.end_poll(poll).map(|condition| condition.state)
    }

    #[test]
    fn a_figure_that_is_not_offered_is_no_fault_but_an_error_is() {
        let (mut machine, mut calls) = (FakeMachine::new(), NvmlCalls::new(0));
        let mut state = |power, clock| state(&mut calls, &machine.next_second(), power, clock);
        assert_eq!(state(Err(NvmlError::NotSupported), Ok(())), None);
        assert_eq!(state(Err(NvmlError::Unknown), Ok(())), Some(Degraded));
        assert_eq!(state(Err(NvmlError::Unknown), Err(NvmlError::Timeout)), Some(Failed));
        assert_eq!(state(Ok(()), Ok(())), None);
    }

    #[test]
    fn a_call_that_works_again_at_once_has_not_yet_recovered() {
        let (mut machine, mut calls) = (FakeMachine::new(), NvmlCalls::new(0));
        let poll = machine.next_second();
        assert_eq!(state(&mut calls, &poll, Err(NvmlError::Unknown), Ok(())), Some(Degraded));
        assert_eq!(state(&mut calls, &poll, Ok(()), Ok(())), Some(Degraded));
    }

    #[test]
    fn a_loss_that_two_threads_see_is_one_event_each_time() {
        let (mut machine, first) = (FakeMachine::new(), NvmlCalls::new(0));
        let mut poll_threads = [first.sibling(), first];
        let events = [true, true, false, true].map(|is_lost| {
            let poll = machine.next_second();
            for calls in &mut poll_threads {
                let power = if is_lost { Err(NvmlError::GpuLost) } else { Ok(()) };
                assert_eq!(state(calls, &poll, power, Ok(())), is_lost.then_some(Failed));
            }
            only!(DeviceEvent, machine.take()).len()
        });
        assert_eq!(events, [1, 0, 0, 1]);
    }
}
