//! The signals that end a session, or that belong to the command that we started.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;
use std::{mem, ptr, thread};

use observer_host::target::Caller;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, DumpableBehavior};

const CAUGHT: [i32; 7] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGCHLD,
];
const STOPPING: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
/// These are never passed on. A shell must see us stop with the rest of the job, and the others are
/// about our own children and our own faults.
const OUR_OWN: [i32; 8] = [
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGCHLD,
    libc::SIGSEGV,
    libc::SIGBUS,
    libc::SIGILL,
    libc::SIGFPE,
];

/// Whether a SIGINT has come that a shell above us may be waiting to see the effect of.
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// Whether any thread has read a signal that asks to stop, since the session last heard of one.
static IS_ASKED_TO_STOP: AtomicBool = AtomicBool::new(false);
/// The pid of `run`'s command once a thread of its own reads the signals, and until then 0.
static COMMAND: AtomicU32 = AtomicU32::new(0);
/// How often, and how far apart, the session checks whether that thread has read a signal.
const READ_WAIT: (usize, Duration) = (200, Duration::from_millis(1));

#[derive(Clone, Copy)]
pub struct ReceivedSignal {
    pub number: i32,
    /// The sender's pid, or 0 for the kernel and for a process outside our pid namespace.
    pub sender: u32,
    /// True for a terminal's signals, among others.
    pub is_from_kernel: bool,
}

impl ReceivedSignal {
    pub fn asks_to_stop(self) -> bool {
        STOPPING.contains(&self.number)
    }

    /// Whether it should be passed on to the command. What the command sends to its parent should
    /// not, nor what our own writes and CPU time bring about.
    pub(crate) fn is_for(self, command: process::Pid) -> bool {
        let is_our_limit = self.is_from_kernel && self.number == libc::SIGXCPU;
        !is_our_limit && ![command.as_raw_pid() as u32, std::process::id()].contains(&self.sender)
    }

    pub(crate) fn is_hangup(self) -> bool {
        self.number == libc::SIGHUP
    }
}

/// The signals that the event loop acts on. Tests play them from a script.
pub(crate) trait SignalSource {
    /// Readable when a signal has come.
    fn descriptor(&self) -> Option<RawFd>;

    fn next(&self) -> Option<ReceivedSignal>;

    /// Whether a signal has asked to stop since the last call. One that another thread has read, or
    /// that is still unread, counts too.
    fn take_stop_request(&self) -> bool;
}

/// A `signalfd`, since a handler through tokio would not say who sent a signal.
pub struct Signals(File);

impl Signals {
    /// For the agent, to which SIGHUP means a reload, also under nohup.
    pub fn catch_with_hangup() -> io::Result<Self> {
        set_action(libc::SIGHUP, libc::SIG_DFL);
        Self::catch()
    }

    /// For `run`, which must die of no signal that is meant for its command.
    pub fn catch_for_command() -> io::Result<Self> {
        mask(libc::SIG_BLOCK, forwarded());
        Self::catch()
    }

    /// Must be called before any other thread exists.
    pub fn catch() -> io::Result<Self> {
        let is_under_nohup = is_ignored(libc::SIGHUP);
        // If this were ignored, the command's exit code would be thrown away.
        set_action(libc::SIGCHLD, libc::SIG_DFL);
        // Under nohup, a closed terminal must not end the session.
        let caught =
            || CAUGHT.into_iter().filter(|&signal| signal != libc::SIGHUP || !is_under_nohup);
        mask(libc::SIG_BLOCK, caught());
        Self::read(caught())
    }

    /// Makes only a system call, so it is safe between fork and exec.
    pub(crate) fn block_all() {
        mask(libc::SIG_BLOCK, 1..=libc::SIGRTMAX());
    }

    pub(crate) fn unblock(number: i32) {
        mask(libc::SIG_UNBLOCK, [number]);
    }

    /// Reads every signal that can be passed on to a command. They must be blocked already.
    pub(crate) fn read_all() -> io::Result<Self> {
        Self::read(forwarded())
    }

    /// From here on, a signal that the command sends, as by `trap 'kill 0' EXIT`, is no request to
    /// stop.
    pub(crate) fn set_command(pid: u32) {
        COMMAND.store(pid, Relaxed);
    }

    /// Reads SIGCHLD alone.
    pub fn read_exits() -> io::Result<Self> {
        Self::read([libc::SIGCHLD])
    }

