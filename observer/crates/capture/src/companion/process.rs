//! The companion's own side.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{
    Write, {self},
};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use observer_host::monotonic_ns;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;
use serde::de::DeserializeOwned;

use super::survivors::Survivors;
use super::{NAME, Orders, Orphans, Receipt, Request};
use crate::marks::OwnFile;
use crate::session::Signals;

/// Between looks at the job and its marker file, once the observer does not look.
const PAUSE: Duration = Duration::from_millis(250);
/// Between SIGTERM and SIGKILL, as when the observer ends a command itself.
const GRACE: Duration = Duration::from_secs(5);
/// A process that waits for a broken driver or disk may never go.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// Runs until the observer has gone, and the job too.
pub fn serve() -> io::Result<()> {
    rustix::thread::set_name(NAME)?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let orders: Orders = receive(&socket)?;
    let markers = orders.markers.as_ref().and_then(|it| OwnFile::open(it.as_ref()).ok());
    let last_words = answer(&socket, markers.as_ref())?;

    let mut survivors = Survivors::find(&orders);
    if survivors.is_empty() && last_words.is_empty() {
        return Ok(());
    }
    // A killed observer does not hear it.
    let _ = socket.write_all(&[0]);
    match orders.orphans {
        Orphans::GoOn => {
            while survivors.remain() {
                markers.iter().for_each(OwnFile::empty);
                thread::sleep(PAUSE);
            }
        }
        Orphans::End => end(&mut survivors),
    }
    drop(markers);
    if let [program, arguments @ ..] = &last_words[..] {
        Command::new(program)
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .status()?;
    }
    Ok(())
}

/// Answers until the observer has gone. Gives the words to run then.
fn answer(mut socket: &UnixStream, markers: Option<&OwnFile>) -> io::Result<Vec<OsString>> {
    let signals = Signals::read_all()?;
    let (mut receipts, mut last_words, mut unread) = (BTreeMap::new(), Vec::new(), None);
    loop {
        let mut both = [PollFd::new(socket, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)];
        // An interrupted wait only leads to another look.
        let _ = poll(&mut both, unread.and(PAUSE.try_into().ok()).as_ref());
        let is_asked = !both[0].revents().is_empty();
        while let Some(signal) = signals.next() {
            let receipt = Receipt { at_ns: monotonic_ns(), sender: signal.sender.into() };
            receipts.insert(signal.number, receipt);
        }
        unread.inspect(|it: &&OwnFile| it.empty());
        match is_asked.then(|| receive(socket)) {
            None => {}
            Some(Ok(Request::Signal(number))) => {
                let receipt = receipts.get(&number).copied().unwrap_or_default();
                // If the observer has gone, the next read says so.
                let _ = socket.write_all(bytemuck::bytes_of(&receipt));
            }
            Some(Ok(Request::RunIfKilled(words))) => last_words = words,
            Some(Ok(Request::DiscardMarkers)) => unread = markers,
            Some(Err(_)) => return Ok(last_words),
        }
    }
}

/// Reads no further than the end of the message.
fn receive<T: DeserializeOwned>(socket: &UnixStream) -> io::Result<T> {
    Ok(T::deserialize(&mut serde_json::Deserializer::from_reader(socket))?)
}

fn end(survivors: &mut Survivors) {
    // A stopped process takes its signal only once it goes on.
    survivors.signal(Signal::TERM);
    survivors.signal(Signal::CONT);
    let start = Instant::now();
    while survivors.remain() && start.elapsed() < GRACE + LAST_WAIT {
        survivors.look_again();
        if start.elapsed() >= GRACE {
            survivors.signal(Signal::KILL);
        }
        thread::sleep(PAUSE);
    }
}
