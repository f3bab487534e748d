//! Taking system calls away from a program, as a container runtime does.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter};

/// `bpf` and `perf_event_open` then end in `action`, one of `SECCOMP_RET_*`.
pub fn forbid_loading(command: &mut Command, action: u32) -> &mut Command {
    let statement = |code: u32, jump_if_true, operand| sock_filter {
        code: code as u16,
        jt: jump_if_true,
        jf: 0,
        k: operand,
    };
    let mut filter = [
        statement(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        statement(BPF_JMP | BPF_JEQ, 2, libc::SYS_bpf as u32),
        statement(BPF_JMP | BPF_JEQ, 1, libc::SYS_perf_event_open as u32),
        statement(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        statement(BPF_RET, 0, action),
    ];
    let install = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: the program outlives the call.
        match unsafe {
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(install) }
}
