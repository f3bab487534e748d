//! Why the ranks of a stalled job do not go on.

use std::collections::BTreeMap;

use observer_model::{Activity, CollectiveOp, WaitKind};

use crate::state::hang::members::is_working;
use crate::summary::{CollectiveArrival, HangMember};

/// In these, the workers of a server wait for their leader's next request.
const FROM_LEADER: &[&str] = &["broadcast", "recv", "receive", "scatter"];

/// Why the ranks of a stalled job do not go on.
pub(super) enum HangCause<'a> {
    /// Others wait for these, of which the likeliest culprit is first.
    Absent(Vec<&'a HangMember>),
    /// The same, but they are at work.
    Late(Vec<&'a HangMember>),
    /// Rank 0 waits for a request, and the others for rank 0.
    Serving,
    /// The ranks of one communicator have entered, but not the same call. The smallest group is first.
    Mismatch(Vec<Vec<&'a HangMember>>),
    /// This one waits in one communicator, while all its peers there wait for it in another.
    Astray(&'a HangMember),
    /// They wait in calls that cannot be compared, since their communicators differ or may.
    Apart,
    AllEntered,
    /// These wait for a GPU, and nobody for a collective.
    Gpu(Vec<&'a HangMember>),
    /// These wait for a worker that is stuck, and nobody for a collective.
    Worker(Vec<&'a HangMember>),
    Idle,
}

pub(super) fn of(members: &[HangMember], world_size: Option<u32>) -> HangCause<'_> {
    let with = |arrival| {
        members.iter().filter(move |member| member.arrival == arrival).collect::<Vec<_>>()
    };
    let entered = with(CollectiveArrival::Entered);
    let starved: Vec<_> = members.iter().filter(|member| member.worker.is_some()).collect();
    if entered.is_empty() && !starved.is_empty() {
        return HangCause::Worker(starved);
    }
    let on_gpu = members.iter().filter(|member| member.waits_for == Some(WaitKind::Gpu));
    // PyTorch maps NCCL whether or not it has a use for it.
    let has_peers = world_size > Some(1)
        || members.len() > 1
            && members.iter().any(|member| member.waits_for != Some(WaitKind::Gpu));
    if entered.is_empty() || !has_peers && entered.iter().all(|member| is_only_sync(member)) {
        let waiters: Vec<_> = on_gpu.collect();
        return if waiters.is_empty() { HangCause::Idle } else { HangCause::Gpu(waiters) };
    }
    let awaited = |arrival| {
        let mut awaited = with(arrival);
        awaited.retain(|member| entered.iter().any(|waiter| waiter.may_wait_for(member)));
        awaited
    };
    let mut absent = awaited(CollectiveArrival::Absent);
    if absent.is_empty() {
        absent = awaited(CollectiveArrival::Enqueued);
    }
    if absent.is_empty() {
        return among(&entered, world_size.is_none_or(|size| size as usize <= members.len()));
    }
    if is_serving(&absent, &entered) {
        return HangCause::Serving;
    }
    let is_late = |member: &&HangMember| is_working(member.state) && !member.waits();
    if absent.iter().all(is_late) {
        return HangCause::Late(absent);
    }
    absent.sort_by_key(|member| {
        (is_late(member), !matches!(member.state, Activity::Exited | Activity::Stopped))
    });
    HangCause::Absent(absent)
}

/// Nothing but its sync says that it is in a collective.
pub(super) fn is_only_sync(member: &HangMember) -> bool {
    member.waits_for == Some(WaitKind::Gpu) && member.call.is_none()
}

fn is_serving(absent: &[&HangMember], entered: &[&HangMember]) -> bool {
    let follows = |member: &&HangMember| {
        member
            .collective
            .as_ref()
            .is_some_and(|name| FROM_LEADER.iter().any(|prefix| name.starts_with(prefix)))
    };
    let listens = |member: &HangMember| {
        member.listens
            || member.waits_for == Some(WaitKind::Input)
            || member.state == Activity::Polling
    };
    matches!(absent, [leader] if leader.worker.is_none() && leader.rank.unwrap_or(0) == 0 && listens(leader))
        && entered.iter().all(follows)
}

/// Nobody is missing. Calls are compared only within a communicator.
fn among<'a>(entered: &[&'a HangMember], are_all_here: bool) -> HangCause<'a> {
    let is_probed = entered.iter().all(|member| member.call.is_some());
    let mut communicators = BTreeMap::<_, Vec<_>>::new();
    for &member in entered {
        let id = member.call.filter(|_| is_probed).and_then(|call| call.communicator);
        communicators.entry(id).or_default().push(member);
    }
    let mut are_apart = communicators.len() > 1;
    for (id, members) in communicators {
        let Some(groups) = mismatch(&members) else { continue };
        // gloo's id is its size, which several groups can have.
        let is_one = id.is_some_and(|id| id >= members.len() as u64);
        // A rank that is alone in its call cannot be a communicator of its own.
        if is_one || are_all_here && groups[0].len() == 1 {
            return HangCause::Mismatch(groups);
        }
        are_apart = true;
    }
    match entered.iter().find(|member| are_all_here && is_astray(member, entered)) {
        Some(member) => HangCause::Astray(member),
        None if are_apart => HangCause::Apart,
        None => HangCause::AllEntered,
    }
}

/// With a single peer, either of the two could have gone wrong.
fn is_astray(member: &HangMember, entered: &[&HangMember]) -> bool {
    let communicator = |member: &HangMember| member.call?.communicator;
    let peers: Vec<_> =
        entered.iter().filter(|peer| peer.pid != member.pid && member.may_wait_for(peer)).collect();
    let [first, _, ..] = peers[..] else { return false };
    entered.iter().all(|other| other.communicators.is_some() && communicator(other).is_some())
        && communicator(first) != communicator(member)
        && first.may_wait_for(member)
        && peers.iter().all(|peer| communicator(peer) == communicator(first))
}

/// The probes and the stacks have different names for one call, so only one of them is asked.
fn mismatch<'a>(entered: &[&'a HangMember]) -> Option<Vec<Vec<&'a HangMember>>> {
    let is_probed = entered.iter().all(|member| member.call.is_some());
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &member in entered {
        let key = match member.call.filter(|_| is_probed) {
            // Each side has its own part in these, and its own size.
            Some(call) if matches!(call.op, CollectiveOp::Send | CollectiveOp::Receive) => {
                return None;
            }
            Some(call) if call.op == CollectiveOp::AllToAll => (call.op.name(), None),
            Some(call) => (call.op.name(), call.bytes),
            None => (
                member.waits_in.as_deref().filter(|function| is_comparable(member, function))?,
                None,
            ),
        };
        groups.entry(key).or_default().push(member);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(Vec::len);
    (groups.len() > 1).then_some(groups)
}

fn is_comparable(member: &HangMember, function: &str) -> bool {
    let is_pairwise = ["send", "recv"].iter().any(|word| function.contains(word));
    member.waits_for == Some(WaitKind::Collective)
        && function != observer_model::wait::UNNAMED
        && !is_pairwise
}
