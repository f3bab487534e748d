//! Why a rank is slow: what is true of it, and not of the others.

use observer_model::units::{bytes, number, percent};
use observer_model::{SECOND_NS, ThrottleReason, gpu_name};

use super::rank::ComparedRank;
use super::usual;
use crate::numbers::share;
use crate::summary::{Confidence, GpuLinks, RankLoad};

/// A wait is a cause if it exceeds the others' by this part of the time that was lost.
const EXPLAINS: f64 = 0.3;
/// And by this factor: on a crowded host every rank waits.
const TIMES_THE_USUAL: f64 = 1.5;
/// A GPU is throttled for this share of the time, and the others for under a fifth of that.
const THROTTLED_SHARE: f64 = 0.5;
/// Healthy links replay now and then.
const LINK_ERRORS: u64 = 100;
/// Error counts scatter widely, so only this many times the other GPUs' count stands out.
const TIMES_THE_USUAL_ERRORS: u64 = 10;
/// A healthy network sends a smaller share of its segments again.
const RETRANSMIT_SHARE: f64 = 0.01;

pub(super) struct SlowRankCause {
    pub sentence: String,
    pub next_step: &'static str,
    /// That it slows the rank, when nothing else shows that.
    pub confidence: Confidence,
}

fn cause(sentence: String, next_step: &'static str) -> Option<SlowRankCause> {
    Some(SlowRankCause { sentence, next_step, confidence: Confidence::Low })
}

/// At least one, the likeliest first.
pub(super) fn of(ranks: &[ComparedRank], index: usize, lost_share: f64) -> Vec<SlowRankCause> {
    let rank = &ranks[index];
    // Its share of time in a wait, and the others', in words.
    let excess = |figure: fn(&RankLoad) -> u64| {
        let (own, usual) = (rank.rate(figure)?, usual(ranks, index, |other| other.rate(figure))?);
        (own - usual >= EXPLAINS * lost_share && own >= TIMES_THE_USUAL * usual).then(|| {
            format!("{} of the time, against {} in the others", percent(own), percent(usual))
        })
    };
    let contention = excess(|load| load.run_queue_ns).and_then(|shares| {
        let sentence = format!("CPU contention: its threads waited for a CPU {shares}.");
        cause(sentence, "Give it CPUs of its own, and check its affinity and its cgroup's quota.")
    });
    let io = excess(|load| load.io_wait_ns.saturating_add(load.reclaim_ns))
        .and_then(|shares| stalls(rank, &shares));
    let known =
        [of_device(ranks, index), contention, io, numa(ranks, index), network(ranks, index)];
    let mut causes: Vec<_> = known.into_iter().flatten().collect();
    if causes.is_empty() {
        let next_step = "Compare its share of the work with the others', and see where its time goes \
                         in the wall-clock time of its lines, which the report has.";
        let sentence = match excess(|load| load.cpu_ns) {
            Some(shares) => format!("It computes more: it kept a CPU busy {shares}."),
            None => "Its faults, IO, waits for a CPU, NUMA placement and devices do not stand out."
                .into(),
        };
        causes.extend(cause(sentence, next_step));
    }
    causes
}

fn stalls(rank: &ComparedRank, shares: &str) -> Option<SlowRankCause> {
    let each_second =
        |figure: fn(&RankLoad) -> u64| Some((rank.rate(figure)? * SECOND_NS as f64) as u64);
    let (faults, read) =
        (each_second(|load| load.major_faults)?, each_second(|load| load.read_bytes)?);
    let RankLoad { reclaim_ns, io_wait_ns, .. } = rank.trace.load;
    if faults > 0 || reclaim_ns > io_wait_ns {
        let file = rank.process.host.fault_files.iter().flatten().next();
        let file = file.map(|file| format!(", most on {}", file.path)).unwrap_or_default();
        let sentence = format!(
            "Page faults: it waited for the disk or for free memory {shares}, with {} major faults a \
             second{file}.",
            number(faults),
        );
        return cause(sentence, "Give it more memory, or read ahead what it maps.");
    }
    let sentence = format!(
        "IO: it waited for storage {shares}, reading {}/s and writing {}/s.",
        bytes(read),
        bytes(each_second(|load| load.written_bytes)?),
    );
    cause(sentence, "Check its storage, and move its reads and writes out of the step.")
}

