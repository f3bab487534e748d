//! What each session takes, and what is given up next. Nothing here touches the disk.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};
use smallstr::SmallString;

use super::Usage;
use crate::Limits;

/// `analyze` opens each session's folder, and this many take it about a second.
pub(super) const MAX_SESSIONS: usize = 10_000;
/// One part in this many stays free, for what is written while the janitor makes room.
const HEADROOM_PARTS: u64 = 16;
/// Old OOMs give way to live sessions up to one part in this many.
const LIVE_PARTS: u64 = 2;
/// An ended session loses at least one part in this many at a time, so it is listed few times.
const TRIM_PARTS: u64 = 16;
/// Segments are an eighth of this, and smaller ones would hold little but their opening.
const MIN_SHARE_BYTES: u64 = 128 << 10;

/// One session, as the index has it too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    /// Inline, since a string that outlives its session would keep a page of the heap from going back.
    pub id: SmallString<[u8; 36]>,
    pub uid: u32,
    pub bytes: u64,
    /// Unix time. `None` while it is live, and until a killed agent's session is repaired.
    pub ended_s: Option<u64>,
    pub oom: bool,
    /// It was found without an entry, so all that we know of it is its owner's word.
    pub stray: bool,
}

impl Default for Entry {
    fn default() -> Self {
        Self { id: SmallString::new(), uid: 0, bytes: 0, ended_s: None, oom: false, stray: false }
    }
}

/// A closed segment of a live session.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Part {
    Journal(u32),
    /// A Stormlog segment, by its name.
    Events(String),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    pub part: Part,
    pub bytes: u64,
    pub closed_s: u64,
}

#[derive(Debug, Default)]
pub(super) struct Live {
    pub entry: Entry,
    /// What the index says.
    pub noted_bytes: u64,
    /// What cannot be removed while the session lives.
    pub fixed_bytes: u64,
    /// Oldest first.
    pub pieces: VecDeque<Piece>,
    /// Removed, and the writer has not heard yet.
    pub gone: Vec<Part>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Remove {
        id: String,
    },
    /// Takes this much off an ended session's start.
    Trim {
        id: String,
        bytes: u64,
    },
    Shorten {
        id: String,
        piece: Piece,
    },
}

#[derive(Debug)]
pub(super) struct Books {
    pub limits: Limits,
    pub live: BTreeMap<String, Live>,
    /// Oldest first.
    ended: VecDeque<Entry>,
    ended_bytes: u64,
    removed: u64,
    /// The janitor has something to look at.
    pub changed: bool,
    pub closed: bool,
}

impl Books {
    pub fn new(limits: Limits, ended: Vec<Entry>) -> Self {
        let ended_bytes = ended.iter().map(|entry| entry.bytes).fold(0, u64::saturating_add);
        let (live, removed, changed, closed) = Default::default();
        Self { limits, live, ended: ended.into(), ended_bytes, removed, changed, closed }
    }

