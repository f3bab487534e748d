//! Which lines were still growing at a given time.

use observer_model::SECOND_NS;
use observer_model::blame::{BlamedLine, holders};

use super::rise::SHUTDOWN_NS;
use crate::state::process::growing_sites::{GrowingSite, GrowingSites};

/// A sampled pool is looked at seldom, so a site still counts as growing for this long without news,
/// unless this many records have found it no larger.
const SILENCE_NS: u64 = 30 * SECOND_NS;

const QUIET_RECORDS: u32 = 3;

impl GrowingSites {
    /// The lines that were growing at `until_ns` and had grown since `from_ns`, the fastest first.
    pub(super) fn growing(&self, from_ns: u64, until_ns: u64) -> Vec<BlamedLine> {
        let stands = |growing: &&GrowingSite| {
            let began = growing.site.growth.is_some_and(|growth| growth.since_ns < until_ns);
            let lasted = growing.cleared.is_none_or(|(at_ns, freed)| {
                at_ns.saturating_add(if freed { SHUTDOWN_NS } else { 0 }) >= until_ns
            });
            let is_unseen = !self.exact && growing.quiet < QUIET_RECORDS;
            let silence_ns = if is_unseen { SILENCE_NS } else { 0 };
            began && lasted && growing.grew_ns.saturating_add(silence_ns) >= from_ns
        };
        let mut lines = holders(self.by_id.values().filter(stands).map(|growing| &growing.site));
        lines.sort_by_key(|line| std::cmp::Reverse(line.bytes_per_second));
        lines
    }
}
