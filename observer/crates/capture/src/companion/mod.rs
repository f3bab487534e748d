//! The companion: a small process beside each command of ours, with its user and process group.
//!
//! It has two jobs. It receives whatever signal is sent to the whole group or cgroup, and so tells
//! us which of ours the command has had already. And it outlives us, so it can clean up after an
//! observer that was killed. Its standard input is a socket, on which we send
//! [`CompanionRequest`]s.

mod forward;
mod process;
mod survivors;

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use observer_host::monotonic_ns;
use observer_host::target::{Caller, start_ticks};
use observer_model::Pid;
use serde::{Deserialize, Serialize};

pub use self::forward::SignalForwarder;
pub use self::process::serve;
use crate::markers::CommandMarkerFile;
use crate::signals::Signals;

/// Differs from the observer's name, so that `pkill stormlog-observe` spares the companion.
const NAME: &CStr = c"job-companion";
/// The companion answers within milliseconds, unless it was stopped.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// What becomes of a command and its descendants once we have gone.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum OrphanPolicy {
    KeepRunning,
    /// They get SIGTERM, and SIGKILL after this long.
    End {
        grace: Duration,
    },
}

/// The first message. The marker file's name is a secret, so it cannot be an argument.
#[derive(Serialize, Deserialize)]
struct CompanionSetup {
    command: Pid,
    start_ticks: u64,
    markers: Option<OsString>,
    orphans: OrphanPolicy,
}

#[derive(Serialize, Deserialize)]
enum CompanionRequest {
    /// The answer is a [`SignalReceipt`].
    Signal(i32),
    RunIfKilled(Vec<OsString>),
    DiscardMarkers,
}

/// When the companion last received a signal, and from whom. All zero if it never has.
#[derive(Clone, Copy, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct SignalReceipt {
    at_ns: u64,
    sender: u64,
}

/// Drop it once the command has ended. The marker file goes when its last process has.
pub struct Companion {
    pub markers: io::Result<CommandMarkerFile>,
    /// If the companion could not start, the command still runs.
    connection: io::Result<Mutex<CompanionConnection>>,
}

struct CompanionConnection {
    process: Child,
    socket: UnixStream,
    /// Answers that have not been read. One may come after its asker has given up.
    pending_answers: u32,
}

impl Companion {
    /// Call before the command is released.
    pub fn start(
        (command, words): (Pid, &[OsString]),
        markers: io::Result<CommandMarkerFile>,
        orphans: OrphanPolicy,
    ) -> Self {
        let setup = CompanionSetup {
            command,
            start_ticks: start_ticks(command).unwrap_or_default(),
            markers: markers.as_ref().ok().map(|file| file.path().into()),
            orphans,
        };
        Self { connection: CompanionConnection::start(words, &setup).map(Mutex::new), markers }
    }

    /// Why the companion could not start.
    pub fn error(&self) -> Option<&io::Error> {
        self.connection.as_ref().err()
    }

    /// These words are run, as the caller, if we die before this is dropped.
    pub fn run_if_killed(&self, words: Vec<OsString>) {
        self.tell(&CompanionRequest::RunIfKilled(words));
    }

    /// Has the companion empty the marker file from now on, since nothing will read it.
    pub fn discard_markers(&self) {
        self.tell(&CompanionRequest::DiscardMarkers);
    }

    /// Whether the command's process group was sent this signal within this long.
    pub fn has_received(&self, number: i32, within: Duration) -> bool {
        let since_ns = monotonic_ns().saturating_sub(within.as_nanos() as u64);
        self.receipt(number).is_some_and(|receipt| receipt.at_ns > since_ns)
    }

    /// `None` if it does not answer.
    fn receipt(&self, number: i32) -> Option<SignalReceipt> {
        self.connection()?.ask(number).ok()
    }

    fn tell(&self, request: &CompanionRequest) {
        if let Some(mut connection) = self.connection() {
            // It may have been killed.
            let _ = connection.send(request);
        }
    }

    fn connection(&self) -> Option<MutexGuard<'_, CompanionConnection>> {
        Some(self.connection.as_ref().ok()?.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for Companion {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.run_if_killed(Vec::new());
        }
        let stays = self.connection().is_some_and(|mut connection| connection.hang_up());
        if let (true, Ok(markers)) = (stays, &mut self.markers) {
            markers.leave();
        }
    }
}

impl CompanionConnection {
    fn start(words: &[OsString], setup: &CompanionSetup) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        socket.set_write_timeout(Some(ANSWER_TIMEOUT))?;
        let mut command = our_program()?;
        // With the command's words, `pkill -f train.py` reaches all three of us.
        command.arg0(&*NAME.to_string_lossy()).args(["companion", "--"]).args(words);
        command.stdin(OwnedFd::from(theirs)).stderr(Stdio::null());
        let block = || {
            Signals::block_all();
            Ok(())
        };
        // SAFETY: the closure only makes a system call.
        unsafe { command.pre_exec(block) };
        let mut connection = Self { process: command.spawn()?, socket, pending_answers: 0 };
        connection.send(setup)?;
        // Once it answers, it times each signal as that comes. One that is only slow is kept.
        match connection.ask(libc::SIGTERM) {
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(cause),
            _ => Ok(connection),
        }
    }

    fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.socket.write_all(&serde_json::to_vec(message)?)
    }

    fn ask(&mut self, number: i32) -> io::Result<SignalReceipt> {
        self.send(&CompanionRequest::Signal(number))?;
        self.pending_answers += 1;
        self.last_answer()
    }

    fn last_answer(&mut self) -> io::Result<SignalReceipt> {
        let mut receipt = SignalReceipt::default();
        while self.pending_answers > 0 {
            self.socket.read_exact(bytemuck::bytes_of_mut(&mut receipt))?;
            self.pending_answers -= 1;
        }
        Ok(receipt)
    }

    /// True if the companion stays for processes that have outlived the command. It says so with
    /// one byte.
    fn hang_up(&mut self) -> bool {
        let _ = self.socket.shutdown(Shutdown::Write);
        let answer = self.last_answer().and_then(|_| self.socket.read_exact(&mut [0]));
        let has_gone = answer.is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock);
        if has_gone {
            // The first process of a container often reaps no orphans.
            let _ = self.process.kill().and_then(|()| self.process.wait());
        }
        !has_gone
    }
}

/// It is run through the dynamic loader, so that `pidof` and `killall` do not take it for the
/// observer. A signal to the two of us would pass for one to the whole job.
fn our_program() -> io::Result<Command> {
    let loader = loader();
    let mut command = Caller::get().command(loader.unwrap_or("/proc/self/exe".as_ref()));
    // The loader needs a way to our file, which may be in a folder that is closed to the user.
    command.args(loader.map(|_| "/proc/self/fd/1")).stdout(File::open("/proc/self/exe")?);
    Ok(command)
}

/// `None` in a static build.
fn loader() -> Option<&'static OsStr> {
    // SAFETY: the structure is plain data. The name is terminated, and lives as long as the loader.
    unsafe {
        let (base, mut info) = (libc::getauxval(libc::AT_BASE), std::mem::zeroed());
        let is_found = libc::dladdr(base as *const _, &raw mut info) != 0;
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()))
    }
}
