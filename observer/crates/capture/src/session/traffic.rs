//! A session under load: it records what the load tells, and ends the server if that is ours.

use std::io::{
    Write, {self},
};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use observer_analysis::serving::SHUTDOWN;
use observer_load::{News, Orders, Outbox, Plan, Trouble};
use observer_model::units::duration;
use observer_model::{Body, EndReason, Failure, FailureKind, Pid, Record, Serving};
use tokio::sync::watch;

use super::merge::Lead;
use super::signals::Received;
use super::{Bell, Session, Signals};
use crate::server::{Launch, Log};

/// Between looks for the server's ports. It grows, since a large model takes minutes.
const LOOK_PAUSE_NS: u64 = 25_000_000;
const HINT_NS: u64 = 20_000_000_000;
/// A connection can break a moment before the exit that broke it is seen.
const EXIT_WAIT: Duration = Duration::from_millis(200);

pub struct Traffic {
    bell: Arc<Bell>,
    outbox: Outbox,
    news: mpsc::Receiver<News>,
    say: fn(&str),
}

/// A server that we started.
pub struct Hosted {
    pub child: Child,
    pub launch: Launch,
    pub log: Log,
    pub shows_log: bool,
}

impl Traffic {
    pub fn new(say: fn(&str)) -> io::Result<Self> {
        let bell = Arc::new(Bell::new()?);
        let ringer = bell.clone();
        let (outbox, news) = Outbox::new(move || ringer.ring());
        Ok(Self { bell, outbox, news, say })
    }

    pub fn log(&self) -> io::Result<(Log, [OwnedFd; 2])> {
        Log::start(self.outbox.clone())
    }
}

struct Run<'a> {
    traffic: Traffic,
    hosted: Option<&'a mut Hosted>,
    orders: watch::Sender<Orders>,
    serving: Serving,
    started_ns: u64,
    look_ns: u64,
    /// Which port is waited for, until that has been said.
    hint: Option<String>,
    result: Option<Result<(), Trouble>>,
}

impl Session {
    /// Sends the load. A server of ours has gone when this returns, whatever happened.
    pub fn under_load(
        &mut self,
        (plan, serving): (Plan, Serving),
        traffic: Traffic,
        mut hosted: Option<Hosted>,
        signals: &Signals,
    ) -> io::Result<EndReason> {
        let started_ns = self.clock.now_ns();
        self.emit(Body::Serving(serving.clone().into()));
        if hosted.is_some() {
            self.marks.announce("load", started_ns);
        }
        let port = hosted
            .as_ref()
            .and_then(|it| it.launch.port)
            .map_or("a port".into(), |it| format!("port {it}"));
        let hint = plan.address.is_none().then(|| {
            format!("waiting for the server to open {port}; if it is up already, give --url")
        });
        let run =
            observer_load::start(plan, self.clock, traffic.outbox.clone()).and_then(|orders| {
                let (hosted, result) = (hosted.as_mut(), None);
                let mut run =
                    Run { traffic, hosted, orders, serving, started_ns, look_ns: 0, hint, result };
                let reason = self.follow(signals, &mut run)?;
                run.conclude(self);
                Ok((reason, run.serving.failure))
            });
        if let Some(mut hosted) = hosted {
            self.marks.announce(SHUTDOWN, self.clock.now_ns());
            self.take_marks();
            self.find_container(&mut hosted.launch);
            self.end_family();
            hosted.launch.container.iter().for_each(|it| it.kill());
            let _ = hosted.child.try_wait();
            let last_words = hosted.log.finish();
            if matches!(&run, Ok((_, Some(it))) if it.kind == FailureKind::Died) {
                let _ = io::stderr().write_all(&last_words);
            }
        }
        Ok(run?.0)
    }

    fn find_container(&mut self, launch: &mut Launch) {
        if let Some(container) = launch.container.as_mut().filter(|it| !it.has_started()) {
            self.observe_running(&container.processes());
        }
    }
}

