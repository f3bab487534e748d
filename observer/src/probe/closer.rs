//! Detaching in the background. Closing a link waits for a grace period of the kernel's, and links
//! that close side by side share one.

use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock, RwLockWriteGuard},
    thread,
};

use super::link::Link;

/// Enough to close the `uprobe_multi` links of eight ranks at once.
const MAX_THREADS: usize = 256;
/// Perf links mostly close one at a time, under a lock of the kernel's.
const MAX_PERF_THREADS: usize = 8;
const STACK_BYTES: usize = 64 << 10;

/// Cloned beside each link, so that its owner can tell when they have all gone.
#[derive(Clone, Default)]
pub(super) struct Ticket(Arc<()>);

impl Ticket {
    pub fn all_closed(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

/// Dropping it waits until every link is closed.
#[derive(Default)]
pub(super) struct Closer(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    idle: Condvar,
    perf: RwLock<()>,
}

#[derive(Default)]
struct Queue {
    links: VecDeque<(Link, Ticket)>,
    threads: usize,
}

impl Closer {
    pub fn close(&self, links: impl IntoIterator<Item = Link>, ticket: &Ticket) {
        for link in links {
            let limit = if link.is_perf() { MAX_PERF_THREADS } else { MAX_THREADS };
            let mut queue = self.0.lock();
            queue.links.push_back((link, ticket.clone()));
            if queue.threads < limit {
                queue.threads += 1;
                drop(queue);
                let shared = self.0.clone();
                let builder = thread::Builder::new().name("detach".into()).stack_size(STACK_BYTES);
                if builder.spawn(move || shared.work()).is_err() {
                    self.0.work();
                }
            }
        }
    }

    pub fn backlog(&self) -> usize {
        let queue = self.0.lock();
        queue.links.len() + queue.threads
    }

    /// Attaching a perf link needs the kernel's lock too, and would wait its turn for every probe.
    pub fn pause_perf(&self) -> RwLockWriteGuard<'_, ()> {
        self.0.perf.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let is_slow = self.0.lock().links.iter().any(|(link, _)| link.is_perf());
        let _keeper = is_slow.then(super::keeper::start);
        drop(self.0.idle.wait_while(self.0.lock(), |queue| queue.threads > 0));
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        loop {
            let mut queue = self.lock();
            let Some((link, _ticket)) = queue.links.pop_front() else {
                queue.threads -= 1;
                return self.idle.notify_all();
            };
            drop(queue);
            let _turn = link.is_perf().then(|| self.perf.read());
            drop(link);
        }
    }
}
