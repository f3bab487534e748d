//! A session of the agent's, with the real feed between it and a scripted agent.

use std::sync::Arc;

use observer_model::{Loss, Overhead};

use super::*;
use crate::poller::Waker;
use crate::source::{AgentFeed, Delivery, DeliveryQueue};

/// Plays these deliveries, each at its time in milliseconds.
fn play(test: &SessionTest, deliveries: Vec<(u64, Delivery)>) -> WrittenSession {
    let queue = Arc::new(DeliveryQueue::new(Arc::new(Waker::new().unwrap())).unwrap());
    for (ms, delivery) in deliveries {
        test.script.at(ms, ScriptEvent::Deliver(queue.clone(), delivery.into()));
    }
    // The feed replaces the scripted source, whose waiting record would end every wait at once.
    test.script.clone().drain();
    let mut session = test.start(Box::new(AgentFeed::new(queue)));
    let reason = session.run_for_agent().unwrap();
    test.finish(session, reason)
}

fn totals() -> Delivery {
    Delivery { totals: Some((Loss::default(), Overhead::default())), ..Delivery::default() }
}

#[test]
fn the_session_has_no_timer_of_its_own_and_ends_when_the_agent_says_so() {
    let mut test = SessionTest::new();
    test.settings.duration = Some(Duration::from_secs(2));
    let last = Record { timestamp_ns: test.script.to_ns(89_000), body: launches(1) };
    let end = Delivery { records: vec![last], end: Some(EndReason::Signal), ..totals() };
    let written = play(&test, vec![(1000, totals()), (60_000, totals()), (90_000, end)]);
    assert_eq!(test.script.log().wakes, [1000, 60_000, 90_000]);
    assert_eq!(written.times_of(|body| matches!(body, Body::Overhead(_))), [1000, 60_000, 90_000]);
    assert_eq!(written.times_of(|body| matches!(body, Body::Calls(_))), [89_000]);
    assert_eq!(written.end(), (90_000, EndReason::Signal));
}

#[test]
fn records_that_overflow_the_queue_are_counted() {
    let queue = Arc::new(DeliveryQueue::new(Arc::new(Waker::new().unwrap())).unwrap());
    let records = vec![Record { timestamp_ns: 1, body: exit(WORKER) }; 40_000];
    queue.deliver(Delivery { records, ..totals() }, false);
    let (mut feed, mut taken) = (AgentFeed::new(queue), Vec::new());
    feed.take(&mut taken);
    assert_eq!(taken.len(), 32_768);
    assert_eq!(feed.loss().causes["session_too_slow"], 40_000 - 32_768);
}
