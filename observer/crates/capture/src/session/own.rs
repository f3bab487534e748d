//! Starting a session that has its own probes and sources.

use std::collections::BTreeSet;

use observer_host::Clock;
use observer_host::source::Sources;
use observer_host::target::{Descendants, Held, Invocation, Names, View};
use observer_model::{Body, Pid, Record};
use observer_probe::Account;
use observer_store::Writer;

use super::{Intake, Session, Settings, Start, Supply, footprint};
use crate::marks;

impl Session {
    /// Nothing is observed until [`Self::observe_held`] or [`Self::observe_running`].
    pub fn start(
        settings: Settings,
        roots: Vec<Pid>,
        names: Names,
    ) -> Result<Self, observer_store::Error> {
        let clock = Clock::start();
        let at_ns = clock.now_ns();
        let sources = Sources::start(clock, settings.interval);
        let intake = Intake::start(clock, sources, settings.probes);
        let (ebpf, health) = (intake.probes().is_some(), intake.health());
        let first = Start { clock, at_ns, roots, names, ebpf }.record(&settings);
        let writer = Writer::create(&settings.out, &first, clock, settings.limits, settings.owner)?;
        footprint::prepare();
        let mut session = Self::new(settings, clock, &first, writer, Supply::Own(intake.into()));
        let record = |it| Record { timestamp_ns: at_ns, body: Body::Health(it) };
        session.batch.extend(health.iter().cloned().map(record));
        session.gauges.watch_machine(&session.settings, health);
        Ok(session)
    }

    /// Why there are no probes, though they were wanted.
    pub fn probe_error(&self) -> Option<&observer_probe::Error> {
        match &self.supply {
            Supply::Own(intake) => intake.probe_error.as_ref(),
            Supply::Fed(_) => None,
        }
    }

    pub fn observe_held(&mut self, held: &Held) {
        self.supply.intake().into_iter().for_each(|it| it.observe_held(held, &Account::default()));
        self.gatherer.begin(&held.invocation);
    }

    /// Observes these processes and their descendants, and gives their number.
    pub fn observe_running(&mut self, roots: &[Pid]) -> usize {
        let Supply::Own(intake) = &mut self.supply else { return 0 };
        let (account, mut found) = (Account::default(), Vec::new());
        let mut observe = |intake: &mut Intake, pid, parent| {
            let now_ns = intake.clock.now_ns();
            let invocation = View::live(pid).map(Invocation::of).unwrap_or_default();
            let is_followed = intake.observe((pid, parent), &invocation, &account, None);
            found.extend(is_followed.then(|| (pid, now_ns, marks::is_named(&invocation))));
            is_followed
        };
        let parents =
            BTreeSet::from_iter(roots.iter().copied().filter(|&it| observe(intake, it, None)));
        intake.find_descendants(parents, &mut Descendants::default(), |intake, pid, parent| {
            observe(intake, pid, Some(parent))
        });
        for &(pid, at_ns, is_marked) in &found {
            self.check_access(pid, at_ns);
            if is_marked {
                self.marks.follow(pid);
            }
        }
        self.marks.wait_until_open();
        found.len()
    }
}
