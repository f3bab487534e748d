//! What each rank of one host was doing in a stall.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use observer_model::wait::UNNAMED;
use observer_model::{Activity, Collectives, StalledProcess, WaitKind};

use super::episode::{StallEpisode, waits_for_work};
use crate::summary::{CollectiveArrival, HangMember, ProcessSummary, StuckWorker, Summary};

/// How many processes are listed when a timeout ends a job that has no ranks.
const PLAIN_PROCESSES: usize = 16;

impl HangMember {
    pub(crate) fn exited(process: &ProcessSummary) -> Self {
        let exit = process.exit.unwrap_or_default();
        let end = match (exit.code, exit.signal) {
            (Some(code), _) => format!("exited with code {code}"),
            (_, Some(signal)) => format!("was killed by signal {signal}"),
            _ => "exited".into(),
        };
        let (rank, pid, state) = (process.rank, process.pid, Activity::Exited);
        Self { rank, pid, state, end: Some(end), ..Self::default() }
    }

    /// False only where `other` is known to have no part in this one's call.
    pub(crate) fn may_wait_for(&self, other: &Self) -> bool {
        let is_in = |member: &Self| {
            Some(member.communicators.as_ref()?.contains(&self.call?.communicator?))
        };
        is_in(self) != Some(true) || is_in(other) != Some(false)
    }

    fn new(rank: Option<u32>, process: &StalledProcess, probed: Option<&Collectives>) -> Self {
        let is_open = probed.and_then(|collectives| collectives.is_open);
        let call =
            probed.and_then(|collectives| collectives.last).filter(|_| is_open == Some(true));
        let wait = process.wait.as_ref();
        let arrival = match wait.map(|wait| wait.kind) {
            _ if process.activity == Activity::Stopped => CollectiveArrival::Absent,
            Some(WaitKind::Collective) => CollectiveArrival::Entered,
            Some(WaitKind::Gpu) if process.has_nccl || call.is_some() => CollectiveArrival::Entered,
            _ if probed.is_some_and(blocks) => CollectiveArrival::Entered,
            _ if call.is_some() && process.activity == Activity::Unknown => {
                CollectiveArrival::Entered
            }
            _ if call.is_some() => CollectiveArrival::Enqueued,
            _ => CollectiveArrival::Absent,
        };
        let call = call.filter(|_| arrival != CollectiveArrival::Absent);
        let by_stack =
            wait.filter(|wait| wait.kind == WaitKind::Collective && wait.function != UNNAMED);
        Self {
            rank,
            pid: process.pid,
            tid: process.tid,
            arrival,
            state: process.activity,
            waits_for: wait.map(|wait| wait.kind),
            waits_in: wait.map(|wait| wait.function.clone()),
            collective: call
                .map(|call| call.op.name())
                .or(by_stack.map(|wait| &*wait.function))
                .map(String::from),
            bytes: call.and_then(|call| call.bytes),
            place: process.place.clone(),
            worker: None,
            call,
            communicators: probed.and_then(|collectives| collectives.communicators.clone()),
            has_returned: is_open == Some(false),
            listens: process.listens,
            end: None,
        }
    }
}

/// Whether it is in a call that returns only when the collective is over.
pub(super) fn blocks(collectives: &Collectives) -> bool {
    collectives.is_open == Some(true) && collectives.blocked_ns.is_some()
}

