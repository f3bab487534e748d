//! Attaching uprobes to one process, by the best means that the kernel has.

use std::error::Error;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::Path;

use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};
use aya_log::EbpfLogger;

use super::closer::Closer;
use super::multi::Multi;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Program {
    Entry,
    /// As the kernel's return probe.
    Return,
    /// On an instruction at which a call ends.
    Exit,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Entry => "call_entry",
            Self::Return => "call_return",
            Self::Exit => "call_exit",
        }
    }
}

/// Probes stay attached until this is dropped, or we die. Dropping blocks: give it to the [`Closer`].
pub(super) enum Link {
    Multi(#[expect(dead_code, reason = "held to be dropped")] OwnedFd),
    Perf(#[expect(dead_code, reason = "held to be dropped")] UProbeLink),
}

impl Link {
    pub fn is_perf(&self) -> bool {
        matches!(self, Self::Perf(_))
    }
}

pub(super) struct Linker {
    pub ebpf: Ebpf,
    /// Or why there is none.
    pub multi: Result<Multi, String>,
    pub closer: Closer,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Linker {
    pub fn new(mut ebpf: Ebpf) -> Self {
        let multi = Multi::load(&ebpf, &[Program::Entry, Program::Return]);
        let multi = multi.map_err(|cause| super::root_cause(&*cause));
        let logger = log::log_enabled!(log::Level::Debug).then(|| EbpfLogger::init(&mut ebpf));
        Self { multi, ebpf, closer: Closer::default(), logger: logger.and_then(Result::ok) }
    }

    /// Passes on what the programs have logged.
    pub fn flush_log(&mut self) {
        self.logger.iter_mut().for_each(EbpfLogger::flush);
    }

    /// `probes` are file offsets with their cookies. The links go into `links` even on failure.
    pub fn attach(
        &mut self,
        program: Program,
        path: &Path,
        probes: &[(u64, u64)],
        pid: u32,
        links: &mut Vec<Link>,
    ) -> Result<(), Box<dyn Error>> {
        match &self.multi {
            _ if probes.is_empty() => {}
            Ok(multi) => links.push(Link::Multi(multi.attach(program, path, probes, pid)?)),
            Err(_) => self.attach_perf(program, path, probes, pid, links)?,
        }
        Ok(())
    }

    /// Perf links cover the whole process, for as long as the thread `tid` lives.
    pub fn attach_perf(
        &mut self,
        program: Program,
        path: &Path,
        probes: &[(u64, u64)],
        tid: u32,
        links: &mut Vec<Link>,
    ) -> Result<(), Box<dyn Error>> {
        let program: &mut UProbe =
            self.ebpf.program_mut(program.name()).ok_or("no program")?.try_into()?;
        if program.fd().is_err() {
            program.load()?;
        }
        let scope = UProbeScope::OneProcess(NonZeroU32::new(tid).ok_or("pid 0")?);
        for &(offset, cookie) in probes {
            self.closer.pause_perf();
            let point = UProbeAttachPoint { location: offset.into(), cookie: Some(cookie) };
            let id = program.attach(point, path, scope)?;
            // Again, since the first may have waited long for closes that had begun.
            self.closer.pause_perf();
            links.push(Link::Perf(program.take_link(id)?));
        }
        Ok(())
    }
}
