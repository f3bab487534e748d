//! What phases need to know of the session as a whole: its ranks, devices, disks and cgroups.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use observer_model::text::clipped;
use observer_model::{Device, DiskKind};

use super::rank_group::{RANKS, RankGroup, RankGroups};
use super::tally::Quantity;

/// The most devices, disks or cgroups that are kept: several times what a source reports at once.
pub(super) const MAX_LISTED: usize = 256;
/// The least size at which the pool of names is swept.
const POOLED_NAMES: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(super) struct KnownDisk {
    pub name: String,
    pub kind: Option<DiskKind>,
    pub backing_kind: Option<DiskKind>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct KnownCgroup {
    pub path: String,
    /// Those that have been in it.
    pub groups: RankGroups,
    pub ancestor: bool,
    pub memory_limit_bytes: Option<u64>,
    pub cpu_quota_millicores: Option<u64>,
}

/// The session's ranks, devices, disks and cgroups, as phases refer to them.
#[derive(Clone, Debug, Default)]
pub(super) struct Topology {
    pub ebpf: bool,
    pub sees_block_io: bool,
    pub sees_fault_files: bool,
    pub cpu_count: Option<u32>,
    pub devices: Vec<Device>,
    /// The rank groups that have used each device, with the most that a process of each held there.
    pub gpu_users: BTreeMap<u32, BTreeMap<RankGroup, u64>>,
    pub disks: Vec<KnownDisk>,
    pub cgroups: Vec<KnownCgroup>,
    /// The rank groups that have had a process.
    pub populated: RankGroups,
    pub ranks_are_cut: bool,
    ranks: Vec<u32>,
    /// One bit for each figure that some record has had.
    measured: u64,
    names: BTreeSet<Arc<str>>,
    names_after_sweep: usize,
}

impl Topology {
    pub fn group(&mut self, rank: Option<u32>) -> RankGroup {
        let Some(rank) = rank else { return RankGroup::UNRANKED };
        if !self.ranks.contains(&rank) {
            match self.ranks.len() < RANKS {
                true => self.ranks.push(rank),
                false => self.ranks_are_cut = true,
            }
        }
        self.group_of(rank)
    }

    pub fn group_of(&self, rank: u32) -> RankGroup {
        let place = self.ranks.iter().position(|&known| known == rank);
        place.map_or(RankGroup::UNRANKED, |place| RankGroup(place as u8 + 1))
    }

    pub fn rank(&self, group: RankGroup) -> Option<u32> {
        self.ranks.get(usize::from(group.0).checked_sub(1)?).copied()
    }

    pub fn has_processes(&self, rank: u32) -> bool {
        let group = self.group_of(rank);
        group != RankGroup::UNRANKED && self.populated.has(group)
    }

    /// What a phase of this rank counts. A rank that no process's variables name is somewhere among
    /// the processes without one.
    pub fn groups_of(&self, rank: Option<u32>) -> RankGroups {
        let Some(rank) = rank else { return RankGroups::ALL };
        let own = RankGroups::only(self.group_of(rank));
        if self.has_processes(rank) { own } else { own.and(RankGroups::only(RankGroup::UNRANKED)) }
    }

    pub fn parent_of(&self, index: u32) -> Option<u32> {
        self.devices.iter().find(|device| device.index == index)?.parent
    }

    /// The rank groups that have used a device, or a MIG instance of it.
    pub fn users_of(&self, index: u32) -> RankGroups {
        let is_it = |used| used == index || self.parent_of(used) == Some(index);
        let users = self.gpu_users.iter().filter(|gpu| is_it(*gpu.0)).flat_map(|gpu| gpu.1.keys());
        users.fold(RankGroups::default(), |all, &group| all.and(RankGroups::only(group)))
    }

    pub fn disk(&mut self, name: &str) -> Option<u16> {
        let name = clipped(name);
        place_in(
            &mut self.disks,
            |disk| disk.name == name,
            || KnownDisk { name: name.clone(), ..KnownDisk::default() },
        )
    }

    pub fn cgroup(&mut self, path: &str) -> Option<u16> {
        let path = clipped(path);
        let new = || KnownCgroup { path: path.clone(), ..KnownCgroup::default() };
        place_in(&mut self.cgroups, |cgroup| cgroup.path == path, new)
    }

    pub fn note_measured(&mut self, quantity: Quantity) {
        self.measured |= 1 << quantity as u32;
    }

    pub fn measures(&self, quantity: Quantity) -> bool {
        self.measured & 1 << quantity as u32 != 0
    }

    /// One copy of a name serves every rank and every phase.
    pub fn name(&mut self, name: &str) -> Arc<str> {
        if let Some(known) = self.names.get(name) {
            return known.clone();
        }
        if self.names.len() >= POOLED_NAMES.max(2 * self.names_after_sweep) {
            self.names.retain(|name| Arc::strong_count(name) > 1);
            self.names_after_sweep = self.names.len();
        }
        let name = Arc::<str>::from(clipped(name));
        self.names.insert(name.clone());
        name
    }
}

fn place_in<T>(list: &mut Vec<T>, is_it: impl Fn(&T) -> bool, new: impl Fn() -> T) -> Option<u16> {
    let place = list.iter().position(is_it).or_else(|| {
        (list.len() < MAX_LISTED).then(|| {
            list.push(new());
            list.len() - 1
        })
    });
    place.map(|place| place as u16)
}

const _: () = assert!((Quantity::PageCache as u32) < u64::BITS && RANKS < u64::BITS as usize);
