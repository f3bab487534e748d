//! The data model: everything a session knows is a [`Record`].
//!
//! Producers know nothing of consumers, and this module imports no sibling. Two conventions hold
//! throughout, because records can be dropped and old segments removed:
//!
//! - Counters are cumulative since observation began, so any one record stands on its own.
//! - What was not measured is `None`, never 0.

mod collective;
mod context;
mod device;
mod gpu;
mod host;
mod kernel;
mod ordinal;
mod phase;
mod process;
mod profile;
mod serving;
mod session;
mod sites;
mod stall;
mod thread;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

pub use self::collective::*;
pub use self::context::*;
pub use self::device::*;
pub use self::gpu::*;
pub use self::host::*;
pub use self::kernel::*;
pub use self::ordinal::*;
pub use self::phase::*;
pub use self::process::*;
pub use self::profile::*;
pub use self::serving::*;
pub use self::session::*;
pub use self::sites::*;
pub use self::stall::*;
pub use self::thread::*;

/// Nanoseconds in a second.
pub const SECOND_NS: u64 = 1_000_000_000;

/// One observation, on the session's time axis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// Unix time, as given by the session's clock.
    pub timestamp_ns: u64,
    #[serde(flatten)]
    pub body: Body,
}

/// What a [`Record`] says. The variant's name is the `type` key of its JSON form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(tag = "type", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Body {
    SessionStart(Box<SessionStart>),
    SessionEnd(SessionEnd),
    Health(Health),
    Gap(Gap),
    Loss(Loss),
    Overhead(Overhead),
    ClockStep(ClockStep),
    Context(Box<Context>),

    Phase(Box<Phase>),
    Progress(Box<Progress>),
    Stall(Box<Stall>),
    Alert(Box<Alert>),

    Serving(Box<Serving>),
    Case(Box<Case>),
    Request(Box<Request>),
    EngineSample(Box<EngineSample>),

    Process(Box<Process>),
    Exit(Exit),
    OomKill(OomKill),
    Library(Box<Library>),

    Allocation(Allocation),
    Free(Free),
    CallFailed(CallFailed),
    Memory(Box<Memory>),
    Calls(Box<Calls>),
    Kernel(Kernel),
    Collectives(Box<Collectives>),
    Round(Box<Round>),

    Runtime(Runtime),
    Allocator(Box<Allocator>),
    AllocatorOom(Box<AllocatorOom>),
    Sites(Sites),
    Thread(Box<Thread>),
    Profile(Box<Profile>),

    Device(Box<Device>),
    DeviceSample(Box<DeviceSample>),
    DeviceDetail(Box<DeviceDetail>),
    DeviceProcess(DeviceProcess),
    DeviceEvent(DeviceEvent),

    Usage(Box<Usage>),
    FileFaults(FileFaults),
    DiskIo(Box<DiskIo>),
    ProcessSample(Box<ProcessSample>),
    Numa(Numa),
    CgroupSample(Box<CgroupSample>),
    HostSample(Box<HostSample>),
}

/// Every `type`.
pub const KINDS: &[&str] = Body::VARIANTS;

impl Body {
    pub fn kind(&self) -> &'static str {
        self.into()
    }

    /// Names what this record is the latest word on, if a later record with the same key replaces
    /// it. The journal carries these into each new segment, so that a session whose oldest
    /// segments were removed still knows its processes, devices and totals.
    pub fn standing_key(&self) -> Option<String> {
        Some(match self {
            Self::SessionStart(_) => "session".into(),
            Self::Health(r) => format!("health {}", r.source),
            Self::Gap(r) => format!("gap {} {:?} {} {}", r.signal, r.pid, r.start_ns, r.reason),
            Self::Loss(_) => "loss".into(),
            Self::Overhead(_) => "overhead".into(),
            Self::Process(r) => format!("process {}", r.pid),
            Self::Exit(r) => format!("exit {}", r.pid),
            Self::OomKill(r) => format!("oom_kill {}", r.pid),
            Self::Library(r) => format!("library {} {}", r.pid, r.path),
            Self::Memory(r) => format!("memory {}", r.pid),
            Self::Calls(r) => format!("calls {}", r.pid),
            Self::Kernel(r) => format!("kernel {} {}", r.pid, r.id),
            Self::Runtime(r) => format!("runtime {}", r.pid),
            Self::Allocator(r) => format!("allocator {} {:?}", r.pid, r.ordinal),
            Self::Sites(r) => format!("sites {} {:?}", r.pid, r.pool),
            Self::Device(r) => format!("device {}", r.index),
            Self::Usage(r) => format!("usage {}", r.pid),
            Self::FileFaults(r) => format!("file {} {}", r.pid, r.path),
            Self::DiskIo(r) => format!("disk {} {}", r.pid, r.disk),
            Self::ProcessSample(r) => format!("sample {}", r.pid),
            Self::Collectives(r) => format!("collectives {}", r.pid),
            Self::Serving(_) => "serving".into(),
            Self::Case(r) => format!("case {}", r.name),
            Self::Context(r) => return r.standing_key(),
            Self::Phase(r) => return r.standing_key(),
            Self::Progress(r) => return r.standing_key(),
            Self::Stall(r) => return r.standing_key(),
            Self::Profile(r) => return r.standing_key(),
            Self::SessionEnd(_)
            | Self::Alert(_)
            | Self::Request(_)
            | Self::EngineSample(_)
            | Self::Round(_)
            | Self::ClockStep(_)
            | Self::Allocation(_)
            | Self::Free(_)
            | Self::CallFailed(_)
            | Self::AllocatorOom(_)
            | Self::Thread(_)
            | Self::DeviceSample(_)
            | Self::DeviceDetail(_)
            | Self::DeviceProcess(_)
            | Self::DeviceEvent(_)
            | Self::Numa(_)
            | Self::CgroupSample(_)
            | Self::HostSample(_) => return None,
        })
    }

    /// The process that this record is about.
    pub fn pid(&self) -> Option<Pid> {
        match self {
            Self::Gap(r) => r.pid,
            Self::Alert(r) => Some(r.pid),
            Self::Process(r) => Some(r.pid),
            Self::Exit(r) => Some(r.pid),
            Self::OomKill(r) => Some(r.pid),
            Self::Library(r) => Some(r.pid),
            Self::Allocation(r) => Some(r.pid),
            Self::Free(r) => Some(r.pid),
            Self::CallFailed(r) => Some(r.pid),
            Self::Memory(r) => Some(r.pid),
            Self::Calls(r) => Some(r.pid),
            Self::Kernel(r) => Some(r.pid),
            Self::Collectives(r) => Some(r.pid),
            Self::Round(r) => Some(r.pid),
            Self::Profile(r) => Some(r.pid),
            Self::Runtime(r) => Some(r.pid),
            Self::Allocator(r) => Some(r.pid),
            Self::AllocatorOom(r) => Some(r.pid),
            Self::Sites(r) => Some(r.pid),
            Self::Thread(r) => Some(r.pid),
            Self::DeviceProcess(r) => r.pid,
            Self::Usage(r) => Some(r.pid),
            Self::FileFaults(r) => Some(r.pid),
            Self::DiskIo(r) => Some(r.pid),
            Self::ProcessSample(r) => Some(r.pid),
            Self::Numa(r) => Some(r.pid),
            _ => None,
        }
    }

    /// Whether this is one of the records that can come at any rate. They are the first to be
    /// dropped under backlog: the totals that follow them do not depend on them.
    pub fn is_detail(&self) -> bool {
        matches!(self, Self::Allocation(_) | Self::Free(_))
    }
}
