//! One of Stormlog's events, in any of its versions, the legacy form or an OOM bundle's.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use observer_model::{HealthState, Rank};
use serde::Deserialize;
use serde::de::{self, Deserializer, Visitor};

/// The latest time that is accepted, in the year 2116.
const LAST_NS: u64 = 1 << 62;

#[derive(Debug)]
pub(super) struct ImportedEvent {
    pub at_ns: u64,
    pub origin: Arc<EventOrigin>,
    /// `None` for the CPU.
    pub device: Option<u32>,
    pub figures: MemoryFigures,
    pub detail: Option<Box<EventDetail>>,
}

/// The tracker that wrote an event.
#[derive(Clone, Debug, Default)]
pub(super) struct EventOrigin {
    pub session_id: Option<String>,
    pub host: Option<String>,
    pub job_id: Option<String>,
    pub collector: Option<String>,
    pub pid: Option<u32>,
    pub rank: Option<Rank>,
    pub interval_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct MemoryFigures {
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub used: Option<u64>,
    pub free: Option<u64>,
    pub total: Option<u64>,
}

/// What an event says besides its figures.
#[derive(Debug)]
pub(super) enum EventDetail {
    Stop,
    Oom { reason: String, requested_bytes: Option<u64> },
    Alert { level: String, message: String },
    Health(HealthState, Option<String>),
    Enter(PhaseScope),
    Exit(PhaseScope),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct PhaseScope {
    pub name: String,
    pub scope_id: String,
    /// A float, because pandas writes it as one.
    pub thread_id: f64,
}

/// The keys of every form, most of which any one event lacks.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct EventRow<'a> {
    schema_version: RowInteger,
    timestamp_ns: RowInteger,
    timestamp: Option<f64>,
    #[serde(borrow)]
    event_type: Option<RowText<'a>>,
    r#type: Option<RowText<'a>>,
    context: Option<RowText<'a>>,
    message: Option<RowText<'a>>,
    session_id: Option<RowText<'a>>,
    host: Option<RowText<'a>>,
    job_id: Option<RowText<'a>>,
    collector: Option<RowText<'a>>,
    backend: Option<RowText<'a>>,
    sampling_interval_ms: RowInteger,
    pid: RowInteger,
    rank: RowInteger,
    local_rank: RowInteger,
    world_size: RowInteger,
    device_id: RowInteger,
    device: Option<RowText<'a>>,
    allocator_allocated_bytes: RowInteger,
    memory_allocated: RowInteger,
    memory_mb: Option<f64>,
    allocator_reserved_bytes: RowInteger,
    memory_reserved: RowInteger,
    device_used_bytes: RowInteger,
    device_used: RowInteger,
    device_free_bytes: RowInteger,
    device_free: RowInteger,
    device_total_bytes: RowInteger,
    device_total: RowInteger,
    total_memory: RowInteger,
    total_bytes: RowInteger,
    metadata: Option<RowMetadata<'a>>,
    metadata_total_memory: RowInteger,
    metadata_oom_reason: Option<RowText<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RowMetadata<'a> {
    #[serde(borrow)]
    session_id: Option<RowText<'a>>,
    host: Option<RowText<'a>>,
    job_id: Option<RowText<'a>>,
    severity: Option<RowText<'a>>,
    oom_reason: Option<RowText<'a>>,
    oom_dump_path: Option<RowText<'a>>,
    collector_last_error: Option<RowText<'a>>,
    collector_health_status: Option<RowText<'a>>,
    phase_scope: Option<PhaseScope>,
    pid: RowInteger,
    rank: RowInteger,
    local_rank: RowInteger,
    world_size: RowInteger,
    total_memory: RowInteger,
    device_total: RowInteger,
    total_bytes: RowInteger,
    allocated_bytes: RowInteger,
    requested_bytes: RowInteger,
}

/// Borrowed from the line, unless it has escapes.
#[derive(Deserialize)]
struct RowText<'a>(#[serde(borrow)] Cow<'a, str>);

