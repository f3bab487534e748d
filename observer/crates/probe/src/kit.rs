//! What the probes on all processes share.

use aya::maps::{MapData, RingBuf};
use observer_host::Clock;
use observer_host::target::{Search, Symbolizer};
use observer_model::{Body, Health, HealthState, Record};

use super::calibrate::Costs;
use super::hooks::Hooks;
use super::library::Libraries;
use super::link::Linker;
use super::maps::Maps;
use super::usage::Mounts;
use super::{Account, Error, Options, load};

/// With more links than this still closing, attaching ahead of need would only add to them.
const MAX_CLOSING: usize = 128;

pub(super) struct Kit {
    pub clock: Clock,
    pub options: Options,
    pub linker: Linker,
    pub maps: Maps,
    pub hooks: Hooks,
    pub costs: Costs,
    pub health: Vec<Health>,
    pub libraries: Libraries,
    pub search: Search,
    pub symbolizer: Symbolizer,
    pub mounts: Mounts,
    pub records: Vec<Record>,
    /// That of the process which is being worked on.
    pub account: Account,
    /// Of all jobs together.
    pub total: Account,
    /// How many processes the budget has put on windows.
    pub crowd: usize,
}

impl Kit {
    pub fn load(options: Options, clock: Clock) -> Result<(Self, RingBuf<MapData>), Error> {
        let (ebpf, offsets) = load::load(&options)?;
        observer_host::patience::limit_waits();
        let mut linker = Linker::new(ebpf);
        let (mut maps, ring) =
            Maps::take(&mut linker.ebpf).map_err(|cause| Error::kernel("open its maps", &cause))?;
        let mut costs = Costs::measure(&mut linker, &mut maps)
            .map_err(|cause| Error::kernel("attach a uprobe", &*cause))?;
        costs.spares_links = options.budget.is_some() && linker.multi.is_err();
        let mut health =
            vec![Health { source: "ebpf".into(), state: HealthState::Healthy, detail: None }];
        let (signals, tracepoints) = load::attach_tracepoints(&mut linker.ebpf, &offsets)?;
        health.extend(signals);
        let lacking = |source: &str, state, detail: Option<String>| Health {
            source: source.into(),
            state: if detail.is_some() { state } else { HealthState::Healthy },
            detail,
        };
        let slow = |cause| {
            format!("{cause}, so probes are slow to detach and the budget's windows are rare")
        };
        health.push(lacking(
            "uprobe_multi",
            HealthState::Unsupported,
            linker.multi.as_ref().err().map(slow),
        ));
        let killed = "they would kill a process that has a seccomp filter, so none is used";
        let killed = (!costs.returns_survive_seccomp).then(|| killed.into());
        health.push(lacking("return_probes", HealthState::Degraded, killed));
        let kit = Self {
            clock,
            options,
            linker,
            maps,
            hooks: Hooks::new(tracepoints),
            costs,
            health,
            libraries: Libraries::default(),
            search: Search::default(),
            symbolizer: Symbolizer::default(),
            mounts: Mounts::default(),
            records: Vec::new(),
            account: Account::default(),
            total: Account::default(),
            crowd: 0,
        };
        Ok((kit, ring))
    }

    pub fn has(&self, signal: &str) -> bool {
        self.health.iter().any(|it| it.source == signal && it.state == HealthState::Healthy)
    }

    /// False while the job starts processes that end without loading a GPU library.
    pub fn has_use_for_foresight(&self) -> bool {
        self.account.has_use_for_foresight(self.clock.now_ns())
    }

    /// Whether a process may have probes on libraries that it has not loaded yet.
    pub fn may_attach_early(&mut self) -> bool {
        self.linker.closer.backlog() < MAX_CLOSING
            && self.account.take_early_attach(self.clock.now_ns())
    }

    pub fn emit(&mut self, timestamp_ns: u64, body: Body) {
        if body.is_detail()
            && self.options.budget.is_some()
            && !self.account.take_detail(timestamp_ns)
        {
            return self.count("allocation_details_omitted");
        }
        self.records.push(Record { timestamp_ns, body });
    }

    pub fn count(&mut self, cause: &'static str) {
        self.account.count(cause, 1);
        self.total.count(cause, 1);
    }
}
