//! The relay process.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant, SystemTime};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::rule::{LineMatcher, MarkRule};
use super::{NAME, RelayMessage, UNWRITTEN, channel};
use crate::signals::Signals;

/// What a pipe holds, and more than a terminal does.
const PIECE_BYTES: usize = 64 << 10;
/// A line is often written in parts, so one that has no end is matched only after this long.
const PROMPT_WAIT: Duration = Duration::from_millis(20);
/// The same rule is reported again only after this long, for when something else began a phase.
const REPEAT_WAIT: Duration = Duration::from_millis(250);
/// How long the last match, if it found no room, waits before it is sent again.
const RETRY_WAIT: Duration = Duration::from_millis(20);

/// Runs until every writer has closed the stream, or its reader has. `user` is a uid and a gid.
pub fn serve(rules: Vec<MarkRule>, user: Option<(u32, u32)>) -> io::Result<()> {
    thread::set_name(NAME)?;
    drop_privileges(user)?;
    let own = |fd: BorrowedFd| fd.try_clone_to_owned();
    let (input, output) = (own(io::stdin().as_fd())?.into(), own(io::stdout().as_fd())?.into());
    let mut socket = UnixStream::from(own(io::stderr().as_fd())?);
    follow_size()?;
    rustix::io::ioctl_fionbio(&input, true)?;
    socket.write_all(&[0])?;
    socket.set_nonblocking(true)?;
    let reporter = Some(MatchReporter::new(socket, rules));
    RelayProcess { input, output, buffer: vec![0; PIECE_BYTES], reporter }.run();
    Ok(())
}

fn drop_privileges(user: Option<(u32, u32)>) -> io::Result<()> {
    if let Some((uid, gid)) = user {
        thread::set_thread_groups(&[])?;
        thread::set_thread_gid(Gid::from_raw(gid))?;
        thread::set_thread_uid(Uid::from_raw(uid))?;
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    Ok(thread::set_no_new_privs(true)?)
}

/// Keeps the command's terminal the size of the real one.
fn follow_size() -> io::Result<()> {
    extern "C" fn resize(_: i32) {
        // SAFETY: both stay open for as long as the process lives.
        let [input, output] = [0, 1].map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
        // A terminal that has gone has no size.
        let _ = channel::copy_size(output, input);
    }
    Signals::unblock(libc::SIGWINCH);
    // SAFETY: the handler makes two system calls, which do not go through `errno`.
    let failed = io::stdin().is_terminal()
        && unsafe { libc::signal(libc::SIGWINCH, resize as *const () as usize) } == libc::SIG_ERR;
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}

struct RelayProcess {
    input: File,
    output: File,
    buffer: Vec<u8>,
    /// `None` once the observer has shut its side of the socket, or has died.
    reporter: Option<MatchReporter>,
}

impl RelayProcess {
    fn run(mut self) {
        loop {
            let socket = self.reporter.as_ref().map(|reporter| reporter.socket.as_fd());
            let all = [self.input.as_fd()].into_iter().chain(socket);
            let mut all = Vec::from_iter(all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
            let left = self.reporter.as_ref().and_then(MatchReporter::wait);
            // An interrupted wait only leads to another turn.
            let _ = poll(&mut all, left.and_then(|left| left.try_into().ok()).as_ref());
            let is_asked = all.get(1).is_some_and(|socket| !socket.revents().is_empty());
            let is_open = if is_asked { self.drain() } else { self.pass_on().is_some() };
            if let Some(reporter) = &mut self.reporter {
                reporter.catch_up(is_asked || !is_open);
            }
            if let Some(reporter) = self.reporter.take_if(|_| is_asked) {
                let _ = reporter.socket.shutdown(Shutdown::Both);
            }
            if !is_open {
                return;
            }
        }
    }

    /// Passes on what is waiting, and little of what a descendant goes on writing. False at the
    /// end.
    fn drain(&mut self) -> bool {
        let mut left =
            rustix::io::ioctl_fionread(&self.input).unwrap_or(0) as usize + 2 * PIECE_BYTES;
        while left > 0 {
            match self.pass_on() {
                None => return false,
                Some(0) => break,
                Some(passed) => left = left.saturating_sub(passed),
            }
        }
        true
    }

    /// How many bytes there were. `None` at the end.
    fn pass_on(&mut self) -> Option<usize> {
        let bytes = match self.input.read(&mut self.buffer) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Some(0),
            // A terminal that nobody has open gives an error.
            Ok(0) | Err(_) => return None,
            Ok(length) => &self.buffer[..length],
        };
        // Matching comes first, since the write waits for whoever reads our stream.
        if let Some(reporter) = &mut self.reporter {
            reporter.feed(bytes);
        }
        match write_all(&self.output, bytes) {
            // As after `| head`. The command now gets the SIGPIPE that it would have had without
            // us.
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => None,
            // A full disk or a closed terminal would have lost these bytes too, and sent no signal.
            Err(_) => {
                if let Some(reporter) = &mut self.reporter {
                    reporter.unwritten += bytes.len() as u64;
                }
                Some(bytes.len())
            }
            Ok(()) => Some(bytes.len()),
        }
    }
}

/// The stream is shared, and another program may have made it non-blocking.
fn write_all(mut output: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match output.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                let _ = poll(&mut [PollFd::new(&output, PollFlags::OUT)], None);
            }
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}

