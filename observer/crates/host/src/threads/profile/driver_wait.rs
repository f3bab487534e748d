//! Whether a thread is waiting for the GPU.
//!
//! The host runs ahead, and then waits in whichever call comes next: a sync, a copy, or a launch
//! that finds the queue full. So the call does not tell. A thread waits if it sleeps inside the
//! driver, or stays there for several looks in a row, which no launch that only enqueues does.

use std::collections::BTreeMap;
use std::time::Duration;

use observer_model::blame::file_name;
use observer_model::{Pid, wait};

use super::thread_state::WatchedThread;
use crate::elf::FrameRegisters;
use crate::target::{Mappings, ProcView};
use crate::threads::sampler::StackSampler;
use crate::threads::status::read_text;
use crate::threads::unwind::{FrameDetail, Unwinder};

/// The time between looks. A launch is in the driver for a few microseconds.
const LOOK_NS: u64 = 50_000;
/// Time for at least [`LEAST_LOOKS`].
const BURST: Duration = Duration::from_micros(160);
const LEAST_LOOKS: usize = 3;
/// On a busy machine a thread may not run during the first.
const BURSTS: usize = 2;
/// Enough to unwind out of the C library.
const STACK_BYTES: u32 = 1024;
/// JAX's caller sleeps in these while other threads wait in the driver.
const WAITING_LIBRARIES: &[&str] = &["libjax_common", "xla_extension", "xla_cuda_plugin"];
/// The start of the names of the threads in which PyTorch runs a backward pass on a GPU.
const AUTOGRAD_THREAD: &str = "pt_autograd";

pub(super) struct DriverWatch {
    pid: Pid,
    mappings: Mappings,
    unwinder: Unwinder,
    /// By tid. `None` where perf events are refused.
    samplers: BTreeMap<u32, Option<StackSampler>>,
    /// Found at the first backward pass. The one that ran last is first.
    autograd: Option<Vec<WatchedThread>>,
    was_spinning: bool,
}

impl DriverWatch {
    pub fn new(pid: Pid, view: ProcView) -> Option<Self> {
        Some(Self {
            pid,
            mappings: Mappings::read(view).ok()?,
            unwinder: Unwinder::new(FrameDetail::Functions),
            samplers: BTreeMap::new(),
            autograd: None,
            was_spinning: false,
        })
    }

    pub fn is_waiting(&mut self, thread: ProcView, asleep_at: Option<FrameRegisters>) -> bool {
        let Some(top) = asleep_at else { return self.spins(thread) };
        let stack = thread.memory(top.stack_pointer, STACK_BYTES as usize).unwrap_or_default();
        self.is_in(&[wait::GPU_LIBRARIES, WAITING_LIBRARIES].concat(), thread, top, &stack)
    }

    /// The same for the thread that works while its caller sleeps in a backward pass.
    pub fn is_backward_waiting(&mut self) -> bool {
        let is_autograd = |view: &ProcView| {
            read_text(*view, "comm").is_some_and(|name| name.starts_with(AUTOGRAD_THREAD))
        };
        let threads = self.autograd.get_or_insert_with(|| {
            ProcView::threads(self.pid)
                .filter(is_autograd)
                .filter_map(WatchedThread::open)
                .collect()
        });
        if let Some(running) = threads.iter().position(|thread| thread.asleep_at().is_none()) {
            threads.swap(0, running);
        }
        let first = threads.first().map(|thread| (thread.view, thread.asleep_at()));
        first.is_some_and(|(view, asleep_at)| self.is_waiting(view, asleep_at))
    }

    fn spins(&mut self, thread: ProcView) -> bool {
        let mut looks = 0;
        for _ in 0..BURSTS {
            let sampler = self.samplers.entry(thread.tid).or_insert_with(|| {
                let mut sampler = StackSampler::open(thread.tid, LOOK_NS, STACK_BYTES).ok()?;
                sampler.pause().ok()?;
                Some(sampler)
            });
            let Some(burst) = sampler.as_mut().and_then(|sampler| sampler.burst(BURST).ok()) else {
                return false;
            };
            for look in burst {
                looks += 1;
                let is_inside = self.is_in(wait::GPU_LIBRARIES, thread, look.top, &look.stack);
                if !is_inside || looks == LEAST_LOOKS {
                    self.was_spinning = is_inside;
                    return is_inside;
                }
            }
        }
        // It got no CPU meanwhile, so the last answer is the best guess.
        self.was_spinning
    }

    /// Whether the innermost frame outside the system's libraries is in one of these.
    fn is_in(
        &mut self,
        libraries: &[&str],
        thread: ProcView,
        top: FrameRegisters,
        stack: &[u8],
    ) -> bool {
        let is_among = |names: &[&str], path: &str| {
            names.iter().any(|start| file_name(path).starts_with(start))
        };
        let Some(mapping) = self.mappings.at(top.return_address) else { return false };
        if !is_among(wait::SYSTEM_LIBRARIES, &mapping.path) {
            return is_among(libraries, &mapping.path);
        }
        let unwound = self.unwinder.unwind((thread, &self.mappings), top, stack);
        let caller = unwound.paths().find(|path| !is_among(wait::SYSTEM_LIBRARIES, path));
        caller.is_some_and(|path| is_among(libraries, path))
    }
}
