//! Passing on the signals that were sent to us in the command's place, and no others.
//!
//! A signal does not say whether it was sent to one process or to many. If the companion has had
//! the same, then so has the command.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, PipeReader, PipeWriter};
use std::process::{Child, ExitStatus};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use observer_host::monotonic_ns;
use observer_host::target::{Caller, ProcView};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, getpgid, getpgrp, waitid};

use super::{Companion, SignalReceipt};
use crate::signals::Signals;

/// A signal is held this long, since systemd and Slurm signal a job's processes one by one.
const HOLD_NS: u64 = 50_000_000;
/// A signal this close to the companion's counts as the same one. `timeout` signals us, then the
/// group.
const SAME_NS: u64 = 100_000_000;
/// On a busy machine, this is how late a sender's one copy can be.
const LATE_NS: u64 = 2_000_000_000;
/// Further signals wait in the kernel.
const MAX_HELD: usize = 1024;

/// A thread of its own, so that no signal waits for the session's work.
pub struct SignalForwarder {
    /// Closed to end the thread.
    stop: PipeWriter,
    thread: JoinHandle<()>,
}

impl SignalForwarder {
    /// Until [`Self::wait`] returns, nothing else may read a signal but SIGCHLD.
    pub fn start(command: &Child, companion: Arc<Companion>) -> io::Result<Self> {
        let (signals, (stopped, stop)) = (Signals::read_all()?, io::pipe()?);
        Signals::set_command(command.id());
        let command = Pid::from_child(command);
        let work = move || forward(command, &companion, &signals, &stopped);
        Ok(Self { stop, thread: thread::Builder::new().name("signals".into()).spawn(work)? })
    }

    /// The command is reaped last, so that its pid is its own for as long as signals go there.
    pub fn wait(self, command: &mut Child) -> io::Result<ExitStatus> {
        let (pid, options) = (Pid::from_child(command), WaitIdOptions::NOWAIT);
        retry_on_intr(|| waitid(WaitId::Pid(pid), options | WaitIdOptions::EXITED))?;
        drop(self.stop);
        let _ = self.thread.join();
        command.wait()
    }
}

fn forward(command: Pid, companion: &Companion, signals: &Signals, stopped: &PipeReader) {
    let mut held = VecDeque::<(u64, _)>::new();
    let mut copies = DuplicateDetector { sudo: Caller::get().sudo_pid, senders: BTreeMap::new() };
    loop {
        let left_ns =
            held.front().map(|oldest| (oldest.0 + HOLD_NS).saturating_sub(monotonic_ns()));
        let left = left_ns.and_then(|left_ns| Duration::from_nanos(left_ns).try_into().ok());
        let wanted = if held.len() < MAX_HELD { PollFlags::IN } else { PollFlags::empty() };
        let mut both = [PollFd::new(stopped, PollFlags::IN), PollFd::new(signals, wanted)];
        // An interrupted wait only leads to another turn.
        let _ = poll(&mut both, left.as_ref());
        if !both[0].revents().is_empty() {
            return;
        }
        let new = std::iter::from_fn(|| signals.next()).take(MAX_HELD - held.len());
        held.extend(
            new.filter(|signal| signal.is_for(command)).map(|signal| (monotonic_ns(), signal)),
        );
        while let Some((at_ns, signal)) =
            held.pop_front_if(|oldest| oldest.0 + HOLD_NS <= monotonic_ns())
        {
            let was_sent_to_group = match companion.receipt(signal.number) {
                Some(receipt) => {
                    copies.is_duplicate((signal.number, signal.sender), at_ns, receipt)
                }
                None => signal.is_from_kernel && signal.number != libc::SIGHUP,
            };
            // Without us, a command that starts a group of its own might have led this one.
            let has_left_group = getpgid(Some(command)) != Ok(getpgrp());
            if !was_sent_to_group || has_left_group && !signals_every_process(signal.sender) {
                // SAFETY: it takes numbers. rustix has no real-time signals.
                unsafe { libc::kill(command.as_raw_pid(), signal.number) };
            }
        }
    }
}

/// systemd and Slurm go through a job's cgroup, whatever its process groups are.
fn signals_every_process(sender: u32) -> bool {
    ProcView { tid: sender }.is_named(&["systemd", "slurmstepd"])
}

/// Recognises our own copy of a signal that the whole process group was sent.
struct DuplicateDetector {
    /// Our parent, if it is sudo, which passes on the signals of the group once more.
    sudo: Option<u32>,
    /// For each signal, the companion's latest receipt, and the senders whose copy of it we have
    /// had.
    senders: BTreeMap<i32, (SignalReceipt, BTreeSet<u32>)>,
}

impl DuplicateDetector {
    /// Whether a signal that we had at `at_ns` is the one that the companion had.
    fn is_duplicate(
        &mut self,
        (number, sender): (i32, u32),
        at_ns: u64,
        receipt: SignalReceipt,
    ) -> bool {
        let (known, senders) = self.senders.entry(number).or_default();
        if std::mem::replace(known, receipt) != receipt {
            senders.clear();
        }
        let is_expected = u64::from(sender) == receipt.sender || Some(sender) == self.sudo;
        let limit_ns = if is_expected && senders.insert(sender) { LATE_NS } else { SAME_NS };
        receipt != SignalReceipt::default() && at_ns < receipt.at_ns.saturating_add(limit_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUDO: u32 = 5;
    const SHELL: u32 = 7;

    /// For signals from these senders, this many milliseconds after the shell's to the companion.
    fn copies<const N: usize>(signals: [(u32, u64); N]) -> [bool; N] {
        let mut copies = DuplicateDetector { sudo: Some(SUDO), senders: BTreeMap::new() };
        let receipt = SignalReceipt { at_ns: 1, sender: SHELL.into() };
        signals.map(|(sender, ms)| copies.is_duplicate((15, sender), ms * 1_000_000, receipt))
    }

    #[test]
    fn each_way_by_which_the_groups_signal_comes_is_a_copy() {
        assert_eq!(copies([(SHELL, 0), (SHELL, 1), (SUDO, 900)]), [true; 3]);
    }

    #[test]
    fn a_later_signal_for_us_alone_is_no_copy() {
        assert_eq!(copies([(SHELL, 0), (SHELL, 300), (9, 300)]), [true, false, false]);
        assert_eq!(copies([(SUDO, 3000)]), [false]);
    }
}
