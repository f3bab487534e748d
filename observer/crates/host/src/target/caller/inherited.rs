//! The settings of a process that a command inherits, and that we or sudo change for ourselves.

use std::sync::OnceLock;
use std::{mem, ptr};

use procfs::process::{LimitValue, Process};
use rustix::fs::Mode;
use rustix::process;
use rustix::process::{Resource, Rlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// What sudo adds to the umask.
const SUDOS_UMASK: u32 = 0o022;
/// The kernel lowers the limit on the stack to this for a set-user-ID program.
const SUDOS_STACK_BYTES: u64 = 8 << 20;
const SIGNALS: std::ops::RangeInclusive<i32> = 1..=64;

static AT_START: OnceLock<InheritedSettings> = OnceLock::new();

/// Runs before `main`, by which time Rust's runtime has set SIGPIPE to be ignored.
#[used]
#[unsafe(link_section = ".init_array")]
static RECORD: extern "C" fn() = {
    extern "C" fn record() {
        InheritedSettings::at_start();
    }
    record
};

#[derive(Clone, Copy)]
pub(super) struct InheritedSettings {
    ignored: libc::sigset_t,
    blocked: libc::sigset_t,
    niceness: Option<i32>,
    cpus: Option<CpuSet>,
    open_files: Rlimit,
    stack: Rlimit,
    umask: Mode,
}

impl InheritedSettings {
    pub fn at_start() -> Self {
        *AT_START.get_or_init(Self::now)
    }

    fn now() -> Self {
        // SAFETY: all are plain data, which the calls only write to. An all-zero set is empty.
        let (ignored, blocked) = unsafe {
            let (mut ignored, mut blocked) = mem::zeroed();
            libc::sigprocmask(libc::SIG_BLOCK, ptr::null(), &raw mut blocked);
            for number in SIGNALS {
                let mut action: libc::sigaction = mem::zeroed();
                libc::sigaction(number, ptr::null(), &raw mut action);
                if action.sa_sigaction == libc::SIG_IGN {
                    libc::sigaddset(&raw mut ignored, number);
                }
            }
            (ignored, blocked)
        };
        let umask = process::umask(Mode::empty());
        process::umask(umask);
        Self {
            ignored,
            blocked,
            niceness: process::getpriority_process(None).ok(),
            cpus: sched_getaffinity(None).ok(),
            open_files: process::getrlimit(Resource::Nofile),
            stack: process::getrlimit(Resource::Stack),
            umask,
        }
    }

    /// Takes the settings of sudo's parent, where ours are what sudo would have made of them.
    pub fn undo_sudo(&mut self, parent: &Process) {
        if let Some(umask) = parent.status().ok().and_then(|status| status.umask)
            && umask | SUDOS_UMASK == self.umask.bits()
        {
            self.umask = Mode::from_bits_retain(umask);
        }
        if let Ok(limits) = parent.limits()
            && self.stack.current == Some(SUDOS_STACK_BYTES)
        {
            self.stack.current = match limits.max_stack_size.soft_limit {
                LimitValue::Unlimited => None,
                LimitValue::Value(bytes) => Some(bytes.max(SUDOS_STACK_BYTES)),
            };
        }
    }

    /// Makes only system calls. A setting that is refused is no reason not to run the command.
    pub fn apply(&self) {
        process::umask(self.umask);
        let _ = process::setrlimit(Resource::Nofile, self.open_files);
        let _ = process::setrlimit(Resource::Stack, self.stack);
        if let Some(niceness) = self.niceness {
            let _ = process::setpriority_process(None, niceness);
        }
        // To set it needlessly would keep the command from CPUs that its cgroup gets later.
        if let Some(cpus) = self.cpus.filter(|&cpus| sched_getaffinity(None) != Ok(cpus)) {
            let _ = sched_setaffinity(None, &cpus);
        }
        // SAFETY: the sets outlive the calls, and no handler is installed.
        unsafe {
            for number in SIGNALS {
                let is_ignored = libc::sigismember(&raw const self.ignored, number) == 1;
                libc::signal(number, if is_ignored { libc::SIG_IGN } else { libc::SIG_DFL });
            }
            libc::sigprocmask(libc::SIG_SETMASK, &raw const self.blocked, ptr::null_mut());
        }
    }
}