    pub fn usage(&self) -> Usage {
        Usage {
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

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.ended.iter().chain(self.live.values().map(|live| &live.entry))
    }

    pub fn ended(&self) -> impl Iterator<Item = &Entry> {
        self.ended.iter()
    }

    /// A session's entry, for the index.
    pub fn note(&mut self, id: &str) -> Option<Entry> {
        if let Some(live) = self.live.get_mut(id) {
            live.noted_bytes = live.entry.bytes;
        }
        self.entries().rfind(|entry| entry.id == id).cloned()
    }

    /// The limits by which one live session sizes its segments and bundles.
    pub fn share(&self) -> Limits {
        let share = self.limits.max_bytes / self.live.len().max(1) as u64;
        Limits { max_bytes: share.max(MIN_SHARE_BYTES), ..self.limits }
    }

    pub fn add_ended(&mut self, entry: Entry) {
        let end = |entry: &Entry| entry.ended_s.unwrap_or(u64::MAX);
        let place = self.ended.iter().rposition(|other| end(other) <= end(&entry));
        self.ended_bytes = self.ended_bytes.saturating_add(entry.bytes);
        self.ended.insert(place.map_or(0, |before| before + 1), entry);
    }

    pub fn take_ended(&mut self, id: &str) -> Option<Entry> {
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

    /// Takes off the oldest piece of a session, and tells whether that is still live.
    pub fn shortened(&mut self, id: &str, piece: Piece) -> bool {
        let Some(live) = self.live.get_mut(id) else {
            self.trimmed(id, piece.bytes);
            return false;
        };
        live.pieces.pop_front();
        live.entry.bytes -= piece.bytes;
        live.gone.push(piece.part);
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
    pub fn next_step(&self, now_s: u64) -> Option<Step> {
        let is_old = |since_s: u64| now_s.saturating_sub(since_s) > self.limits.max_age.as_secs();
        let remove = |entry: &Entry| Step::Remove { id: entry.id.to_string() };
        if let Some(old) = self.ended.front().filter(|it| it.ended_s.is_some_and(is_old)) {
            return Some(remove(old));
        }
        let has_old = |live: &&Live| live.pieces.front().is_some_and(|it| is_old(it.closed_s));
        if let Some(live) = self.live.values().find(has_old) {
            return shorten(live);
        }
        if self.count() > MAX_SESSIONS {
            return self.oldest_of_the_busiest().map(remove);
        }
        let excess = Some(self.excess_bytes()).filter(|&excess| excess > 0)?;
        let give_up = |entry: &Entry| match excess.max(entry.bytes / TRIM_PARTS) {
            bytes if bytes < entry.bytes => Step::Trim { id: entry.id.to_string(), bytes },
            _ => remove(entry),
        };
        let fair_share = self.limits.max_bytes / LIVE_PARTS / self.live.len().max(1) as u64;
        (self.oldest_unprotected().map(give_up))
            .or_else(|| self.shorten_largest(fair_share))
            .or_else(|| self.oldest_oom().map(give_up))
            .or_else(|| self.shorten_largest(0))
    }

    /// Strays come first, since their size may be a lie that would cost others their sessions.
    fn oldest_unprotected(&self) -> Option<&Entry> {
        let unprotected = self.ended.iter().filter(|entry| entry.stray || !entry.oom);
        unprotected.min_by_key(|entry| (!entry.stray, entry.oom))
    }

    /// Of the user with the most sessions, since anyone can start short jobs at will.
    fn oldest_of_the_busiest(&self) -> Option<&Entry> {
        let mut counts = BTreeMap::<u32, usize>::new();
        self.ended.iter().for_each(|entry| *counts.entry(entry.uid).or_default() += 1);
        self.ended.iter().min_by_key(|it| (!it.stray, std::cmp::Reverse(counts[&it.uid]), it.oom))
    }

    /// Of the user whose OOMs take the most, since anyone can run out of memory at will.
    fn oldest_oom(&self) -> Option<&Entry> {
        let mut users = BTreeMap::<u32, (u64, &Entry)>::new();
        for entry in &self.ended {
            let (bytes, _) = users.entry(entry.uid).or_insert((0, entry));
            *bytes = bytes.saturating_add(entry.bytes);
        }
        let first = |(bytes, oldest): &(u64, &Entry)| (*bytes, std::cmp::Reverse(oldest.ended_s));
        users.into_values().max_by_key(first).map(|(_, oldest)| oldest)
    }

    /// Among the live sessions that take more than `bytes`. One with an OOM comes last.
    fn shorten_largest(&self, bytes: u64) -> Option<Step> {
        let over = self.live.values().filter(|it| it.entry.bytes > bytes && !it.pieces.is_empty());
        shorten(over.max_by_key(|live| (!live.entry.oom, live.entry.bytes))?)
    }
}

fn shorten(live: &Live) -> Option<Step> {
    Some(Step::Shorten { id: live.entry.id.to_string(), piece: live.pieces.front()?.clone() })
}

/// The wall clock, which a restart does not set back.
pub(super) fn now_s() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
