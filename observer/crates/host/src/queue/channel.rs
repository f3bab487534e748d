//! A [`DroppingQueue`] shared between threads.

use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::{DroppingQueue, QueueSize};

/// Makes a channel that holds at most `capacity` items.
pub fn channel<T>(capacity: usize) -> (QueueSender<T>, QueueReceiver<T>) {
    let state = ChannelState { queue: DroppingQueue::new(QueueSize::items(capacity)), senders: 1 };
    let channel = Arc::new(Channel { state: Mutex::new(state), changed: Condvar::new() });
    (QueueSender(channel.clone()), QueueReceiver(channel))
}

struct Channel<T> {
    state: Mutex<ChannelState<T>>,
    changed: Condvar,
}

struct ChannelState<T> {
    queue: DroppingQueue<T>,
    senders: usize,
}

impl<T> Channel<T> {
    fn lock(&self) -> MutexGuard<'_, ChannelState<T>> {
        crate::sync::lock(&self.state)
    }
}

/// The producer's end of a [`channel`]. It never waits for the consumer.
pub struct QueueSender<T>(Arc<Channel<T>>);

impl<T> QueueSender<T> {
    /// Returns false if the item was dropped, because the queue is full or the receiver has gone.
    pub fn push(&self, item: T) -> bool {
        let is_queued = self.0.lock().queue.push(item);
        self.0.changed.notify_one();
        is_queued
    }

    /// How many items the channel has dropped since it was made.
    pub fn dropped(&self) -> u64 {
        self.0.lock().queue.dropped()
    }
}

impl<T> Clone for QueueSender<T> {
    fn clone(&self) -> Self {
        self.0.lock().senders += 1;
        Self(self.0.clone())
    }
}

impl<T> Drop for QueueSender<T> {
    fn drop(&mut self) {
        self.0.lock().senders -= 1;
        self.0.changed.notify_one();
    }
}

/// The consumer's end of a [`channel`]. As an iterator it waits for each item, and ends once the
/// queue is empty and every sender has gone.
pub struct QueueReceiver<T>(Arc<Channel<T>>);

impl<T> QueueReceiver<T> {
    /// Takes the oldest item without waiting.
    pub fn pop(&self) -> Option<T> {
        self.0.lock().queue.pop()
    }

    /// Takes the oldest item, and waits up to `timeout` for one.
    pub fn pop_timeout(&self, timeout: Duration) -> Result<T, RecvTimeoutError> {
        let woken = self.0.changed.wait_timeout_while(self.0.lock(), timeout, must_wait);
        let (mut state, _) = woken.unwrap_or_else(PoisonError::into_inner);
        match state.queue.pop() {
            Some(item) => Ok(item),
            None if state.senders == 0 => Err(RecvTimeoutError::Disconnected),
            None => Err(RecvTimeoutError::Timeout),
        }
    }
}

impl<T> Iterator for QueueReceiver<T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        let woken = self.0.changed.wait_while(self.0.lock(), must_wait);
        woken.unwrap_or_else(PoisonError::into_inner).queue.pop()
    }
}

impl<T> Drop for QueueReceiver<T> {
    /// Drops what is queued, and leaves no room for more.
    fn drop(&mut self) {
        let queue = &mut self.0.lock().queue;
        queue.limit = QueueSize::items(0);
        queue.retain(|_| false);
    }
}

fn must_wait<T>(state: &mut ChannelState<T>) -> bool {
    state.queue.is_empty() && state.senders > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_channel_drops_new_items_and_the_rest_outlive_the_senders() {
        let (sender, receiver) = channel(2);
        assert_eq!(receiver.pop_timeout(Duration::ZERO), Err(RecvTimeoutError::Timeout));
        assert_eq!([1, 2, 3].map(|item| sender.clone().push(item)), [true, true, false]);
        assert_eq!(sender.dropped(), 1);
        let consumer = std::thread::spawn(move || Vec::from_iter(receiver));
        drop(sender);
        assert_eq!(consumer.join().unwrap(), [1, 2]);
    }

    #[test]
    fn without_a_receiver_every_item_is_dropped() {
        let (sender, receiver) = channel(2);
        sender.push(1);
        drop(receiver);
        assert_eq!((sender.push(2), sender.dropped()), (false, 2));
    }
}
