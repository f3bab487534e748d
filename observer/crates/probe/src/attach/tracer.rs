//! Keeping out of a debugger's way.
//!
//! A debugger saves the byte under each of its breakpoints, and puts it back later. If that byte was
//! a probe of ours that has gone by then, the process is left with a breakpoint that kills it.

use observer_host::target::View;

use super::Attachments;
use crate::Kit;

/// These write nothing into a process. Any other tracer may.
const READERS: [&str; 2] = ["strace", "py-spy"];

/// A thread that is being debugged.
#[derive(Clone, Copy)]
pub(crate) struct Debugged {
    pub view: View,
    pub since_ns: u64,
}

fn is_debugged(view: View) -> bool {
    view.tracer().is_some_and(|tracer| !tracer.is_named(&READERS))
}

impl Attachments {
    /// Steps aside if a debugger has this thread.
    pub fn check_thread(&mut self, kit: &mut Kit, view: View) {
        if self.debugged.is_none() && is_debugged(view) {
            self.debugged = Some(Debugged { view, since_ns: kit.clock.now_ns() });
            self.reconcile(kit);
        }
    }

    /// Comes back if the debugger has left, and then gives the time.
    pub fn return_after_debugger(&mut self, kit: &mut Kit) -> Option<u64> {
        let pid = self.pid;
        let Debugged { since_ns, .. } = self
            .debugged
            .take_if(|it| !is_debugged(it.view) && !View::threads(pid).any(is_debugged))?;
        self.reconcile(kit);
        self.resumed_ns = kit.clock.now_ns();
        self.debugged_ns += self.resumed_ns.saturating_sub(since_ns);
        Some(self.resumed_ns)
    }

    /// The thread that the probes must outlast, if they are to stay as they are. Perf links go one
    /// by one over many seconds, so a debugger would find some of them and lose them later.
    pub(super) fn frozen_for(&self) -> Option<View> {
        let mut links = self.list.iter().flat_map(|it| &it.links);
        self.debugged.filter(|_| links.any(|it| it.link.is_perf())).map(|it| it.view)
    }
}