fn text<'a>(first: &'a Option<RowText>, second: &'a Option<RowText>) -> Option<&'a str> {
    first.as_ref().or(second.as_ref()).map(|cell| &*cell.0).filter(|text| !text.trim().is_empty())
}

/// An integer or null. pandas writes `5.0` once a column has a null.
#[derive(Clone, Copy, Default)]
struct RowInteger(Option<i64>);

impl<'de> Deserialize<'de> for RowInteger {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl Visitor<'_> for RowInteger {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a whole number")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self(None))
    }

    fn visit_i64<E>(self, n: i64) -> Result<Self, E> {
        Ok(Self(Some(n)))
    }

    fn visit_u64<E: de::Error>(self, n: u64) -> Result<Self, E> {
        n.try_into().map(Some).map(Self).map_err(|_| E::custom(format!("{n} is too large")))
    }

    fn visit_f64<E: de::Error>(self, n: f64) -> Result<Self, E> {
        match n.fract() == 0.0 && n.abs() < i64::MAX as f64 {
            true => Ok(Self(Some(n as i64))),
            false => Err(E::invalid_value(de::Unexpected::Float(n), &self)),
        }
    }
}

/// The first of these that the row has. A negative number stands for none.
fn first<T: TryFrom<i64>>(choices: &[RowInteger]) -> Option<T> {
    choices.iter().find_map(|choice| choice.0)?.try_into().ok()
}

