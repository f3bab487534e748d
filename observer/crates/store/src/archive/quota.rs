//! What each session takes, and what is removed next. Nothing here touches the disk.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use smallstr::SmallString;

use crate::limits::StoreLimits;

/// `analyze` opens each session's folder, and this many take it about a second.
pub(super) const MAX_SESSIONS: usize = 10_000;
/// One part in this many stays free, for what is written while the retention worker makes room.
const HEADROOM_PARTS: u64 = 16;
/// Ended sessions with an OOM are removed for live ones, until those have one part in this many.
const LIVE_PARTS: u64 = 2;
/// An ended session loses at least one part in this many at a time, so it is listed few times.
const TRIM_PARTS: u64 = 16;
/// Segments are an eighth of this, and smaller ones would hold little but the carried records.
const MIN_SHARE_BYTES: u64 = 128 << 10;

#[derive(Clone, Debug, Default)]
pub struct ArchiveUsage {
    /// What we wrote and have not removed, in whole blocks.
    pub bytes: u64,
    pub max_bytes: u64,
    /// Those that are live, and those that have ended.
    pub sessions: u64,
    pub removed_sessions: u64,
}

/// One session, as it is written to the index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct IndexEntry {
    /// Inline, since a string that outlives its session would keep a page of the heap from going back.
    pub id: SmallString<[u8; 36]>,
    pub uid: u32,
    pub bytes: u64,
    /// Unix time. `None` while it is live, and until a killed agent's session is repaired.
    pub ended_s: Option<u64>,
    pub oom: bool,
    /// Whether it was found without an entry. Its size then comes from files that its owner controls.
    #[serde(rename = "stray")]
    pub unindexed: bool,
}

impl Default for IndexEntry {
    fn default() -> Self {
        Self {
            id: SmallString::new(),
            uid: 0,
            bytes: 0,
            ended_s: None,
            oom: false,
            unindexed: false,
        }
    }
}

