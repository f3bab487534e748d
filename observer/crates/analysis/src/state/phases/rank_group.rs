//! Groups of processes whose figures are summed: one for each rank, and one for those without.

/// Twice the GPUs of the largest host. Further ranks count as processes without a rank.
pub(super) const RANKS: usize = 32;

/// One rank's processes, or those that have no rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RankGroup(pub u8);

impl RankGroup {
    pub const UNRANKED: Self = Self(0);
}

/// A set of rank groups, with one bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RankGroups(u64);

impl RankGroups {
    pub const ALL: Self = Self(u64::MAX);

    pub fn only(group: RankGroup) -> Self {
        Self(1 << group.0)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, group: RankGroup) -> bool {
        self.meets(Self::only(group))
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = RankGroup> {
        (0..=RANKS as u8).map(RankGroup).filter(move |&group| self.has(group))
    }
}