impl Lead for Run<'_> {
    fn descriptor(&self) -> Option<std::os::fd::RawFd> {
        Some(self.traffic.bell.descriptor())
    }

    fn due_ns(&self) -> u64 {
        if self.hosted.is_some() && self.serving.url.is_none() { self.look_ns } else { u64::MAX }
    }

    fn turn(&mut self, session: &mut Session, is_time_up: bool) -> Option<EndReason> {
        while let Ok(news) = self.traffic.news.try_recv() {
            self.take(session, news);
        }
        session.take_marks();
        let now_ns = session.clock.now_ns();
        if now_ns >= self.due_ns()
            && let Some(hosted) = &mut self.hosted
        {
            self.look_ns = now_ns + LOOK_PAUSE_NS.max((now_ns - self.started_ns) / 200);
            session.find_container(&mut hosted.launch);
            let listeners = hosted.launch.listeners(session.supply.pids());
            let is_late = listeners.is_empty() && now_ns - self.started_ns >= HINT_NS;
            if let Some(hint) = self.hint.take_if(|_| is_late) {
                (self.traffic.say)(&hint);
            }
            self.orders.send_modify(|it| it.listeners = listeners);
        }
        if let Some(death) = self.death(session) {
            self.stop(FailureKind::Died, death);
        } else if is_time_up {
            self.stop(FailureKind::Interrupted, "--duration was over".into());
        }
        self.result.as_ref().map(|result| match result {
            Err((FailureKind::Interrupted, _)) if is_time_up => EndReason::Duration,
            Err((FailureKind::Interrupted, _)) => EndReason::Signal,
            _ => EndReason::LoadEnded,
        })
    }

    fn signal(&mut self, signal: Received) -> Option<EndReason> {
        if signal.asks_to_stop() {
            // Ctrl-C reaches the server too, which may well go first.
            self.orders.send_modify(|it| it.stop = None);
            self.stop(FailureKind::Interrupted, "a signal said to stop".into());
        }
        None
    }
}

impl Run<'_> {
    fn take(&mut self, session: &mut Session, news: News) {
        match news {
            News::Record(timestamp_ns, body) => {
                return session.batch.push(Record { timestamp_ns, body });
            }
            News::Phase(at_ns, name) => return session.marks.announce(&name, at_ns),
            News::Say(line) => return (self.traffic.say)(&line),
            News::Done(result) => return self.result = Some(result),
            News::Part(part, bytes) => _ = self.serving.memory_bytes.insert(part, bytes),
            News::Found { url, engine, model, at_ns } => {
                let load_ns = self.hosted.is_some().then(|| at_ns - self.started_ns);
                self.hosted.iter().filter(|it| !it.shows_log).for_each(|it| it.log.hide());
                let after =
                    load_ns.map(|it| format!(" after {}", duration(it))).unwrap_or_default();
                (self.traffic.say)(&format!(
                    "{} is ready at {url}{after}",
                    engine.unwrap_or("the server")
                ));
                let (engine, url, model) = (engine.map(Into::into), Some(url), Some(model));
                self.serving =
                    Serving { engine, url, model, load_ns, ..std::mem::take(&mut self.serving) };
            }
        }
        session.emit(Body::Serving(self.serving.clone().into()));
    }

    fn stop(&self, kind: FailureKind, detail: String) {
        self.orders
            .send_if_modified(|it| it.stop.is_none() && it.stop.replace((kind, detail)).is_none());
    }

    /// A launcher may exit with 0 and leave the server running.
    fn death(&mut self, session: &mut Session) -> Option<String> {
        let Some(Hosted { child, launch, .. }) = &mut self.hosted else {
            let had_pids = session.analysis.start().is_some_and(|it| !it.roots.is_empty());
            return (had_pids && session.supply.pids().next().is_none())
                .then(|| "its processes exited".into());
        };
        let is_gone = !session.supply.contains(Pid(child.id()));
        let status = is_gone.then(|| child.try_wait())?.ok()??;
        session.find_container(launch);
        let how = status.code().map(|it| format!("exited with {it}"));
        let how = how.or(status.signal().map(|it| format!("was ended by signal {it}")))?;
        let when = if self.serving.url.is_none() { " before it was ready" } else { "" };
        (!status.success() || session.supply.pids().next().is_none())
            .then(|| format!("it {how}{when}"))
    }

    /// The load knows that the server went, and we may know how.
    fn conclude(&mut self, session: &mut Session) {
        let (at_ns, result) = (session.clock.now_ns(), self.result.take());
        let has_failures = matches!(result, Some(Err(_))) || session.analysis.last_request_failed();
        if has_failures {
            std::thread::sleep(EXIT_WAIT);
            session.catch_up();
        }
        let ordered =
            self.orders.borrow().stop.clone().filter(|it| it.0 == FailureKind::Interrupted);
        let died = self.death(session).map(|it| (FailureKind::Died, it));
        if let Some((kind, detail)) = ordered.or(died).or(result.and_then(Result::err)) {
            self.serving.failure = Some(Failure { kind, at_ns, detail });
            session.emit(Body::Serving(self.serving.clone().into()));
        }
    }
}
