//! The queue between a producer that must not wait and a consumer that may fall behind.
//!
//! A [`DroppingQueue`] is bounded, drops what does not fit, and counts what it drops. It has no lock
//! of its own, so its owner can guard it together with other state. [`channel`] adds the lock and
//! the wake-up for the common case of passing items to a thread.

mod channel;

use std::collections::VecDeque;

pub use self::channel::{QueueReceiver, QueueSender, channel};

/// An empty queue keeps room for this many items, and frees what a backlog made it allocate.
const IDLE_CAPACITY: usize = 1024;

/// How much a queue holds, or may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueSize {
    pub items: usize,
    pub bytes: usize,
}

impl QueueSize {
    /// A limit on the number of items alone.
    pub const fn items(items: usize) -> Self {
        Self { items, bytes: usize::MAX }
    }

    pub fn fits(self, limit: Self) -> bool {
        self.items <= limit.items && self.bytes <= limit.bytes
    }
}

/// A first-in, first-out queue that drops a new item when it is full.
#[derive(Debug)]
pub struct DroppingQueue<T> {
    /// Each item with its size in bytes.
    entries: VecDeque<(T, usize)>,
    bytes: usize,
    limit: QueueSize,
    dropped: u64,
}

impl<T> DroppingQueue<T> {
    pub const fn new(limit: QueueSize) -> Self {
        Self { entries: VecDeque::new(), bytes: 0, limit, dropped: 0 }
    }

    /// Adds an item whose size does not matter. Returns false if the item was dropped.
    pub fn push(&mut self, item: T) -> bool {
        self.push_within(item, 0, self.limit)
    }

    /// Adds an item of `bytes` if the queue then stays within both its own limit and `limit`.
    /// Giving less important items a lower limit keeps the remaining room for the others.
    pub fn push_within(&mut self, item: T, bytes: usize, limit: QueueSize) -> bool {
        let size =
            QueueSize { items: self.entries.len() + 1, bytes: self.bytes.saturating_add(bytes) };
        if !size.fits(limit) || !size.fits(self.limit) {
            self.dropped += 1;
            return false;
        }
        self.entries.push_back((item, bytes));
        self.bytes = size.bytes;
        true
    }

    /// Removes the oldest item.
    pub fn pop(&mut self) -> Option<T> {
        let (item, bytes) = self.entries.pop_front()?;
        self.bytes -= bytes;
        if self.entries.is_empty() {
            self.entries.shrink_to(IDLE_CAPACITY);
        }
        Some(item)
    }

    /// Removes the oldest items, until they reach the count or the bytes of `size`.
    pub fn pop_batch(&mut self, size: QueueSize) -> Vec<T> {
        let bytes_before = self.bytes;
        let mut batch = Vec::with_capacity(size.items.min(self.entries.len()));
        while batch.len() < size.items
            && bytes_before - self.bytes < size.bytes
            && let Some(item) = self.pop()
        {
            batch.push(item);
        }
        batch
    }

    /// Drops the queued items for which `keep` is false, and returns how many those were.
    pub fn retain(&mut self, mut keep: impl FnMut(&T) -> bool) -> u64 {
        let before = self.entries.len();
        self.entries.retain(|(item, _)| keep(item));
        self.bytes = self.entries.iter().map(|(_, bytes)| bytes).sum();
        let removed = (before - self.entries.len()) as u64;
        self.dropped += removed;
        removed
    }

    pub fn size(&self) -> QueueSize {
        QueueSize { items: self.entries.len(), bytes: self.bytes }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// How many items the queue has dropped since it was made.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lower_limit_keeps_room_for_other_items() {
        let mut queue = DroppingQueue::new(QueueSize::items(3));
        let minor = [1, 2, 3].map(|item| queue.push_within(item, 0, QueueSize::items(2)));
        assert_eq!((minor, queue.push(4), queue.push(5)), ([true, true, false], true, false));
        assert_eq!(
            (queue.pop_batch(QueueSize::items(2)), queue.pop(), queue.dropped()),
            (vec![1, 2], Some(4), 2)
        );
    }

    #[test]
    fn a_batch_ends_with_the_item_that_reaches_its_bytes() {
        let limit = QueueSize::items(10);
        let mut queue = DroppingQueue::new(limit);
        for bytes in [500, 60, 60, 60] {
            queue.push_within(bytes, bytes, limit);
        }
        let batches = [(); 3].map(|()| queue.pop_batch(QueueSize { bytes: 100, ..limit }));
        assert_eq!(batches, [vec![500], vec![60, 60], vec![60]]);
    }

    #[test]
    fn bytes_are_limited_and_given_back() {
        let limit = QueueSize { items: 10, bytes: 100 };
        let mut queue = DroppingQueue::new(limit);
        let pushed = [60, 60, 30, 10].map(|bytes| queue.push_within(bytes, bytes, limit));
        assert_eq!(pushed, [true, false, true, true]);
        assert_eq!((queue.retain(|&bytes| bytes != 30), queue.pop()), (1, Some(60)));
        assert_eq!((queue.size(), queue.dropped()), (QueueSize { items: 1, bytes: 10 }, 2));
    }
}