impl EventRow<'_> {
    /// The event shares `last` if its origin is the same. `defaults` fills in what the row lacks.
    pub fn event(
        mut self,
        last: &mut Arc<EventOrigin>,
        defaults: Option<&EventOrigin>,
    ) -> Result<ImportedEvent, String> {
        if let Some(version) = self.schema_version.0.filter(|version| !(2..=4).contains(version)) {
            return Err(format!("its schema version is {version}, and 2 to 4 are known"));
        }
        let seconds =
            self.timestamp.filter(|seconds| *seconds >= 0.0).map(|seconds| (seconds * 1e9) as u64);
        let at_ns = first(&[self.timestamp_ns])
            .or(seconds)
            .filter(|&at_ns| at_ns > 0)
            .ok_or("it has no timestamp")?;
        if at_ns > LAST_NS {
            return Err("its timestamp is after 2116; timestamp is in seconds".into());
        }
        let mut metadata = self.metadata.take().unwrap_or_default();
        self.identify(&metadata, last, defaults);
        let (device, figures) = (self.device(), self.figures(&metadata)?);
        let detail = self.detail(&mut metadata).map(Box::new);
        Ok(ImportedEvent { at_ns, origin: last.clone(), device, figures, detail })
    }

    fn identify(
        &self,
        metadata: &RowMetadata,
        last: &mut Arc<EventOrigin>,
        defaults: Option<&EventOrigin>,
    ) {
        let names = [
            text(&self.session_id, &metadata.session_id)
                .or_else(|| defaults?.session_id.as_deref()),
            text(&self.host, &metadata.host).or_else(|| defaults?.host.as_deref()),
            text(&self.job_id, &metadata.job_id).or_else(|| defaults?.job_id.as_deref()),
            text(&self.collector, &None).or_else(|| defaults?.collector.as_deref()),
        ];
        // Plain torchrun gives every job this id.
        let names = [names[0], names[1], names[2].filter(|&job_id| job_id != "none"), names[3]];
        let rank = first(&[self.rank, metadata.rank]).unwrap_or(0);
        let size = first(&[self.world_size, metadata.world_size]).unwrap_or(1);
        let local_rank = first(&[self.local_rank, metadata.local_rank]).unwrap_or(rank);
        let world_size = u32::max(size, u32::saturating_add(rank, 1));
        let rank = (world_size > 1).then_some(Rank { rank, local_rank, world_size });
        let pid = first(&[self.pid, metadata.pid]).or_else(|| defaults?.pid);
        let interval_ms =
            first(&[self.sampling_interval_ms]).or(defaults.map(|origin| origin.interval_ms));
        let interval_ms = interval_ms.unwrap_or(0);

        let before = [&last.session_id, &last.host, &last.job_id, &last.collector];
        if before.map(Option::as_deref) != names
            || (last.pid, last.rank, last.interval_ms) != (pid, rank, interval_ms)
        {
            let [session_id, host, job_id, collector] = names.map(|name| name.map(String::from));
            *last =
                EventOrigin { session_id, host, job_id, collector, pid, rank, interval_ms }.into();
        }
    }

    fn device(&self) -> Option<u32> {
        if self.device_id.0.is_some() {
            return first(&[self.device_id]);
        }
        match text(&self.device, &self.backend).map(str::to_lowercase) {
            Some(name) if name.contains("cpu") => None,
            Some(name) => {
                Some(name.rsplit(':').next().and_then(|index| index.parse().ok()).unwrap_or(0))
            }
            None => self.memory_mb.map(|_| 0),
        }
    }

    fn figures(&self, metadata: &RowMetadata) -> Result<MemoryFigures, String> {
        let bytes =
            |name: &str, choices: &[RowInteger]| match choices.iter().find_map(|choice| choice.0) {
                Some(n @ ..0) => Err(format!("its {name} bytes are {n}")),
                n => Ok(n.map(|bytes| bytes as u64)),
            };
        let mib = RowInteger(self.memory_mb.map(|mib| (mib * f64::from(1 << 20)) as i64));
        let allocated =
            [self.allocator_allocated_bytes, self.memory_allocated, mib, metadata.allocated_bytes];
        let totals = [
            self.device_total_bytes,
            self.device_total,
            self.total_memory,
            self.total_bytes,
            self.metadata_total_memory,
            metadata.total_memory,
            metadata.device_total,
            metadata.total_bytes,
        ];
        Ok(MemoryFigures {
            allocated: bytes("allocated", &allocated)?,
            reserved: bytes("reserved", &[self.allocator_reserved_bytes, self.memory_reserved])?,
            used: bytes("used", &[self.device_used_bytes, self.device_used])?,
            free: bytes("free", &[self.device_free_bytes, self.device_free])?,
            total: bytes("total", &totals)?.filter(|&total| total > 0),
        })
    }

    fn detail(&self, metadata: &mut RowMetadata) -> Option<EventDetail> {
        let is_alert = |level: &&str| matches!(*level, "warning" | "critical" | "error");
        let message = text(&self.context, &self.message);
        let reason = text(&metadata.oom_reason, &self.metadata_oom_reason);
        Some(match text(&self.event_type, &self.r#type).unwrap_or("sample") {
            "stop" => EventDetail::Stop,
            "phase_enter" => EventDetail::Enter(metadata.phase_scope.take()?),
            "phase_exit" => EventDetail::Exit(metadata.phase_scope.take()?),
            "collector_recovered" => EventDetail::Health(HealthState::Healthy, None),
            "collector_degraded" => {
                let state = match text(&metadata.collector_health_status, &None) {
                    Some("unhealthy") => HealthState::Failed,
                    _ => HealthState::Degraded,
                };
                let error = text(&metadata.collector_last_error, &None);
                EventDetail::Health(state, error.or(message).map(String::from))
            }
            "error" if reason.is_some() || metadata.oom_dump_path.is_some() => EventDetail::Oom {
                reason: reason.unwrap_or_default().into(),
                requested_bytes: first(&[metadata.requested_bytes]),
            },
            kind => {
                let level = [Some(kind), text(&metadata.severity, &None)];
                let level = level.into_iter().flatten().find(is_alert)?.into();
                EventDetail::Alert { level, message: message.unwrap_or_default().into() }
            }
        })
    }
}
