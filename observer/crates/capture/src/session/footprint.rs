//! The observer's own use of the machine: measuring it, and keeping it out of the job's way.

use std::sync::OnceLock;

use observer_host::target::View;
use observer_model::{Overhead, Pid, SECOND_NS};
use rustix::process::{
    Resource, Rlimit, {self},
};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// Probes go on a new library, and a window ends, only as fast as this thread is woken.
const NICENESS: i32 = -10;
/// The first processes of a job are its launcher and its ranks.
const MAX_PROCESSES: usize = 64;

/// All of it may fail. A command of ours inherits none of it.
pub fn prepare() {
    let _ = process::setpriority_process(None, NICENESS);
    // A perf link is a descriptor for each function of each library of each process.
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// For a thread that has inherited the priority which attaching needs.
pub fn step_back() {
    let _ = process::setpriority_process(None, 0);
}

/// Gives the system what our allocator would keep for later.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Call before any other thread exists. With a heap for each of hundreds of threads, most of the
/// memory that we hold would be free.
pub fn share_heaps() {
    #[cfg(target_env = "gnu")]
    // SAFETY: both take numbers. Setting the second keeps it from growing.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

pub fn cpu_ns() -> u64 {
    let cpu = clock_gettime(ClockId::ProcessCPUTime);
    cpu.tv_sec as u64 * SECOND_NS + cpu.tv_nsec as u64
}

pub fn measure(overhead: Overhead) -> Overhead {
    let status = procfs::process::Process::myself().and_then(|it| it.status()).ok();
    let bytes = |kib: Option<u64>| kib.unwrap_or(0) * 1024;
    Overhead {
        observer_cpu_ns: cpu_ns(),
        observer_rss_bytes: bytes(status.as_ref().and_then(|it| it.vmrss)),
        observer_peak_rss_bytes: bytes(status.and_then(|it| it.vmhwm)),
        ..overhead
    }
}

pub(super) struct Affinity {
    allowed: CpuSet,
    current: CpuSet,
}

impl Affinity {
    pub fn new() -> Self {
        // An earlier one may have narrowed it.
        static AT_FIRST: OnceLock<CpuSet> = OnceLock::new();
        let current = sched_getaffinity(None).unwrap_or_default();
        Self { allowed: *AT_FIRST.get_or_init(|| current), current }
    }

    /// Moves our threads to the CPUs that none of these processes may use, if there are any.
    pub fn avoid(&mut self, pids: impl Iterator<Item = Pid>) {
        let mut free = self.allowed;
        let mut jobs =
            pids.take(MAX_PROCESSES).filter_map(|pid| sched_getaffinity(Some(task(pid.0)?)).ok());
        while free.count() > 0
            && let Some(job) = jobs.next()
        {
            (0..CpuSet::MAX_CPU).filter(|&cpu| job.is_set(cpu)).for_each(|cpu| free.unset(cpu));
        }
        let wanted = if free.count() > 0 { free } else { self.allowed };
        if std::mem::replace(&mut self.current, wanted) != wanted {
            // A thread may have ended meanwhile.
            View::threads(Pid(std::process::id()))
                .for_each(|it| _ = sched_setaffinity(task(it.tid), &wanted));
        }
    }
}

fn task(id: u32) -> Option<process::Pid> {
    process::Pid::from_raw(id.try_into().ok()?)
}
