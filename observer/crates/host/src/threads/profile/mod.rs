//! Samples the stacks of a job's threads, in proportion to their CPU time.
//!
//! One thread takes each sample as it comes, since the Python frames must be read before they
//! change. Another unwinds and names, which can take long.

mod aggregate;
mod collect;

use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, mpsc};
use std::{io, thread};

use observer_model::{Frame, Pid, Record};

use super::sampler::{StackSample, StackSampler};
use crate::Clock;

/// 99 a second, so as not to fall in step with a job's own timers.
const PERIOD_NS: u64 = 10_101_010;
/// Enough for the 64 frames that are unwound, but for those of a few numeric libraries.
const STACK_BYTES: u32 = 32 << 10;
/// The most samples that wait to be unwound, which take 8 MiB.
const BACKLOG: usize = 256;

/// A sample on its way from the collecting thread to the unwinding one.
struct ThreadSample {
    pid: Pid,
    tid: u32,
    thread: Arc<str>,
    sample: StackSample,
    python: Vec<Frame>,
    /// The samples of this thread that were lost since its last one.
    lost: u64,
}

/// The threads end once `targets` is dropped, and then so does `records`.
pub struct Profiler {
    /// Each list replaces the last.
    pub targets: Sender<Vec<Pid>>,
    pub records: Receiver<Record>,
}

pub fn start(clock: Clock) -> io::Result<Profiler> {
    // To learn now whether it is permitted.
    StackSampler::open(0, PERIOD_NS, STACK_BYTES)?;
    let ((targets, wanted), (written, records)) = (mpsc::channel(), mpsc::channel());
    let (taken, samples) = crate::queue::channel(BACKLOG);
    let collector = collect::SampleCollector::new(clock, taken, written.clone())?;
    let collector = move || collector.run(&wanted);
    thread::Builder::new().name("samples".into()).spawn(collector)?;
    thread::Builder::new()
        .name("profile".into())
        .spawn(move || aggregate::run(clock, &samples, &written))?;
    Ok(Profiler { targets, records })
}
