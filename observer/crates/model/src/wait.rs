//! What a thread waits for, as far as its stack tells.

use crate::parts::bare_name;
use crate::{Frame, Wait, WaitKind};

/// The starts of file names.
pub const GPU_LIBRARIES: &[&str] = &["libcuda.", "libcudart", "libamdhip", "libhsa-runtime"];
const COLLECTIVE_LIBRARIES: &[&str] = &["libnccl.", "librccl."];
pub const SYSTEM_LIBRARIES: &[&str] =
    &["libc.", "libc-", "libpthread", "libstdc++", "libgcc", "ld-", "[vdso]"];

/// The files of `torch.distributed` whose functions return only once the other ranks have come.
const PYTHON_FILES: &[&str] =
    &["torch/distributed/distributed_c10d.py", "torch/distributed/rendezvous.py"];
/// The starts of functions that wait for other ranks, each with what it is called in a finding. The
/// threads that these libraries keep for themselves are in none of them while they are idle.
const COLLECTIVES: &[(&str, &str)] = &[
    ("gloo::allreduce", "all_reduce"),
    ("gloo::allgather", "all_gather"),
    ("gloo::alltoall", "all_to_all"),
    ("gloo::broadcast", "broadcast"),
    ("gloo::reduce", "reduce"),
    ("gloo::gather", "gather"),
    ("gloo::scatter", "scatter"),
    ("gloo::barrier", "barrier"),
    ("c10d::ProcessGroupGloo::RecvWork::wait", "recv"),
    ("c10d::ProcessGroupGloo::SendWork::wait", "send"),
    ("ncclAllReduce", "all_reduce"),
    ("ncclAllGather", "all_gather"),
    ("ncclReduceScatter", "reduce_scatter"),
    ("ncclBroadcast", "broadcast"),
    ("ncclCommInitRank", "ncclCommInitRank"),
    ("ncclCommSplit", "ncclCommSplit"),
    ("ncclGroupEnd", UNNAMED),
    ("c10d::Work::wait", UNNAMED),
    ("c10d::ProcessGroupNCCL::WorkNCCL::wait", UNNAMED),
    ("c10d::Reducer::finalize_backward", "all_reduce"),
];
/// For a wait that could be for any collective.
pub const UNNAMED: &str = "a collective";
/// Parts of the names of GPU calls that load code, and the libraries that then compile it.
const LOADS: &[&str] = &["ModuleLoad", "LibraryLoad", "cuLink"];
const COMPILERS: &[&str] = &["libnvidia-ptxjit", "libnvidia-nvvm", "libnvrtc", "libamd_comgr"];
/// Parts of the names of libc's functions that wait for a descriptor.
const INPUT: &[&str] = &["poll", "select", "accept", "recv", "read"];
/// The starts of the names of a process group's threads.
const GROUP_THREADS: &[&str] = &["pt_gloo", "gloo_", "pt_nccl", "NCCL"];

/// Tells what a thread with these stacks waits for. Both stacks are innermost first.
pub fn of(python: &[Frame], native: &[Frame]) -> Option<Wait> {
    let wait = |kind, function: &str| Wait { kind, function: function.into() };
    let collective = in_torch_distributed(python).or_else(|| in_collective(native));
    (collective.map(|function| wait(WaitKind::Collective, function)))
        .or_else(|| Some(wait(WaitKind::Gpu, &native[gpu_call(native)?].function)))
        .or_else(|| waits_for_worker(python).then(|| wait(WaitKind::Worker, "a DataLoader")))
        .or_else(|| Some(wait(WaitKind::Input, for_input(native)?)))
}

fn in_torch_distributed(python: &[Frame]) -> Option<&str> {
    let is_inside = |frame: &&Frame| {
        frame
            .file
            .as_ref()
            .is_some_and(|file| PYTHON_FILES.iter().any(|ending| file.ends_with(ending)))
    };
    Some(&python.iter().rfind(is_inside)?.function)
}

fn waits_for_worker(python: &[Frame]) -> bool {
    python.iter().any(|frame| {
        bare_name(frame) == "_try_get_data"
            && frame.file.as_ref().is_some_and(|file| file.ends_with("utils/data/dataloader.py"))
    })
}

fn in_collective(native: &[Frame]) -> Option<&'static str> {
    native.iter().find_map(|frame| {
        // Each of NCCL's functions has a twin at the same address, for profilers.
        let function = frame.function.strip_prefix('p').unwrap_or(&frame.function);
        Some(COLLECTIVES.iter().find(|(start, _)| function.starts_with(start))?.1)
    })
}

