//! A thread's name, state and context switches, from its `status` file.

use crate::target::ProcView;

pub(super) struct ThreadStatus {
    pub name: Option<String>,
    pub state: Option<String>,
    /// The id that the thread has in its own namespace.
    pub inner_tid: u64,
    pub switches: u64,
}

impl ThreadStatus {
    /// `None` if the thread has gone.
    pub fn of(view: ProcView) -> Option<Self> {
        let status = read_text(view, "status")?;
        let field =
            |name| status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
        let last_number = |name| field(name)?.split('\t').next_back()?.parse::<u64>().ok();
        let state = field("State").and_then(|text| text.split_once('(')?.1.strip_suffix(')'));
        let switches = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"].map(last_number);
        Some(Self {
            name: field("Name").map(String::from),
            state: state.map(String::from),
            inner_tid: last_number("NSpid").unwrap_or(view.tid.into()),
            switches: switches.into_iter().flatten().sum(),
        })
    }
}

pub(super) fn read_text(view: ProcView, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&view.read(name, 16384).ok()?).into_owned())
}
