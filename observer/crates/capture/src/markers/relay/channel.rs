//! What a command writes to in place of one of our streams.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{
    OptionalActions, OutputModes, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};

/// The end to read and the end to write. For a terminal it is a terminal, since most programs hold
/// their output back from a pipe.
pub(super) fn like(stream: BorrowedFd) -> io::Result<(OwnedFd, OwnedFd)> {
    if !stream.is_terminal() {
        return io::pipe().map(|(reader, writer)| (reader.into(), writer.into()));
    }
    // The real one stays the command's controlling terminal, so Ctrl-C and Ctrl-Z reach it.
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let reader = openpt(flags)?;
    unlockpt(&reader)?;
    let writer = ioctl_tiocgptpeer(&reader, flags)?;
    let mut modes = tcgetattr(stream)?;
    // The real one turns LF into CRLF, and that must happen once.
    modes.output_modes -= OutputModes::OPOST;
    tcsetattr(&writer, OptionalActions::Now, &modes)?;
    copy_size(stream, &reader)?;
    Ok((reader, writer))
}

pub(super) fn copy_size(from: impl AsFd, to: impl AsFd) -> io::Result<()> {
    Ok(tcsetwinsize(to, tcgetwinsize(from)?)?)
}

pub(super) fn are_one(first: impl AsFd, second: impl AsFd) -> io::Result<bool> {
    let (first, second) = (rustix::fs::fstat(first)?, rustix::fs::fstat(second)?);
    Ok((first.st_dev, first.st_ino) == (second.st_dev, second.st_ino))
}
