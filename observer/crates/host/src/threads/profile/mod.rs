//! Samples the stacks of a job's threads, in proportion to their CPU time.
//!
//! One thread takes each sample as it comes, since the Python frames must be read before they
//! change. Another unwinds and names, which can take long.

mod gather;
mod tally;

use std::sync::Arc;
use std::sync::mpsc::{
    Receiver, Sender, {self},
};
use std::{io, thread};

use observer_model::{Frame, Pid, Record};

use super::sampler::{Sample, Sampler};
use crate::Clock;

/// 99 a second, so as not to fall in step with a job's own timers.
const PERIOD_NS: u64 = 10_101_010;
/// Enough for the 64 frames that are unwound, but for those of a few numeric libraries.
const STACK_BYTES: u32 = 32 << 10;
/// Samples that wait to be unwound: 8 MiB.
const BACKLOG: usize = 256;

/// From the first thread to the second.
struct Taken {
    pid: Pid,
    tid: u32,
    thread: Arc<str>,
    sample: Sample,
    python: Vec<Frame>,
    /// Of this thread, since its last.
    lost: u64,
}

/// The threads end once `targets` is dropped, and then so does `records`.
pub struct Profiling {
    /// Each list replaces the last.
    pub targets: Sender<Vec<Pid>>,
    pub records: Receiver<Record>,
}

pub fn start(clock: Clock) -> io::Result<Profiling> {
    // To learn now whether it is permitted.
    Sampler::open(0, PERIOD_NS, STACK_BYTES)?;
    let ((targets, wanted), (written, records)) = (mpsc::channel(), mpsc::channel());
    let (taken, samples) = crate::queue::channel(BACKLOG);
    let gatherer = gather::Gatherer::new(clock, taken, written.clone())?;
    let gatherer = move || gatherer.run(&wanted);
    thread::Builder::new().name("samples".into()).spawn(gatherer)?;
    thread::Builder::new()
        .name("profile".into())
        .spawn(move || tally::run(clock, &samples, &written))?;
    Ok(Profiling { targets, records })
}