    fn read(numbers: impl IntoIterator<Item = i32>) -> io::Result<Self> {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: the set outlives the call, and the descriptor is new.
        unsafe {
            match libc::signalfd(-1, &set_of(numbers), flags) {
                ..0 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(File::from_raw_fd(descriptor))),
            }
        }
    }

    /// A write past `ulimit -f` then fails as one to a full disk does, and does not kill us.
    pub fn survive_file_size_limit() {
        set_action(libc::SIGXFSZ, libc::SIG_IGN);
    }

    pub fn next(&self) -> Option<ReceivedSignal> {
        let mut info = [0i32; size_of::<libc::signalfd_siginfo>() / 4];
        (&self.0).read_exact(bytemuck::cast_slice_mut(&mut info)).ok()?;
        let [number, _, code, sender, ..] = info;
        let (sender, is_from_kernel) = (sender as u32, code == libc::SI_KERNEL);
        // A program that interrupts its own child knows why that ends.
        let is_from_parent = sender == std::os::unix::process::parent_id();
        if number == libc::SIGINT && (!is_from_parent || Caller::get().sudo_pid.is_some()) {
            IS_INTERRUPTED.store(true, Relaxed);
        }
        let received = ReceivedSignal { number, sender, is_from_kernel };
        // The command ignores what we were started ignoring, as under nohup.
        let command = COMMAND.load(Relaxed);
        let is_harmless = command != 0 && (sender == command || is_ignored(number));
        IS_ASKED_TO_STOP.fetch_or(received.asks_to_stop() && !is_harmless, Relaxed);
        Some(received)
    }

    /// Reads the signals that have come, up to the first that asks to stop.
    pub fn any_asks_to_stop(&self) -> bool {
        std::iter::from_fn(|| self.next()).any(ReceivedSignal::asks_to_stop)
    }

    /// A shell leaves its loop or its script at Ctrl-C only if its child has died of the signal.
    pub fn die_if_interrupted() {
        if IS_INTERRUPTED.load(Relaxed) {
            Self::die_of(libc::SIGINT);
        }
    }

    /// Returns only in the first process of a pid namespace, which cannot signal itself.
    pub fn die_of(number: i32) {
        let _ = io::stdout().flush();
        // A core of ours could take the place of the command's.
        let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        set_action(number, libc::SIG_DFL);
        Self::unblock(number);
        // SAFETY: it takes a number.
        unsafe { libc::raise(number) };
    }

    /// Waits for the other side of each socket to hang up, unless a signal asks to stop.
    pub fn wait_for_hangups<'a>(&self, sockets: impl Iterator<Item = BorrowedFd<'a>>) {
        for socket in sockets {
            let mut both =
                [PollFd::new(&socket, PollFlags::RDHUP), PollFd::new(&self.0, PollFlags::IN)];
            while poll(&mut both, None).is_err() || both[0].revents().is_empty() {
                if self.any_asks_to_stop() {
                    return;
                }
            }
        }
    }
}

impl SignalSource for Signals {
    fn descriptor(&self) -> Option<RawFd> {
        Some(self.0.as_raw_fd())
    }

    fn next(&self) -> Option<ReceivedSignal> {
        Signals::next(self)
    }

    fn take_stop_request(&self) -> bool {
        // Only the thread that reads a signal learns who sent it, so the forwarder gets a moment.
        let attempts = if COMMAND.load(Relaxed) == 0 { 0 } else { READ_WAIT.0 };
        for _ in (0..attempts).take_while(|_| is_stop_pending()) {
            thread::sleep(READ_WAIT.1);
        }
        let is_pending = is_stop_pending();
        IS_ASKED_TO_STOP.swap(false, Relaxed) || is_pending
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn is_ignored(number: i32) -> bool {
    // SAFETY: the structure is plain data, which the call only writes to.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(number, ptr::null(), &raw mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn is_stop_pending() -> bool {
    // SAFETY: the set is plain data, which the first call only writes to.
    unsafe {
        let mut pending = mem::zeroed();
        libc::sigpending(&raw mut pending);
        STOPPING.iter().any(|&signal| libc::sigismember(&raw const pending, signal) == 1)
    }
}

fn forwarded() -> impl Iterator<Item = i32> {
    (1..=libc::SIGRTMAX()).filter(|signal| !OUR_OWN.contains(signal))
}

/// Leaves out the signals that libc keeps for itself.
fn set_of(numbers: impl IntoIterator<Item = i32>) -> libc::sigset_t {
    // SAFETY: an all-zero set is empty, and `sigaddset` checks the number.
    unsafe {
        let mut set = mem::zeroed();
        for number in numbers {
            libc::sigaddset(&raw mut set, number);
        }
        set
    }
}

fn mask(how: i32, numbers: impl IntoIterator<Item = i32>) {
    // SAFETY: the set outlives the call.
    unsafe { libc::pthread_sigmask(how, &set_of(numbers), ptr::null_mut()) };
}

fn set_action(number: i32, action: libc::sighandler_t) {
    // SAFETY: its callers give SIG_DFL or SIG_IGN, so no handler is installed.
    unsafe { libc::signal(number, action) };
}