/// Where the job's own code called a GPU library. The driver's threads have no such caller, and a
/// query returns at once.
fn gpu_call(native: &[Frame]) -> Option<usize> {
    let index = native.iter().rposition(|frame| is_from(frame, GPU_LIBRARIES))?;
    let function = &native[index].function;
    let has_caller = native[index + 1..].iter().any(|frame| !is_system(frame));
    let is_wait = function.contains("Synchronize") || has_caller && !function.contains("Query");
    (is_wait && !is_compiling(native)).then_some(index)
}

/// Whether the thread loads or compiles GPU code, which can take minutes in one call.
pub fn is_compiling(native: &[Frame]) -> bool {
    let loads = |frame: &Frame| LOADS.iter().any(|name| frame.function.contains(name));
    native
        .iter()
        .any(|frame| is_from(frame, COMPILERS) || is_from(frame, GPU_LIBRARIES) && loads(frame))
}

fn for_input(native: &[Frame]) -> Option<&str> {
    let mut functions =
        native.iter().take_while(|frame| is_system(frame)).map(|frame| &*frame.function);
    functions
        .find(|name| !name.contains("thread") && INPUT.iter().any(|input| name.contains(input)))
}

/// Whether it is a Python thread that waits for input, and not for a pool's or a loader's pipe.
pub fn is_listening(python: &[Frame], native: &[Frame]) -> bool {
    let is_pool =
        |frame: &Frame| frame.file.as_ref().is_some_and(|file| file.contains("/multiprocessing/"));
    // A process that a pool started has its frames at the outer end.
    !python.is_empty() && !python.iter().take(3).any(is_pool) && for_input(native).is_some()
}

/// A native stack without the inner frames that differ each time a spinning thread is read.
pub fn steady_part(native: &[Frame]) -> &[Frame] {
    &native[gpu_call(native)
        .unwrap_or_else(|| native.iter().take_while(|frame| is_system(frame)).count())..]
}

pub fn is_collective_library(file_name: &str) -> bool {
    COLLECTIVE_LIBRARIES.iter().any(|start| file_name.starts_with(start))
}

pub fn is_group_thread(name: &str) -> bool {
    GROUP_THREADS.iter().any(|start| name.starts_with(start))
}

pub fn is_system(frame: &Frame) -> bool {
    is_from(frame, SYSTEM_LIBRARIES)
}

pub fn is_from(frame: &Frame, libraries: &[&str]) -> bool {
    let name = frame.module.as_deref().and_then(|path| path.rsplit('/').next());
    name.is_some_and(|name| libraries.iter().any(|start| name.starts_with(start)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{native, python_frame};

    fn told(python: &[Frame], words: &str) -> Option<(WaitKind, String)> {
        of(python, &native(words)).map(|wait| (wait.kind, wait.function))
    }

    #[test]
    fn a_call_into_the_driver_is_a_wait_and_the_drivers_own_thread_is_not() {
        let call = "now@[vdso] 0x1@libcuda.so.1 cuLaunchKernel@libcuda.so.1 main@app";
        assert_eq!(told(&[], call), Some((WaitKind::Gpu, "cuLaunchKernel".into())));
        assert_eq!(steady_part(&native(call)), &native(call)[2..]);
        assert_eq!(told(&[], "wait@libc.so.6 0x1@libcuda.so.1 start_thread@libc.so.6"), None);
        assert_eq!(told(&[], &format!("0x2@libnvidia-ptxjitcompiler.so.1 {call}")), None);
        assert_eq!(told(&[], "cuEventQuery@libcuda.so.1 watch@libtorch_cuda.so"), None);
    }

    #[test]
    fn the_outermost_function_of_torch_distributed_names_the_collective() {
        let file = "/venv/torch/distributed/distributed_c10d.py";
        let python = [python_frame(file, 1, "broadcast"), python_frame(file, 2, "send_objects")];
        assert_eq!(told(&python, ""), Some((WaitKind::Collective, "send_objects".into())));
        let launcher = [python_frame("/venv/torch/distributed/run.py", 1, "main")];
        assert_eq!(told(&launcher, "c10d::ProcessGroupGloo::runLoop(int)@libtorch_cpu.so"), None);
        let worker = "gloo::allreduce(Options)@libtorch_cpu.so";
        assert_eq!(told(&[], worker), Some((WaitKind::Collective, "all_reduce".into())));
    }

    #[test]
    fn a_server_waits_for_input_and_a_lock_does_not() {
        assert_eq!(told(&[], "epoll_wait@libc.so.6 main@app").unwrap().0, WaitKind::Input);
        let listens =
            |file| is_listening(&[python_frame(file, 1, "wait")], &native("poll@libc.so.6"));
        assert!(listens("/lib/selectors.py") && !listens("/lib/multiprocessing/connection.py"));
        assert_eq!(told(&[], "pthread_cond_wait@libc.so.6 read_all@app"), None);
    }
}