/// Tells the observer of matches, and never waits for it.
struct MatchReporter {
    socket: UnixStream,
    matcher: LineMatcher,
    /// When the latest bytes came, by the wall clock.
    fed_ns: u64,
    /// Since when the unfinished line has had bytes that were not matched.
    unfinished: Option<Instant>,
    latest: Option<(usize, Instant)>,
    /// The latest match, if it found no room. It names the phase that the job is in.
    unsent: Option<RelayMessage>,
    /// Bytes that the stream refused, of which the observer has not been told.
    unwritten: u64,
}

impl MatchReporter {
    fn new(socket: UnixStream, rules: Vec<MarkRule>) -> Self {
        let (fed_ns, unfinished, latest, unsent) = Default::default();
        Self {
            socket,
            matcher: LineMatcher::new(rules),
            fed_ns,
            unfinished,
            latest,
            unsent,
            unwritten: 0,
        }
    }

    fn feed(&mut self, bytes: &[u8]) {
        self.fed_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let mut rules = Vec::new();
        self.matcher.feed(bytes, |rule| rules.push(rule));
        for rule in rules {
            self.report(rule);
        }
        let since =
            self.unfinished.filter(|_| !bytes.contains(&b'\n')).unwrap_or_else(Instant::now);
        self.unfinished = self.matcher.has_unfinished().then_some(since);
    }

    /// How long until there is something to catch up on.
    fn wait(&self) -> Option<Duration> {
        let prompt = self.unfinished.map(|since| PROMPT_WAIT.saturating_sub(since.elapsed()));
        prompt.or(self.unsent.and(Some(RETRY_WAIT)))
    }

    fn catch_up(&mut self, is_last: bool) {
        if self.unfinished.take_if(|since| is_last || since.elapsed() >= PROMPT_WAIT).is_some()
            && let Some(rule) = self.matcher.match_unfinished()
        {
            self.report(rule);
        }
        self.send();
    }

    fn report(&mut self, rule: usize) {
        if !self.latest.is_some_and(|(last, at)| last == rule && at.elapsed() < REPEAT_WAIT) {
            self.latest = Some((rule, Instant::now()));
            let lost = self.unsent.map_or(0, |[.., lost]| lost + 1);
            self.unsent = Some([self.fed_ns, rule as u64, lost]);
            self.send();
        }
    }

    fn send(&mut self) {
        // So few bytes go whole or not at all.
        self.unsent.take_if(|message| (&self.socket).write(bytemuck::cast_slice(message)).is_ok());
        let loss: RelayMessage = [0, UNWRITTEN, self.unwritten];
        if self.unwritten > 0 && (&self.socket).write(bytemuck::cast_slice(&loss)).is_ok() {
            self.unwritten = 0;
        }
    }
}
