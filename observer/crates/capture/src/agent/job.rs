//! One job, as the agent's thread holds it, and the thread that writes its session.

use std::collections::BTreeSet;
use std::error::Error;
use std::io;
use std::sync::Arc;
use std::thread::{
    JoinHandle, {self},
};

use observer_host::Clock;
use observer_model::Pid;
use observer_model::rate_limit::Ration;
use observer_probe::Account;
use observer_store::{Archive, Owner};

use super::candidate::Candidate;
use super::group::Group;
use super::log::Log;
use super::portion::Portion;
use crate::session::{Delivery, Mailbox, Session, Settings, Start, footprint};

pub(super) struct Job {
    pub group: Group,
    pub account: Account,
    pub portion: Portion,
    /// Those that are alive.
    pub pids: BTreeSet<Pid>,
    /// What its session has not been given yet.
    pub outbox: Delivery,
    pub has_new_pids: bool,
    pub is_urgent: bool,
    pub mailbox: Arc<Mailbox>,
    pub snapshots: Ration,
    /// The agent's CPU time and dropped samples when the job began.
    pub before: (u64, u64),
    /// Set once its last process has gone.
    pub ends_ns: Option<u64>,
    /// Its first process, until the session's thread takes it.
    pub first: Option<(Candidate, u64)>,
    /// Gives whether the session was written whole.
    pub thread: Option<JoinHandle<bool>>,
}

/// What each session's thread is given.
#[derive(Clone)]
pub(super) struct Desk {
    pub settings: Settings,
    pub archive: Archive,
    pub log: Log,
}

impl Job {
    pub fn send(&mut self) {
        if std::mem::take(&mut self.has_new_pids) {
            self.outbox.pids = Some(self.pids.clone());
        }
        if !self.outbox.is_empty() {
            let is_urgent = std::mem::take(&mut self.is_urgent);
            self.mailbox.deliver(std::mem::take(&mut self.outbox), is_urgent);
        }
    }

    /// Starts its session, unless that has been done.
    pub fn launch(&mut self, desk: &Desk, clock: Clock, ebpf: bool) -> io::Result<()> {
        let Some((first, at_ns)) = self.first.take() else { return Ok(()) };
        let (desk, mailbox) = (desk.clone(), self.mailbox.clone());
        let thread = thread::Builder::new().name("session".into()).spawn(move || {
            footprint::step_back();
            let Candidate { pid, origin, invocation, .. } = first;
            let names = desk.settings.naming.names(&origin, &invocation);
            drop(invocation);
            let is_ours = origin.uid == rustix::process::geteuid().as_raw();
            let owner = (!is_ours).then_some(Owner { uid: origin.uid, gid: origin.gid });
            let start = Start { clock, at_ns, roots: vec![pid], names, ebpf };
            let failed =
                |error: &_| desk.log.say(format!("error: the session of pid {pid}: {error}"));
            desk.write(start, owner, origin.user(), mailbox).inspect_err(failed).is_ok()
        })?;
        self.thread = Some(thread);
        Ok(())
    }
}

impl Desk {
    fn write(
        &self,
        start: Start,
        owner: Option<Owner>,
        user: u32,
        mailbox: Arc<Mailbox>,
    ) -> Result<(), Box<dyn Error>> {
        let (pid, settings) = (start.roots[0], Settings { owner, ..self.settings.clone() });
        let mut session = Session::start_fed(settings, start, mailbox, (&self.archive, user))?;
        let path = session.path().display().to_string();
        session.denial.iter().for_each(|denial| self.log.say(format!("warning: {denial}")));
        self.log.say(format!("observing pid {pid} into {path}"));
        let reason = session.run_fed()?;
        let outcome = session.finish(reason, "agent");
        outcome.written?;
        // The log is not the owner's alone, so it gets no title, which may name a file.
        let kinds =
            BTreeSet::from_iter(outcome.summary.findings.iter().map(|it| it.kind.to_string()));
        let kinds = if kinds.is_empty() { "none".into() } else { Vec::from_iter(kinds).join(", ") };
        self.log.say(format!("finished {path}; findings: {kinds}"));
        Ok(())
    }
}
