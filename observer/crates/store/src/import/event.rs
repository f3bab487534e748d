//! One of Stormlog's events, in any of its versions, the legacy form or an OOM bundle's.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use observer_model::{HealthState, Rank};
use serde::Deserialize;
use serde::de::{
    Deserializer, Visitor, {self},
};

/// In the year 2116.
const LAST_NS: u64 = 1 << 62;

#[derive(Debug)]
pub(super) struct Event {
    pub at_ns: u64,
    pub who: Arc<Who>,
    /// `None` for the CPU.
    pub device: Option<u32>,
    pub figures: Figures,
    pub news: Option<Box<News>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Who {
    pub session_id: Option<String>,
    pub host: Option<String>,
    pub job_id: Option<String>,
    pub collector: Option<String>,
    pub pid: Option<u32>,
    pub rank: Option<Rank>,
    pub interval_ms: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Figures {
    pub allocated: Option<u64>,
    pub reserved: Option<u64>,
    pub used: Option<u64>,
    pub free: Option<u64>,
    pub total: Option<u64>,
}

/// What an event says besides its figures.
#[derive(Debug)]
pub(super) enum News {
    Stop,
    Oom { reason: String, requested_bytes: Option<u64> },
    Alert { level: String, message: String },
    Health(HealthState, Option<String>),
    Enter(Scope),
    Exit(Scope),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Scope {
    pub name: String,
    pub scope_id: String,
    /// pandas makes a float of it.
    pub thread_id: f64,
}

/// The keys of every form, most of which any one event lacks.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Row<'a> {
    schema_version: Whole,
    timestamp_ns: Whole,
    timestamp: Option<f64>,
    #[serde(borrow)]
    event_type: Option<Text<'a>>,
    r#type: Option<Text<'a>>,
    context: Option<Text<'a>>,
    message: Option<Text<'a>>,
    session_id: Option<Text<'a>>,
    host: Option<Text<'a>>,
    job_id: Option<Text<'a>>,
    collector: Option<Text<'a>>,
    backend: Option<Text<'a>>,
    sampling_interval_ms: Whole,
    pid: Whole,
    rank: Whole,
    local_rank: Whole,
    world_size: Whole,
    device_id: Whole,
    device: Option<Text<'a>>,
    allocator_allocated_bytes: Whole,
    memory_allocated: Whole,
    memory_mb: Option<f64>,
    allocator_reserved_bytes: Whole,
    memory_reserved: Whole,
    device_used_bytes: Whole,
    device_used: Whole,
    device_free_bytes: Whole,
    device_free: Whole,
    device_total_bytes: Whole,
    device_total: Whole,
    total_memory: Whole,
    total_bytes: Whole,
    metadata: Option<Metadata<'a>>,
    metadata_total_memory: Whole,
    metadata_oom_reason: Option<Text<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata<'a> {
    #[serde(borrow)]
    session_id: Option<Text<'a>>,
    host: Option<Text<'a>>,
    job_id: Option<Text<'a>>,
    severity: Option<Text<'a>>,
    oom_reason: Option<Text<'a>>,
    oom_dump_path: Option<Text<'a>>,
    collector_last_error: Option<Text<'a>>,
    collector_health_status: Option<Text<'a>>,
    phase_scope: Option<Scope>,
    pid: Whole,
    rank: Whole,
    local_rank: Whole,
    world_size: Whole,
    total_memory: Whole,
    device_total: Whole,
    total_bytes: Whole,
    allocated_bytes: Whole,
    requested_bytes: Whole,
}

/// Borrowed from the line, unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

fn text<'a>(first: &'a Option<Text>, second: &'a Option<Text>) -> Option<&'a str> {
    first.as_ref().or(second.as_ref()).map(|it| &*it.0).filter(|it| !it.trim().is_empty())
}

/// An integer or null. pandas writes `5.0` once a column has a null.
#[derive(Clone, Copy, Default)]
struct Whole(Option<i64>);

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl Visitor<'_> for Whole {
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

/// The first that is given, unless it is negative, which stands for none.
fn first<T: TryFrom<i64>>(choices: &[Whole]) -> Option<T> {
    choices.iter().find_map(|it| it.0)?.try_into().ok()
}

impl Row<'_> {
    /// `last` is shared with this event if it is the same. `given` fills in what the row lacks.
    pub fn event(mut self, last: &mut Arc<Who>, given: Option<&Who>) -> Result<Event, String> {
        if let Some(version) = self.schema_version.0.filter(|it| !(2..=4).contains(it)) {
            return Err(format!("its schema version is {version}, and 2 to 4 are known"));
        }
        let seconds = self.timestamp.filter(|it| *it >= 0.0).map(|it| (it * 1e9) as u64);
        let at_ns = first(&[self.timestamp_ns])
            .or(seconds)
            .filter(|&it| it > 0)
            .ok_or("it has no timestamp")?;
        if at_ns > LAST_NS {
            return Err("its timestamp is after 2116; timestamp is in seconds".into());
        }
        let mut metadata = self.metadata.take().unwrap_or_default();
        self.identify(&metadata, last, given);
        let (device, figures) = (self.device(), self.figures(&metadata)?);
        let news = self.news(&mut metadata).map(Box::new);
        Ok(Event { at_ns, who: last.clone(), device, figures, news })
    }

    fn identify(&self, metadata: &Metadata, last: &mut Arc<Who>, given: Option<&Who>) {
        let names = [
            text(&self.session_id, &metadata.session_id).or_else(|| given?.session_id.as_deref()),
            text(&self.host, &metadata.host).or_else(|| given?.host.as_deref()),
            text(&self.job_id, &metadata.job_id).or_else(|| given?.job_id.as_deref()),
            text(&self.collector, &None).or_else(|| given?.collector.as_deref()),
        ];
        // Plain torchrun gives every job this id.
        let names = [names[0], names[1], names[2].filter(|&it| it != "none"), names[3]];
        let rank = first(&[self.rank, metadata.rank]).unwrap_or(0);
        let size = first(&[self.world_size, metadata.world_size]).unwrap_or(1);
        let local_rank = first(&[self.local_rank, metadata.local_rank]).unwrap_or(rank);
        let world_size = u32::max(size, u32::saturating_add(rank, 1));
        let rank = (world_size > 1).then_some(Rank { rank, local_rank, world_size });
        let pid = first(&[self.pid, metadata.pid]).or_else(|| given?.pid);
        let interval_ms = first(&[self.sampling_interval_ms]).or(given.map(|it| it.interval_ms));
        let interval_ms = interval_ms.unwrap_or(0);

        let before = [&last.session_id, &last.host, &last.job_id, &last.collector];
        if before.map(Option::as_deref) != names
            || (last.pid, last.rank, last.interval_ms) != (pid, rank, interval_ms)
        {
            let [session_id, host, job_id, collector] = names.map(|it| it.map(String::from));
            *last = Who { session_id, host, job_id, collector, pid, rank, interval_ms }.into();
        }
    }

    fn device(&self) -> Option<u32> {
        if self.device_id.0.is_some() {
            return first(&[self.device_id]);
        }
        match text(&self.device, &self.backend).map(str::to_lowercase) {
            Some(name) if name.contains("cpu") => None,
            Some(name) => Some(name.rsplit(':').next().and_then(|it| it.parse().ok()).unwrap_or(0)),
            None => self.memory_mb.map(|_| 0),
        }
    }

    fn figures(&self, metadata: &Metadata) -> Result<Figures, String> {
        let bytes = |name: &str, choices: &[Whole]| match choices.iter().find_map(|it| it.0) {
            Some(n @ ..0) => Err(format!("its {name} bytes are {n}")),
            n => Ok(n.map(|it| it as u64)),
        };
        let mib = Whole(self.memory_mb.map(|it| (it * f64::from(1 << 20)) as i64));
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
        Ok(Figures {
            allocated: bytes("allocated", &allocated)?,
            reserved: bytes("reserved", &[self.allocator_reserved_bytes, self.memory_reserved])?,
            used: bytes("used", &[self.device_used_bytes, self.device_used])?,
            free: bytes("free", &[self.device_free_bytes, self.device_free])?,
            total: bytes("total", &totals)?.filter(|&it| it > 0),
        })
    }

    fn news(&self, metadata: &mut Metadata) -> Option<News> {
        let is_alert = |level: &&str| matches!(*level, "warning" | "critical" | "error");
        let message = text(&self.context, &self.message);
        let reason = text(&metadata.oom_reason, &self.metadata_oom_reason);
        Some(match text(&self.event_type, &self.r#type).unwrap_or("sample") {
            "stop" => News::Stop,
            "phase_enter" => News::Enter(metadata.phase_scope.take()?),
            "phase_exit" => News::Exit(metadata.phase_scope.take()?),
            "collector_recovered" => News::Health(HealthState::Healthy, None),
            "collector_degraded" => {
                let state = match text(&metadata.collector_health_status, &None) {
                    Some("unhealthy") => HealthState::Failed,
                    _ => HealthState::Degraded,
                };
                let error = text(&metadata.collector_last_error, &None);
                News::Health(state, error.or(message).map(String::from))
            }
            "error" if reason.is_some() || metadata.oom_dump_path.is_some() => News::Oom {
                reason: reason.unwrap_or_default().into(),
                requested_bytes: first(&[metadata.requested_bytes]),
            },
            kind => {
                let level = [Some(kind), text(&metadata.severity, &None)];
                let level = level.into_iter().flatten().find(is_alert)?.into();
                News::Alert { level, message: message.unwrap_or_default().into() }
            }
        })
    }
}
