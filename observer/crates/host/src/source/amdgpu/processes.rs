//! Each process's use of each AMD GPU.
//!
//! The compute driver (KFD) counts ROCm's memory, and `fdinfo` counts that of graphics and Vulkan.
//! Some kernels count ROCm's in both, so the larger figure is taken and not the sum.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use observer_model::Pid;

use super::card::Card;
use crate::source::device_users::{DeviceShare, DeviceShares, DeviceUsers};
use crate::source::pace::IntervalTimer;
use crate::source::polling::{NextPoll, Poll, PollOutcome, PolledSource};
use crate::source::watch::PerWatchedProcess;
use crate::source::{device_users, task};
use crate::text;

/// Finding a process's GPU descriptors costs a call for each one that it has open.
const SEARCH_PERIOD: Duration = Duration::from_secs(5);

pub(super) struct AmdgpuProcesses {
    root: PathBuf,
    cards: Vec<(Card, DeviceUsers)>,
    tracked: PerWatchedProcess<GpuDescriptors>,
    /// Each client's engine time at the last poll.
    engine_ns: BTreeMap<ClientId, u64>,
    last_poll: Option<Instant>,
}

#[derive(Default)]
struct GpuDescriptors {
    searched: IntervalTimer,
    descriptors: Vec<u32>,
}

/// A card's PCI address, and the number of one opening of it.
type ClientId = (String, u64);

impl AmdgpuProcesses {
    pub fn new(root: &Path, cards: Vec<Card>) -> Self {
        let cards = cards.into_iter().map(|card| (card, DeviceUsers::default())).collect();
        let (tracked, engine_ns, last_poll) = Default::default();
        Self { root: root.into(), cards, tracked, engine_ns, last_poll }
    }

    /// The shares of watched processes, by each card's PCI address.
    fn read_fdinfo(&mut self, poll: &Poll) -> BTreeMap<String, DeviceShares> {
        let elapsed_ns = self.last_poll.replace(poll.now).map(|last| (poll.now - last).as_nanos());
        let before = std::mem::take(&mut self.engine_ns);
        let (mut by_card, mut seen) = (BTreeMap::<_, DeviceShares>::new(), BTreeSet::new());
        for (watched, tracked) in self.tracked.follow(&poll.hub.watched) {
            let is_due = tracked.searched.fire(poll.now, SEARCH_PERIOD) || poll.is_last;
            if !is_due && tracked.descriptors.is_empty() {
                continue;
            }
            let Some(found) = task::find(&self.root.join("proc"), watched) else { continue };
            if is_due {
                tracked.descriptors = task::descriptors(&found.directory, "/dev/dri/");
            }
            for descriptor in &tracked.descriptors {
                let info = text::read(found.directory.join(format!("fdinfo/{descriptor}")));
                // A client shared by `dup` or `fork` counts once, for the longest watched.
                let Some(id) = client_id(&info).filter(|id| seen.insert(id.clone())) else {
                    continue;
                };
                let engines = ["drm-engine-gfx", "drm-engine-compute"];
                let busy_ns = text::sum(engines.map(|engine| text::field(&info, engine)));
                let percent = || {
                    let recent_ns = u128::from(busy_ns?.checked_sub(*before.get(&id)?)?);
                    u32::try_from((recent_ns * 100).checked_div(elapsed_ns?)?).ok()
                };
                let share =
                    DeviceShare { used_bytes: vram_bytes(&info), utilization_percent: percent() };
                by_card
                    .entry(id.0.clone())
                    .or_default()
                    .entry(Some(watched.pid))
                    .or_default()
                    .add(share);
                self.engine_ns.extend(busy_ns.map(|ns| (id, ns)));
            }
        }
        by_card
    }
}

impl PolledSource for AmdgpuProcesses {
    const NAME: &'static str = super::NAME;

    fn subject(&self) -> String {
        "the list of GPU processes".into()
    }

    fn poll(&mut self, poll: &Poll) -> PollOutcome {
        let mut by_card = self.read_fdinfo(poll);
        let kfd = self.root.join("sys/class/kfd/kfd/proc");
        let listed = text::numbered(&kfd, "");
        let (proc, watched) = (self.root.join("proc"), poll.hub.watched.snapshot());
        let known = device_users::identify(&proc, &watched, listed.iter().copied(), "/dev/kfd");
        for (card, device_users) in &mut self.cards {
            let mut shares = by_card.remove(&card.pci_bus_id).unwrap_or_default();
            for number in &listed {
                let vram = |id| text::value(kfd.join(format!("{number}/vram_{id}")));
                let bytes = text::sum(card.kfd_ids.iter().map(vram)).filter(|&bytes| bytes > 0);
                if let Some(bytes) = bytes {
                    add_compute(&mut shares, known.get(number).copied(), bytes);
                }
            }
            // ROCm opens every card, whichever it uses.
            shares.retain(|_, share| share.used_bytes > Some(0));
            device_users.report(poll, card.index, shares, true);
        }
        PollOutcome::new(None, NextPoll::Tick(poll.hub.slow_interval()))
    }
}

fn add_compute(shares: &mut DeviceShares, pid: Option<Pid>, bytes: u64) {
    let share = shares.entry(pid).or_default();
    match pid {
        // ROCm's queues bypass the scheduler that counts engine time, so its 0 is not idleness.
        Some(_) => {
            *share = DeviceShare {
                used_bytes: share.used_bytes.max(Some(bytes)),
                utilization_percent: None,
            };
        }
        None => share.add(DeviceShare { used_bytes: Some(bytes), utilization_percent: None }),
    }
}

fn client_id(info: &str) -> Option<ClientId> {
    Some((text::line(info, "drm-pdev")?.into(), text::field(info, "drm-client-id")?))
}

fn vram_bytes(info: &str) -> Option<u64> {
    let amount =
        text::line(info, "drm-resident-vram").or_else(|| text::line(info, "drm-memory-vram"))?;
    let unit = match amount.split(' ').nth(1) {
        None => 1,
        Some("KiB") => text::KIB,
        Some("MiB") => text::KIB * text::KIB,
        Some(_) => return None,
    };
    text::numbers(amount).next()?.checked_mul(unit)
}
