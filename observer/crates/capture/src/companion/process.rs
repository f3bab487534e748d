//! The companion process itself.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use observer_host::monotonic_ns;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;
use serde::de::DeserializeOwned;

use super::survivors::SurvivingProcesses;
use super::{CompanionRequest, CompanionSetup, NAME, OrphanPolicy, SignalReceipt};
use crate::markers::CommandMarkerFile;
use crate::signals::Signals;

/// How often the job and its marker file are checked, once the observer no longer does that.
const POLL_PERIOD: Duration = Duration::from_millis(250);
/// How long we wait after SIGKILL. A process that waits for a broken driver or disk may never go.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs until the observer has gone, and the job too.
pub fn serve() -> io::Result<()> {
    rustix::thread::set_name(NAME)?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let setup: CompanionSetup = receive(&socket)?;
    let markers =
        setup.markers.as_ref().and_then(|path| CommandMarkerFile::open(path.as_ref()).ok());
    let cleanup_command = answer(&socket, markers.as_ref())?;

    let mut survivors = SurvivingProcesses::find(&setup);
    if survivors.is_empty() && cleanup_command.is_empty() {
        return Ok(());
    }
    // Tells the observer that we stay. This fails if it was killed.
    let _ = socket.write_all(&[0]);
    match setup.orphans {
        OrphanPolicy::KeepRunning => {
            while survivors.remain() {
                if let Some(markers) = &markers {
                    markers.empty();
                }
                thread::sleep(POLL_PERIOD);
            }
        }
        OrphanPolicy::End { grace } => end(&mut survivors, grace),
    }
    drop(markers);
    if let [program, arguments @ ..] = &cleanup_command[..] {
        Command::new(program)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .status()?;
    }
    Ok(())
}

/// Answers until the observer has gone. Returns the command to run then.
fn answer(
    mut socket: &UnixStream,
    markers: Option<&CommandMarkerFile>,
) -> io::Result<Vec<OsString>> {
    let signals = Signals::read_all()?;
    let (mut receipts, mut cleanup_command, mut unread) = (BTreeMap::new(), Vec::new(), None);
    loop {
        let mut both = [PollFd::new(socket, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        // An interrupted wait only leads to another turn.
        let _ = poll(&mut both, unread.and(POLL_PERIOD.try_into().ok()).as_ref());
        let is_asked = !both[0].revents().is_empty();
        while let Some(signal) = signals.next() {
            let receipt = SignalReceipt { at_ns: monotonic_ns(), sender: signal.sender.into() };
            receipts.insert(signal.number, receipt);
        }
        if let Some(markers) = unread {
            CommandMarkerFile::empty(markers);
        }
        match is_asked.then(|| receive(socket)) {
            None => {}
            Some(Ok(CompanionRequest::Signal(number))) => {
                let receipt = receipts.get(&number).copied().unwrap_or_default();
                // If the observer has gone, the next read says so.
                let _ = socket.write_all(bytemuck::bytes_of(&receipt));
            }
            Some(Ok(CompanionRequest::RunIfKilled(words))) => cleanup_command = words,
            Some(Ok(CompanionRequest::DiscardMarkers)) => unread = markers,
            Some(Err(_)) => return Ok(cleanup_command),
        }
    }
}

/// Reads no further than the end of the message.
fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    Ok(T::deserialize(&mut serde_json::Deserializer::from_reader(socket))?)
}

fn end(survivors: &mut SurvivingProcesses, grace: Duration) {
    // A stopped process takes its signal only once it goes on.
    survivors.signal(Signal::TERM);
    survivors.signal(Signal::CONT);
    let start = Instant::now();
    while survivors.remain() && start.elapsed() < grace + KILL_TIMEOUT {
        survivors.rescan();
        if start.elapsed() >= grace {
            survivors.signal(Signal::KILL);
        }
        thread::sleep(POLL_PERIOD);
    }
}