/// A closed segment of a live session.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SegmentId {
    Journal(u32),
    /// A Stormlog segment, by its name.
    Events(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ClosedSegment {
    pub id: SegmentId,
    pub bytes: u64,
    pub closed_s: u64,
}

#[derive(Debug, Default)]
pub(super) struct LiveSessionUsage {
    pub entry: IndexEntry,
    /// Its size as the index has it.
    pub indexed_bytes: u64,
    /// What cannot be removed while the session lives.
    pub fixed_bytes: u64,
    /// Its closed segments, oldest first.
    pub segments: VecDeque<ClosedSegment>,
    /// The segments that were removed since the writer last asked.
    pub removed: Vec<SegmentId>,
}

#[derive(Debug, PartialEq)]
pub(super) enum RetentionStep {
    Remove {
        id: String,
    },
    /// Takes this much off an ended session's start.
    Trim {
        id: String,
        bytes: u64,
    },
    /// Removes the oldest segment of a live session.
    Shorten {
        id: String,
        segment: ClosedSegment,
    },
}

#[derive(Debug)]
pub(super) struct DiskQuota {
    pub limits: StoreLimits,
    pub live: BTreeMap<String, LiveSessionUsage>,
    /// Oldest first.
    ended: VecDeque<IndexEntry>,
    ended_bytes: u64,
    removed: u64,
    /// Whether the retention worker has something to look at.
    pub changed: bool,
    pub closed: bool,
}

impl DiskQuota {
    pub fn new(limits: StoreLimits, ended: Vec<IndexEntry>) -> Self {
        let ended_bytes = ended.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add);
        let (live, removed, changed, closed) = Default::default();
        Self { limits, live, ended: ended.into(), ended_bytes, removed, changed, closed }
    }

    pub fn usage(&self) -> ArchiveUsage {
        ArchiveUsage {
            bytes: self.bytes(),
            max_bytes: self.limits.max_bytes,
            sessions: self.count() as u64,
            removed_sessions: self.removed,
        }
    }

    pub fn count(&self) -> usize {
        self.live.len() + self.ended.len()
    }

    fn bytes(&self) -> u64 {
        self.live.values().map(|live| live.entry.bytes).fold(self.ended_bytes, u64::saturating_add)
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &IndexEntry> {
        self.ended.iter().chain(self.live.values().map(|live| &live.entry))
    }

    pub fn ended(&self) -> impl Iterator<Item = &IndexEntry> {
        self.ended.iter()
    }

    /// A session's entry, for the index.
    pub fn entry_for_index(&mut self, id: &str) -> Option<IndexEntry> {
        if let Some(live) = self.live.get_mut(id) {
            live.indexed_bytes = live.entry.bytes;
        }
        self.entries().rfind(|entry| entry.id == id).cloned()
    }

    /// The limits by which one live session sizes its segments and bundles.
    pub fn share(&self) -> StoreLimits {
        let share = self.limits.max_bytes / self.live.len().max(1) as u64;
        StoreLimits { max_bytes: share.max(MIN_SHARE_BYTES), ..self.limits }
    }

    pub fn add_ended(&mut self, entry: IndexEntry) {
        let end = |entry: &IndexEntry| entry.ended_s.unwrap_or(u64::MAX);
        let place = self.ended.iter().rposition(|other| end(other) <= end(&entry));
        self.ended_bytes = self.ended_bytes.saturating_add(entry.bytes);
        self.ended.insert(place.map_or(0, |before| before + 1), entry);
    }

    pub fn take_ended(&mut self, id: &str) -> Option<IndexEntry> {
        let entry = self.ended.remove(self.ended.iter().position(|entry| entry.id == id)?)?;
        self.ended_bytes = self.ended_bytes.saturating_sub(entry.bytes);
        Some(entry)
    }

    pub fn removed(&mut self, id: &str) {
        self.removed += u64::from(self.take_ended(id).is_some());
    }

    pub fn trimmed(&mut self, id: &str, bytes: u64) {
        if let Some(entry) = self.ended.iter_mut().find(|entry| entry.id == id) {
            let bytes = bytes.min(entry.bytes);
            entry.bytes -= bytes;
            self.ended_bytes = self.ended_bytes.saturating_sub(bytes);
        }
    }

    /// Takes off a session's oldest segment, and returns whether the session is still live.
    pub fn shortened(&mut self, id: &str, segment: ClosedSegment) -> bool {
        let Some(live) = self.live.get_mut(id) else {
            self.trimmed(id, segment.bytes);
            return false;
        };
        live.segments.pop_front();
        live.entry.bytes -= segment.bytes;
        live.removed.push(segment.id);
        true
    }

    fn excess_bytes(&self) -> u64 {
        let max = self.limits.max_bytes;
        self.bytes().saturating_sub(max - max / HEADROOM_PARTS)
    }

    pub fn is_over(&self) -> bool {
        self.excess_bytes() > 0 || self.count() > MAX_SESSIONS
    }

    /// `None` when the limits hold, or nothing is left that could go.
    pub fn next_step(&self, now_s: u64) -> Option<RetentionStep> {
        let is_old = |since_s: u64| now_s.saturating_sub(since_s) > self.limits.max_age.as_secs();
        let remove = |entry: &IndexEntry| RetentionStep::Remove { id: entry.id.to_string() };
        if let Some(old) = self.ended.front().filter(|session| session.ended_s.is_some_and(is_old))
        {
            return Some(remove(old));
        }
        let has_old = |live: &&LiveSessionUsage| {
            live.segments.front().is_some_and(|segment| is_old(segment.closed_s))
        };
        if let Some(live) = self.live.values().find(has_old) {
            return shorten(live);
        }
        if self.count() > MAX_SESSIONS {
            return self.oldest_of_the_busiest().map(remove);
        }
        let excess = Some(self.excess_bytes()).filter(|&excess| excess > 0)?;
        let trim_or_remove = |entry: &IndexEntry| match excess.max(entry.bytes / TRIM_PARTS) {
            bytes if bytes < entry.bytes => RetentionStep::Trim { id: entry.id.to_string(), bytes },
            _ => remove(entry),
        };
        let fair_share = self.limits.max_bytes / LIVE_PARTS / self.live.len().max(1) as u64;
        (self.oldest_unprotected().map(trim_or_remove))
            .or_else(|| self.shorten_largest(fair_share))
            .or_else(|| self.oldest_oom().map(trim_or_remove))
            .or_else(|| self.shorten_largest(0))
    }

    /// Unindexed sessions come first, since a forged size must not cost others their sessions.
    fn oldest_unprotected(&self) -> Option<&IndexEntry> {
        let unprotected = self.ended.iter().filter(|entry| entry.unindexed || !entry.oom);
        unprotected.min_by_key(|entry| (!entry.unindexed, entry.oom))
    }

    /// The oldest session of the user with the most sessions, since anyone can start short jobs.
    fn oldest_of_the_busiest(&self) -> Option<&IndexEntry> {
        let mut counts = BTreeMap::<u32, usize>::new();
        for entry in &self.ended {
            *counts.entry(entry.uid).or_default() += 1;
        }
        self.ended.iter().min_by_key(|session| {
            (!session.unindexed, std::cmp::Reverse(counts[&session.uid]), session.oom)
        })
    }

    /// The oldest session of the user whose OOMs take the most, since anyone can cause an OOM.
    fn oldest_oom(&self) -> Option<&IndexEntry> {
        let mut users = BTreeMap::<u32, (u64, &IndexEntry)>::new();
        for entry in &self.ended {
            let (bytes, _) = users.entry(entry.uid).or_insert((0, entry));
            *bytes = bytes.saturating_add(entry.bytes);
        }
        let first =
            |(bytes, oldest): &(u64, &IndexEntry)| (*bytes, std::cmp::Reverse(oldest.ended_s));
        users.into_values().max_by_key(first).map(|(_, oldest)| oldest)
    }

    /// Shortens the largest live session that takes more than `bytes`. One with an OOM comes last.
    fn shorten_largest(&self, bytes: u64) -> Option<RetentionStep> {
        let over =
            self.live.values().filter(|live| live.entry.bytes > bytes && !live.segments.is_empty());
        shorten(over.max_by_key(|live| (!live.entry.oom, live.entry.bytes))?)
    }
}

fn shorten(live: &LiveSessionUsage) -> Option<RetentionStep> {
    Some(RetentionStep::Shorten {
        id: live.entry.id.to_string(),
        segment: live.segments.front()?.clone(),
    })
}

/// The wall clock, which a restart does not set back.
pub(super) fn now_s() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
