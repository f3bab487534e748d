//! The sites of one pool that were confirmed to grow, remembered past the job's clean-up.

use std::collections::BTreeMap;

use observer_model::blame::{Holder, holders};
use observer_model::{SECOND_NS, Site, Sites};

use super::rise::SHUTDOWN_NS;
use crate::code::bounded;

/// A leak through one line can come by a stack for each layer of a model.
const SITES: usize = 128;
/// A sampled pool is looked at seldom, so a site still counts as growing for this long without news,
/// unless this many records have found it no larger.
const SILENCE_NS: u64 = 30 * SECOND_NS;
const QUIET_RECORDS: u32 = 3;

#[derive(Debug, Default)]
pub(crate) struct GrowingSites {
    by_id: BTreeMap<u32, GrowingSite>,
    last_ns: u64,
    pub exact: bool,
}

#[derive(Debug)]
struct GrowingSite {
    /// As it was before any clean-up.
    site: Site,
    /// When there was last news of its growing.
    grew_ns: u64,
    /// How many records have come since.
    quiet: u32,
    /// When it stopped being confirmed, and whether that was because its memory was freed.
    cleared: Option<(u64, bool)>,
}

impl GrowingSite {
    fn has_kept_all(&self) -> bool {
        self.cleared.is_none_or(|(_, freed)| !freed)
    }
}

impl GrowingSites {
    pub fn push(&mut self, at_ns: u64, sites: &Sites) {
        if at_ns <= self.last_ns {
            return;
        }
        (self.last_ns, self.exact) = (at_ns, sites.exact);
        for (id, suspect) in self.by_id.iter_mut().filter(|(_, it)| it.cleared.is_none()) {
            suspect.quiet = suspect.quiet.saturating_add(1);
            let now = sites.sites.iter().find(|site| site.id == *id);
            let freed = now.is_none_or(|now| now.live_bytes < suspect.site.live_bytes / 2);
            if freed || now.is_some_and(|now| now.growth.is_none()) {
                suspect.cleared = Some((at_ns, freed));
            }
        }
        for site in sites.sites.iter().filter(|site| site.growth.is_some()) {
            let rises = |site: &Site| site.growth.map(|growth| (growth.since_ns, growth.rises));
            let is_news = self.by_id.get(&site.id).is_none_or(|known| {
                site.live_bytes > known.site.live_bytes || rises(site) > rises(&known.site)
            });
            if is_news {
                let mut site = Site { stack: bounded(&site.stack), ..*site };
                // Confirmation starts over after a pause or a lost event, but the leak does not.
                let earlier = self.by_id.get(&site.id).filter(|known| known.has_kept_all());
                if let Some((now, then)) =
                    site.growth.as_mut().zip(earlier.and_then(|it| it.site.growth))
                {
                    now.since_ns = now.since_ns.min(then.since_ns);
                }
                self.by_id
                    .insert(site.id, GrowingSite { site, grew_ns: at_ns, quiet: 0, cleared: None });
            }
        }
        while self.by_id.len() > SITES {
            let weight = |it: &GrowingSite| (it.cleared.is_none(), it.site.live_bytes);
            let lightest = self.by_id.iter().min_by_key(|(_, it)| weight(it)).map(|(&id, _)| id);
            self.by_id.retain(|&id, _| Some(id) != lightest);
        }
    }

    /// The lines that were growing at `until_ns` and had grown since `from_ns`, the fastest first.
    pub(super) fn growing(&self, from_ns: u64, until_ns: u64) -> Vec<Holder> {
        let stands = |suspect: &&GrowingSite| {
            let began = suspect.site.growth.is_some_and(|growth| growth.since_ns < until_ns);
            let lasted = suspect.cleared.is_none_or(|(at_ns, freed)| {
                at_ns.saturating_add(if freed { SHUTDOWN_NS } else { 0 }) >= until_ns
            });
            let is_unseen = !self.exact && suspect.quiet < QUIET_RECORDS;
            let silence_ns = if is_unseen { SILENCE_NS } else { 0 };
            began && lasted && suspect.grew_ns.saturating_add(silence_ns) >= from_ns
        };
        let mut lines = holders(self.by_id.values().filter(stands).map(|suspect| &suspect.site));
        lines.sort_by_key(|line| std::cmp::Reverse(line.bytes_per_second));
        lines
    }
}
