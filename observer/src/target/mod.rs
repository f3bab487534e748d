//! Which processes to observe, who they are, and what they have mapped.

mod access;
mod caller;
mod container;
mod credentials;
mod environ;
mod identity;
mod invocation;
mod mappings;
mod naming;
mod node;
mod origin;
mod placement;
mod poller;
mod search;
mod secrets;
mod spawn;
mod symbolize;
mod tree;
mod user;
mod view;

use std::{io, path::PathBuf};

pub(crate) use self::{
    access::{Denial, lacking},
    caller::Caller,
    container::container_processes,
    credentials::Credentials,
    environ::current_device_variables,
    identity::identify,
    invocation::Invocation,
    mappings::{Mapping, Mappings},
    naming::{Names, Naming},
    node::user_id,
    origin::Origin,
    poller::Poller,
    search::Search,
    secrets::redact,
    spawn::Held,
    symbolize::{Location, Symbolizer, demangle},
    tree::{
        Descendants, all_pids, parent_of, process_of, require_own_proc, start_ticks, started_ago_ns,
    },
    user::User,
    view::View,
};
use crate::record::Pid;

/// Something that happened to the set of observed processes.
pub(crate) enum Change {
    Forked {
        parent: Pid,
        child: Pid,
    },
    /// It was already running.
    Found {
        pid: Pid,
        parent: Option<Pid>,
        invocation: Invocation,
    },
    /// The invocation is empty if the process was gone before it could be read.
    Execed {
        pid: Pid,
        name: String,
        invocation: Invocation,
    },
    /// Its id in the host's pid namespace, which is not ours.
    OnHost {
        pid: Pid,
        host_pid: u32,
    },
    /// With its wait status, where that is known.
    Exited {
        pid: Pid,
        status: Option<i32>,
    },
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("no process has pid {0}; `ps -e` lists the ones that are running")]
    NoSuchProcess(Pid),
    #[error("pid {0} is this observer or a kernel thread; name a job's process")]
    NotObservable(Pid),
    #[error(
        "no running process is in container {0}; give its id as `docker ps` or `crictl ps` shows it"
    )]
    NoSuchContainer(String),
    #[error("{0} is the start of several container ids; give more of it")]
    AmbiguousContainer(String),
    #[error("cannot run {}: {cause}; check its name, its permissions and PATH", .program.display())]
    Command { program: PathBuf, cause: io::Error },
    #[error("/proc is missing or shows another pid namespace; mount this namespace's own")]
    ForeignProc,
}

/// The text before the first NUL.
pub(crate) fn c_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
