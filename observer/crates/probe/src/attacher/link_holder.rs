//! Handing perf links to a child process, so that the observer's exit does not wait for each in
//! turn.

use std::io::{PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{fs, io, thread};

use observer_host::target::ProcView;

const TRACER_POLL: Duration = Duration::from_millis(200);

/// Forks a child that shares our links, which makes closing them here instant. Once the result is
/// dropped, or we die, and none of the `traced` threads has a tracer, the child exits and the kernel
/// detaches them as it goes.
pub(crate) fn start(traced: &[ProcView]) -> io::Result<PipeWriter> {
    let (mut gate_reader, gate) = io::pipe()?;
    let mut others = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")?.flatten() {
        let target = fs::read_link(entry.path()).unwrap_or_default();
        let is_link = ["anon_inode:bpf_link", "anon_inode:bpf-link"]
            .iter()
            .any(|name| target.as_os_str() == *name);
        let number = entry.file_name().to_string_lossy().parse::<i32>().ok();
        others.extend(number.filter(|&fd| !is_link && fd != gate_reader.as_raw_fd()));
    }
    // SAFETY: the child takes no lock but the allocator's, which a fork leaves usable, and leaves by `_exit`.
    unsafe {
        if libc::fork() == 0 {
            // Whoever reads our output, or waits for our lock, must not wait for this.
            for &descriptor in &others {
                libc::close(descriptor);
            }
            let _ = gate_reader.read(&mut [0]);
            while traced.iter().any(|thread| thread.tracer().is_some()) {
                thread::sleep(TRACER_POLL);
            }
            libc::_exit(0);
        }
    }
    Ok(gate)
}
