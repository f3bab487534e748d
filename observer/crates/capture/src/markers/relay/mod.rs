//! Passing a command's output on, and reporting the lines that match `--mark`.
//!
//! Each stream goes through a process of its own, so that the command does not notice if the
//! observer stalls or dies. A relay's standard input is what the command writes, its standard
//! output is our stream, and its standard error is a socket to us. On that it sends one byte when
//! it is ready, and then a [`RelayMessage`] for each match. When we shut our side, it passes on
//! what the command has written so far, and shuts its own.

mod channel;
mod process;
mod rule;

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use observer_host::target::User;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub use self::process::serve;
pub use self::rule::MarkRule;
use super::losses::{LossCause, MarkerLosses};

/// Differs from the observer's name, so that `pkill stormlog-observe` spares the relay.
const NAME: &std::ffi::CStr = c"mark-relay";
/// More than a socket holds.
const MESSAGES_PER_READ: usize = 512;
/// A relay that is not held up needs a millisecond.
const LAST_MATCH_WAIT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// A relay whose stream has closed is gone by then. One that a descendant keeps busy is left.
const EXIT_WAIT: Duration = Duration::from_millis(50);

/// The time by the wall clock, the rule's index, and how many matches before it found no room.
type RelayMessage = [u64; 3];
/// In place of the index: the count is of bytes that could not be passed on.
const UNWRITTEN: u64 = u64::MAX;

#[derive(Default)]
pub struct Relays {
    children: Vec<Child>,
    sockets: Vec<Arc<UnixStream>>,
    /// The phase of each rule.
    phases: Arc<[String]>,
}

impl Relays {
    /// Also gives the command's standard output and error. Without rules there is no relay.
    pub fn start(
        rules: &[MarkRule],
        user: Option<&User>,
    ) -> io::Result<(Self, Option<[OwnedFd; 2]>)> {
        if rules.is_empty() {
            return Ok((Self::default(), None));
        }
        let phases = rules.iter().map(|rule| rule.phase.clone()).collect();
        let mut relays = Self { children: Vec::new(), sockets: Vec::new(), phases };
        let output = relays.add(io::stdout().as_fd(), rules, user)?;
        // Two relays to one place would change the order of the lines.
        let error = match channel::are_one(io::stdout(), io::stderr())? {
            true => output.try_clone()?,
            false => relays.add(io::stderr().as_fd(), rules, user)?,
        };
        Ok((relays, Some([output, error])))
    }

    fn add(
        &mut self,
        stream: BorrowedFd,
        rules: &[MarkRule],
        user: Option<&User>,
    ) -> io::Result<OwnedFd> {
        let (reader, writer) = channel::like(stream)?;
        let (mut socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(&*NAME.to_string_lossy()).arg("relay").current_dir("/");
        if let Some(user) = user {
            // Or the command could not open /dev/stdout.
            fchown(&writer, Some(user.uid), None)?;
            command.arg(format!("--user={},{}", user.uid, user.gid));
        }
        command.arg("--").args(rules.iter().map(|rule| format!("{}={}", rule.pattern, rule.phase)));
        // It inherits our blocked signals, so neither Ctrl-C nor a SIGTERM to the group ends it.
        command.stdin(reader).stdout(stream.try_clone_to_owned()?).stderr(OwnedFd::from(theirs));
        self.children.push(command.spawn()?);
        drop(command);
        let mut first = [1];
        socket.read_exact(&mut first)?;
        if first != [0] {
            let mut said = String::from(char::from(first[0]));
            socket.read_to_string(&mut said)?;
            return Err(io::Error::other(said.trim()));
        }
        socket.set_nonblocking(true)?;
        self.sockets.push(socket.into());
        Ok(writer)
    }

    pub(super) fn matches(&self) -> impl Iterator<Item = MatchReceiver> {
        self.sockets
            .iter()
            .map(|socket| MatchReceiver { socket: socket.clone(), phases: self.phases.clone() })
    }

    /// Call once the command has exited, so that its last lines count. Whoever reads our streams
    /// can hold a relay up for any time, so this does not wait for long.
    pub fn wait_for_matches(&self) {
        for socket in self.drain() {
            let _ = poll(&mut [PollFd::new(&socket, PollFlags::RDHUP)], Some(&LAST_MATCH_WAIT));
        }
    }

    /// Call once the command has exited. Each of these hangs up when all that the command wrote has
    /// been passed on, even if a descendant keeps the stream open.
    pub fn drain(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        for socket in &self.sockets {
            // This fails if the relay has ended, which is as good.
            let _ = socket.shutdown(Shutdown::Write);
        }
        self.sockets.iter().map(AsFd::as_fd)
    }
}

/// Reaps the relays, since the first process of a container often reaps no orphans.
impl Drop for Relays {
    fn drop(&mut self) {
        let start = Instant::now();
        for child in &mut self.children {
            while matches!(child.try_wait(), Ok(None)) && start.elapsed() < EXIT_WAIT {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

/// What one relay reports.
pub(super) struct MatchReceiver {
    socket: Arc<UnixStream>,
    phases: Arc<[String]>,
}

pub(super) struct OutputMatch {
    pub time_ns: u64,
    /// `None` if the message only reports output that was lost.
    pub phase: Option<String>,
    lost: u64,
}

impl MatchReceiver {
    /// False once no more will come.
    pub fn read(&self, out: &mut Vec<OutputMatch>) -> bool {
        let mut messages = [RelayMessage::default(); MESSAGES_PER_READ];
        let bytes = match (&*self.socket).read(bytemuck::cast_slice_mut(&mut messages)) {
            Ok(bytes) => bytes,
            Err(cause) => return cause.kind() == io::ErrorKind::WouldBlock,
        };
        for &[time_ns, rule, lost] in &messages[..bytes / size_of::<RelayMessage>()] {
            let phase = self.phases.get(rule as usize).cloned();
            out.push(OutputMatch { time_ns, phase, lost });
        }
        bytes > 0
    }
}

impl AsFd for MatchReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl OutputMatch {
    pub fn note_loss(&self, losses: &mut MarkerLosses) {
        if self.phase.is_none() {
            let words =
                || "some of the command's output could not be written, as on a full disk".into();
            losses.note(LossCause::OutputLost, self.lost, words);
        } else if self.lost > 0 {
            let words = || "lines matched --mark faster than they were taken".into();
            losses.note(LossCause::MatchesLost, self.lost, words);
        }
    }
}
