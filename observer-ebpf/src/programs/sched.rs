//! Hooks: `sched_switch`, `sched_wakeup`, and the begin and end of direct and cgroup reclaim.
//!
//! Gives run-queue wait, off-CPU time, reclaim stalls, and each process's faults and IO bytes.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use observer_ebpf::{Accounted, Field, Hook, ProcessState};

use crate::kernel::{CONFIG, Ids, Task, current_task, now_ns, offset, setting};
use crate::state::{
    PROCESSES, THREADS, ThreadProbeState, add, add_time, current_thread, lookup, observed,
};
use crate::{files, hooks};

const TASK_RUNNING: u32 = 0;
const TASK_UNINTERRUPTIBLE: u32 = 0x2;

#[raw_tracepoint]
pub fn sched_switch(context: RawTracePointContext) -> i32 {
    if let Some((ids, process)) = observed()
        && let Some(thread) = current_thread(ids.pid)
    {
        hooks::count_hit(Hook::Scheduler, ids, process);
        thread.left_cpu_ns = now_ns();
        thread.woken_ns = 0;
        if setting(&CONFIG.pid_namespace) != 0 {
            process.host_pid = bpf_get_current_pid_tgid() >> 32;
        }
        let state: u32 = Task::current().get(Field::TaskState);
        thread.uninterruptible = state & TASK_UNINTERRUPTIBLE;
        if state == TASK_RUNNING && process.pace.task == current_task() {
            process.pace.queued_since_ns = thread.left_cpu_ns;
        }
        settle(ids, process, thread);
    }
    if let Some(thread) = lookup(&THREADS, &context.arg(2))
        && has_left_cpu(thread)
        && let Some(process) = lookup(&PROCESSES, &thread.pid)
    {
        // A thread that was never woken was preempted, and has been runnable all along.
        let runnable_ns = thread.woken_ns.max(thread.left_cpu_ns);
        let queued_ns = now_ns().saturating_sub(runnable_ns);
        add_time(&mut process.usage.run_queue, queued_ns);
        if process.pace.task == context.arg::<u64>(2) {
            process.pace.queued_since_ns = 0;
            process.pace.queued_ns += queued_ns;
        }
        if thread.woken_ns != 0 {
            let asleep_ns = runnable_ns - thread.left_cpu_ns;
            thread.asleep_ns += asleep_ns;
            add_time(&mut process.usage.off_cpu, asleep_ns);
            if thread.uninterruptible != 0 {
                add_time(&mut process.usage.uninterruptible, asleep_ns);
            }
        }
        thread.left_cpu_ns = 0;
    }
    0
}

/// False also if it left before the hooks were last detached, since it may have run meanwhile.
#[inline(always)]
fn has_left_cpu(thread: &ThreadProbeState) -> bool {
    thread.left_cpu_ns > hooks::attached_ns(Hook::Scheduler)
}

#[raw_tracepoint]
pub fn sched_wakeup(context: RawTracePointContext) -> i32 {
    if let Some(thread) = lookup(&THREADS, &context.arg(0))
        && has_left_cpu(thread)
    {
        thread.woken_ns = now_ns();
        if let Some(process) = lookup(&PROCESSES, &thread.pid)
            && process.pace.task == context.arg::<u64>(0)
        {
            process.pace.queued_since_ns = thread.woken_ns;
        }
    }
    0
}

#[raw_tracepoint]
pub fn reclaim_begin(_: RawTracePointContext) -> i32 {
    if let Some((ids, _)) = observed()
        && let Some(thread) = current_thread(ids.pid)
    {
        thread.reclaim_began_ns = now_ns();
    }
    0
}

#[raw_tracepoint]
pub fn reclaim_end(_: RawTracePointContext) -> i32 {
    if let Some((ids, process)) = observed()
        && let Some(thread) = current_thread(ids.pid)
        && thread.reclaim_began_ns != 0
    {
        add_time(&mut process.usage.reclaim, now_ns() - thread.reclaim_began_ns);
        thread.reclaim_began_ns = 0;
    }
    0
}

/// Adds what the kernel has counted for the current thread since last time to its process.
///
/// This costs a page fault nothing, and unlike the fault tracepoints it sees the faults that the
/// kernel takes on the thread's behalf, such as those of `MAP_POPULATE` and of pinning memory.
#[inline(always)]
pub fn settle(ids: Ids, process: &mut ProcessState, thread: &mut ThreadProbeState) {
    let now = own_counts();
    let before = core::mem::replace(&mut thread.settled, now);
    add_growth(process, &now, &before);

    // The kernel counts a fault when it is over, and only then says which kind it was.
    let major = now.major_faults != before.major_faults;
    if major && thread.fault_inode != 0 {
        files::count_major_fault(ids, thread);
    }
    if major || now.minor_faults != before.minor_faults {
        thread.fault_inode = 0;
    }
}

/// What the kernel has counted for the current thread.
#[inline(always)]
pub fn own_counts() -> Accounted {
    let task = Task::current();
    let io = |field| if offset(field) == 0 { 0 } else { task.get(field) };
    Accounted {
        minor_faults: task.get(Field::TaskMinorFaults),
        major_faults: task.get(Field::TaskMajorFaults),
        read_bytes: io(Field::TaskReadBytes),
        written_bytes: io(Field::TaskWriteBytes),
    }
}

/// Field by field, since the compiler would make `!=` a call to `memcmp`.
#[inline(always)]
pub fn differ(now: &Accounted, before: &Accounted) -> bool {
    let faults =
        (now.minor_faults ^ before.minor_faults) | (now.major_faults ^ before.major_faults);
    faults | (now.read_bytes ^ before.read_bytes) | (now.written_bytes ^ before.written_bytes) != 0
}

#[inline(always)]
pub fn add_growth(process: &mut ProcessState, now: &Accounted, before: &Accounted) {
    if differ(now, before) {
        let total = &mut process.usage.accounted;
        add(&mut total.minor_faults, now.minor_faults.saturating_sub(before.minor_faults));
        add(&mut total.major_faults, now.major_faults.saturating_sub(before.major_faults));
        add(&mut total.read_bytes, now.read_bytes.saturating_sub(before.read_bytes));
        add(&mut total.written_bytes, now.written_bytes.saturating_sub(before.written_bytes));
    }
}