/// In the order of their ranks.
pub(super) fn of(episode: &StallEpisode, summary: &Summary) -> Vec<HangMember> {
    let mut then: Vec<_> =
        summary.processes.iter().filter(|process| process.start_ns <= episode.at_ns).collect();
    then.sort_by_key(|process| process.start_ns);
    let holders: BTreeMap<_, _> = then.iter().map(|&process| (process.pid, process)).collect();
    let has_ended =
        |process: &ProcessSummary| process.end_ns.is_some_and(|end_ns| end_ns <= episode.at_ns);
    let member = |rank, stalled: &StalledProcess| {
        let worker = episode.stuck_workers.get(&stalled.pid).map(|worker| StuckWorker {
            pid: worker.pid,
            state: worker.activity,
            place: worker.place.clone(),
        });
        HangMember {
            worker,
            ..HangMember::new(rank, stalled, episode.collectives.get(&stalled.pid))
        }
    };
    let communicates = |stalled: &StalledProcess| {
        stalled.has_group || episode.collectives.contains_key(&stalled.pid)
    };

    // A rank's wrapper and its data loaders have its number too.
    let mut families = BTreeMap::<u32, Vec<(&StalledProcess, &ProcessSummary)>>::new();
    let mut others = Vec::new();
    for stalled in &episode.stall.processes {
        match holders.get(&stalled.pid) {
            Some(process) if has_ended(process) => {}
            Some(&process @ &ProcessSummary { rank: Some(rank), .. }) => {
                families.entry(rank).or_default().push((stalled, process));
            }
            _ => others.push(stalled),
        }
    }
    // A rank that ended before any of these began belongs to an earlier job.
    let began_ns = families
        .values()
        .flatten()
        .filter(|(_, process)| process.leads_rank)
        .map(|(_, process)| process.start_ns)
        .min();
    let exited = then
        .iter()
        .filter(|process| process.leads_rank && has_ended(process) && process.end_ns >= began_ns);
    let mut ranks: BTreeMap<_, _> =
        exited.map(|process| (process.rank, HangMember::exited(process))).collect();
    for (rank, mut family) in families {
        family.sort_by_key(|(stalled, process)| {
            let is_python = process.memory.python.is_some();
            let signs =
                (waits_for_work(stalled), communicates(stalled), process.gpu.active, is_python);
            (Reverse(signs), process.start_ns)
        });
        let (first, process) = family[0];
        // The data loaders of a rank that has exited can linger.
        if ranks.contains_key(&Some(rank))
            && !family.iter().any(|(_, relative)| relative.leads_rank)
        {
            continue;
        }
        let mut member = member(Some(rank), first);
        let helps = |(stalled, helper): &(&StalledProcess, &ProcessSummary)| {
            helper.start_ns > process.start_ns && is_working(stalled.activity)
        };
        let waits = matches!(member.state, Activity::Sleeping | Activity::Polling);
        // A helper such as a monitor is busy whether or not the rank waits for it.
        if waits && !first.ignores_children && !waits_for_work(first) && family.iter().any(helps) {
            member.state = Activity::Working;
        }
        ranks.insert(Some(rank), member);
    }

    let mut members: Vec<_> = ranks.into_values().collect();
    let involved = others.iter().filter(|stalled| waits_for_work(stalled) || communicates(stalled));
    members.extend(involved.map(|stalled| member(None, stalled)));
    if members.is_empty() {
        // Those that are not just waiting for a child come first.
        others.sort_by_key(|stalled| {
            holders.values().any(|child| child.parent == Some(stalled.pid) && !has_ended(child))
        });
        members.extend(others.iter().take(PLAIN_PROCESSES).map(|stalled| member(None, stalled)));
    }
    settle(&mut members);
    members
}

pub(crate) fn is_working(activity: Activity) -> bool {
    matches!(activity, Activity::Working | Activity::DiskSleep)
}

/// Where probes see the collective, a rank that syncs without having called it waits for its own
/// GPU. Where they see none, as under graph replay, the sync is all that there is to go by.
pub(crate) fn settle(members: &mut [HangMember]) {
    if members
        .iter()
        .any(|member| member.arrival == CollectiveArrival::Entered && member.call.is_some())
    {
        let own = members
            .iter_mut()
            .filter(|member| member.has_returned && member.waits_for == Some(WaitKind::Gpu));
        for member in own {
            member.arrival = CollectiveArrival::Absent;
        }
    }
}