/// A throttled GPU, or a degraded link.
pub(super) fn of_device(ranks: &[ComparedRank], index: usize) -> Option<SlowRankCause> {
    let throttled = |rank: &ComparedRank| {
        let reasons =
            rank.devices().filter_map(|device| Some((device.index, device.throttled.as_ref()?)));
        let shares = reasons.flat_map(|(index, reasons)| {
            let slowing = reasons
                .iter()
                .filter_map(move |(&reason, &share)| Some((share, index, words(reason)?)));
            slowing.chain([(0.0, index, "")])
        });
        shares.max_by(|a, b| a.0.total_cmp(&b.0))
    };
    if let Some((share, device, reason)) = throttled(&ranks[index])
        && share >= THROTTLED_SHARE
        && usual(ranks, index, |other| Some(throttled(other)?.0))
            .is_some_and(|usual_share| usual_share < THROTTLED_SHARE / 5.0)
    {
        let share = percent(share);
        return Some(SlowRankCause {
            sentence: format!(
                "Its {} was throttled by {reason} {share} of the time, and the others were not.",
                gpu_name(device)
            ),
            next_step: "Check that GPU's cooling, power and clock settings, or move the rank off it.",
            confidence: Confidence::Medium,
        });
    }
    ranks[index].trace.links.iter().find_map(|(device, link)| {
        let usual = |figure: fn(&GpuLinks) -> Option<u64>| {
            Some((
                figure(link)?,
                usual(ranks, index, |other| figure(other.trace.links.values().next()?))?,
            ))
        };
        let is_narrow = link.pcie_width < link.max_pcie_width;
        let fault = match (
            usual(|link| link.pcie_width.map(u64::from)),
            usual(|link| link.active_nvlinks.map(u64::from)),
            usual(|link| Some(link.errors)),
        ) {
            (Some((own, usual)), ..) if own < usual && is_narrow => {
                format!("runs PCIe at x{own}, and the others at x{usual}")
            }
            (_, Some((own, usual)), _) if own < usual => {
                format!("has {own} NVLinks up, and the others {usual}")
            }
            (.., Some((own, usual)))
                if own >= LINK_ERRORS && own / TIMES_THE_USUAL_ERRORS >= usual =>
            {
                format!("had {} link errors and replays, and the others {usual}", number(own))
            }
            _ => return None,
        };
        cause(
            format!("A degraded link: its {} {fault}.", gpu_name(*device)),
            "Have that GPU's slot, riser and links checked.",
        )
    })
}

fn words(reason: ThrottleReason) -> Option<&'static str> {
    use ThrottleReason::*;
    match reason {
        PowerCap | PowerBrake => Some("its power limit"),
        SoftwareThermal | HardwareThermal => Some("heat"),
        HardwareSlowdown => Some("a hardware slowdown"),
        ApplicationClocks => Some("its clock setting"),
        Idle | SyncBoost | DisplayClocks => None,
    }
}

fn numa(ranks: &[ComparedRank], index: usize) -> Option<SlowRankCause> {
    let misplaced = |rank: &ComparedRank| {
        let numa = rank.trace.numa.get(&rank.process.pid)?;
        let gpu = rank.trace.links.values().find_map(|link| link.numa_node);
        let memory = numa
            .resident
            .iter()
            .max_by_key(|resident| resident.bytes)
            .map(|resident| resident.node);
        let is_far = |node: &u32| !numa.cpu_nodes.is_empty() && !numa.cpu_nodes.contains(node);
        let far = [("its GPU", gpu), ("most of its memory", memory)];
        far.into_iter().find_map(|(what, node)| Some((what, node.filter(is_far)?)))
    };
    let (what, node) = misplaced(&ranks[index])?;
    usual(ranks, index, |other| Some(misplaced(other).is_some())).filter(|is_common| !is_common)?;
    cause(
        format!("NUMA placement: {what} is on node {node}, where it may not run."),
        "Bind its CPUs and its memory to its GPU's node.",
    )
}

/// The counters are the whole host's, so only a host can stand out.
fn network(ranks: &[ComparedRank], index: usize) -> Option<SlowRankCause> {
    let rank = &ranks[index];
    let elsewhere = |other: &ComparedRank| {
        (other.summary.session.host != rank.summary.session.host).then_some(other.trace.network)
    };
    let own = rank.trace.network;
    let resent = share(own.retransmits, own.sent_segments).unwrap_or(0.0);
    let usual_resent = usual(ranks, index, |other| {
        elsewhere(other)
            .map(|network| share(network.retransmits, network.sent_segments).unwrap_or(0.0))
    });
    let usual_errors = usual(ranks, index, |other| Some(elsewhere(other)?.errors));
    let sentence = if resent >= RETRANSMIT_SHARE.max(4.0 * usual_resent?) {
        format!("Retransmits: its host sent {} of its TCP segments again.", percent(resent))
    } else if own.errors > 0 && usual_errors? == 0 {
        format!("A degraded link: its host had {} InfiniBand errors.", number(own.errors))
    } else {
        return None;
    };
    cause(sentence, "Have its host's network port and cable checked.")
}
