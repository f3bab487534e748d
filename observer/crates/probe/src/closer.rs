//! Detaching in the background. Closing a link waits for a grace period of the kernel's, and links
//! that close side by side share one.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use observer_host::target::View;

use super::keeper;
use super::link::Link;

/// Enough to close the `uprobe_multi` links of eight ranks at once.
const MAX_THREADS: usize = 256;
/// Perf links mostly close one at a time, under a lock of the kernel's.
const MAX_PERF_THREADS: usize = 8;
/// Longer than the time between two attaches of one library's probes.
const PAUSE: Duration = Duration::from_millis(30);
const STACK_BYTES: usize = 64 << 10;

/// Cloned beside each link, so that its owner can tell when they have all gone.
#[derive(Clone, Default)]
pub(super) struct Ticket(Arc<AtomicU64>);

impl Ticket {
    pub fn all_closed(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// The longest that one of its perf links has taken to go, since this was last called. Such a
    /// link loses its program at once, and its breakpoint only then.
    pub fn take_lingering_ns(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}

/// Dropping it waits until every link is closed.
#[derive(Default)]
pub(super) struct Closer(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    idle: Condvar,
}

type Closing = (Link, Ticket, Instant);

#[derive(Default)]
struct Queue {
    links: VecDeque<Closing>,
    threads: usize,
    paused_at: Option<Instant>,
    /// Links that stay for as long as a thread has a tracer.
    held: Vec<(Vec<Link>, View)>,
}

impl Closer {
    pub fn close(&self, links: impl IntoIterator<Item = Link>, ticket: &Ticket) {
        self.enqueue(links, ticket, VecDeque::push_back);
    }

    /// For probes that cost a job time for as long as they stay.
    pub fn close_first(&self, links: impl IntoIterator<Item = Link>, ticket: &Ticket) {
        self.enqueue(links, ticket, VecDeque::push_front);
    }

    pub fn close_after_tracer(&self, links: Vec<Link>, thread: View) {
        if !links.is_empty() {
            self.0.lock().held.push((links, thread));
        }
    }

    /// Closes those whose tracer has left.
    pub fn review_held(&self) {
        let free: Vec<_> =
            self.0.lock().held.extract_if(.., |it| it.1.tracer().is_none()).collect();
        self.close(free.into_iter().flat_map(|it| it.0), &Ticket::default());
    }

    fn enqueue(
        &self,
        links: impl IntoIterator<Item = Link>,
        ticket: &Ticket,
        push: fn(&mut VecDeque<Closing>, Closing),
    ) {
        for link in links {
            let limit = if link.is_perf() { MAX_PERF_THREADS } else { MAX_THREADS };
            let mut queue = self.0.lock();
            push(&mut queue.links, (link, ticket.clone(), Instant::now()));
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
    pub fn pause_perf(&self) {
        self.0.lock().paused_at = Some(Instant::now());
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.review_held();
        let is_slow = self.0.lock().links.iter().any(|(link, ..)| link.is_perf());
        let _keeper = is_slow.then(|| keeper::start(&[]));
        drop(self.0.idle.wait_while(self.0.lock(), |queue| queue.threads > 0));
        let held = std::mem::take(&mut self.0.lock().held);
        let traced = Vec::from_iter(held.iter().map(|it| it.1));
        let _second_keeper = (!held.is_empty()).then(|| keeper::start(&traced));
        drop(held);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        loop {
            let mut queue = self.lock();
            if queue.paused_at.is_some_and(|it| it.elapsed() < PAUSE) {
                drop(queue);
                thread::sleep(PAUSE);
                continue;
            }
            let Some((link, ticket, queued_at)) = queue.links.pop_front() else {
                queue.threads -= 1;
                return self.idle.notify_all();
            };
            drop(queue);
            let is_perf = link.is_perf();
            drop(link);
            if is_perf {
                ticket.0.fetch_max(queued_at.elapsed().as_nanos() as u64, Relaxed);
            }
        }
    }
}
