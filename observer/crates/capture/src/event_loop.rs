//! The one loop behind every command that captures.
//!
//! It drives a session that has its own probes, the agent's main thread, and each of the agent's
//! sessions. One turn drains the source, does the work that is due each second and each interval,
//! and asks the handler whether to stop. The loop then sleeps until a descriptor is readable or the
//! earliest deadline has come.

use std::io;
use std::time::Duration;

use observer_model::EndReason;

use crate::clock::LoopClock;
use crate::poller::Poller;
use crate::signals::{ReceivedSignal, SignalSource};
use crate::source::RecordSource;

/// What the loop drives. A turn calls the methods in the order in which they are listed.
pub(crate) trait LoopHandler {
    fn clock(&self) -> &dyn LoopClock;

    fn source(&mut self) -> &mut dyn RecordSource;

    /// Takes what the source has just drained.
    fn take_records(&mut self);

    /// Called after the source's method of the same name.
    fn each_second(&mut self) -> io::Result<()>;

    /// Called after the source's method of the same name.
    fn each_interval(&mut self);

    /// Passes on the turn's records. Returning a reason ends the loop. A handler may go on for some
    /// turns after its time is up, as a load does while its last requests are cancelled.
    fn end_turn(&mut self, is_time_up: bool) -> Option<EndReason>;

    /// When the handler wants a turn even if nothing else happens.
    fn due_ns(&self) -> Option<u64>;

    /// Returning a reason ends the loop.
    fn on_signal(&mut self, signal: ReceivedSignal) -> io::Result<Option<EndReason>>;
}

/// Runs until the handler gives a reason to stop. The caller adds the handler's own descriptors to
/// `poller`, and this adds those of the source and the signals.
pub(crate) fn run(
    handler: &mut dyn LoopHandler,
    poller: &Poller,
    signals: Option<&dyn SignalSource>,
    duration: Option<Duration>,
) -> io::Result<EndReason> {
    poller.watch_signals(signals.and_then(SignalSource::descriptor))?;
    poller.watch(handler.source().descriptor())?;
    let began_ns = handler.clock().monotonic_ns();
    let end_ns = duration.map(|duration| began_ns.saturating_add(duration.as_nanos() as u64));
    let time_left_ns = |clock: &dyn LoopClock| Some(end_ns?.saturating_sub(clock.monotonic_ns()));
    loop {
        let has_more = handler.source().drain();
        handler.take_records();
        let is_time_up = time_left_ns(handler.clock()) == Some(0);
        let now_ns = handler.clock().now_ns();
        let ticks = handler.source().take_ticks(now_ns);
        if ticks.second {
            handler.source().each_second();
            handler.each_second()?;
        }
        if ticks.interval {
            handler.source().each_interval();
            handler.each_interval();
        }
        if let Some(reason) = handler.end_turn(is_time_up) {
            return Ok(reason);
        }

        let due_ns = earliest([handler.source().due_ns(), handler.due_ns()]);
        let clock = handler.clock();
        let pause_ns = earliest([
            has_more.then_some(0),
            due_ns.map(|due_ns| due_ns.saturating_sub(clock.now_ns())),
            time_left_ns(clock).filter(|_| !is_time_up),
        ]);
        if clock.wait(poller, pause_ns)? {
            while let Some(signal) = signals.and_then(SignalSource::next) {
                if let Some(reason) = handler.on_signal(signal)? {
                    return Ok(reason);
                }
            }
            // Without probes, SIGCHLD is the first sign that a command has exited.
            handler.source().look_for_exits();
        }
    }
}

fn earliest<const N: usize>(times_ns: [Option<u64>; N]) -> Option<u64> {
    times_ns.into_iter().flatten().min()
}
