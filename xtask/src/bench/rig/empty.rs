//! The floor: an eBPF program that does nothing, so that a call pays for the trap alone.

use std::any::Any;
use std::ffi::CString;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::{env, fs, io};

use anyhow::{Context, Result};
use aya::programs::UProbe;
use aya::programs::uprobe::UProbeScope;
use aya::sys::{Stats, enable_stats};
use aya_obj::generated::bpf_attach_type::BPF_TRACE_UPROBE_MULTI;
use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_prog_type};

use super::{LaunchFunction, Rig, field};

const PROGRAM: &str = "empty";

/// Attached until it is dropped.
pub struct EmptyProbe {
    program: OwnedFd,
    _link: Box<dyn Any>,
}

impl EmptyProbe {
    /// Attaches `site` bytes into the function, by a `uprobe_multi` link or else a perf link.
    pub fn attach(rig: &Rig, function: &LaunchFunction, site: u64, multi: bool) -> Result<Self> {
        let object = fs::read(rig.root.join(format!("observer/ebpf/{}.o", env::consts::ARCH)))?;
        let attach = if multi { Self::by_multi_link } else { Self::by_perf_link };
        attach(&object, function, function.file_offset + site).context("the empty program")
    }

    /// How often the program ran during `work`. Counting slows it, so this is not for timing.
    pub fn runs_during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
        let _counting = enable_stats(Stats::RunTime)?;
        let runs = || -> Result<f64> {
            let info =
                fs::read_to_string(format!("/proc/self/fdinfo/{}", self.program.as_raw_fd()))?;
            Ok(field(&info, "run_cnt")?.parse()?)
        };
        let (before, result) = (runs()?, work()?);
        Ok((runs()? - before, result))
    }

    fn by_perf_link(object: &[u8], function: &LaunchFunction, offset: u64) -> Result<Self> {
        let mut ebpf = aya::EbpfLoader::new().btf(None).load(object)?;
        let probe: &mut UProbe = ebpf.program_mut(PROGRAM).context("not found")?.try_into()?;
        probe.load()?;
        let scope = UProbeScope::OneProcess(NonZeroU32::try_from(function.pid)?);
        probe.attach(offset, &function.library, scope)?;
        Ok(Self { program: probe.fd()?.as_fd().try_clone_to_owned()?, _link: Box::new(ebpf) })
    }

    /// aya 0.14 has no such link. The program uses no map, so it needs no relocation.
    fn by_multi_link(object: &[u8], function: &LaunchFunction, offset: u64) -> Result<Self> {
        let object = aya_obj::Object::parse(object)?;
        let key = object.programs.get(PROGRAM).context("not found")?.function_key();
        let instructions = &object.functions[&key].instructions;
        let program = bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
            attributes.__bindgen_anon_3.prog_type = bpf_prog_type::BPF_PROG_TYPE_KPROBE as u32;
            attributes.__bindgen_anon_3.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
            attributes.__bindgen_anon_3.insns = instructions.as_ptr() as u64;
            attributes.__bindgen_anon_3.insn_cnt = instructions.len() as u32;
            attributes.__bindgen_anon_3.license = object.license.as_ptr() as u64;
        })?;
        let path = CString::new(function.library.as_os_str().as_bytes())?;
        let link = bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
            attributes.link_create.attach_type = BPF_TRACE_UPROBE_MULTI as u32;
            // SAFETY: the union is zeroed integers, which are valid as any of its members.
            let link = unsafe { &mut attributes.link_create.__bindgen_anon_3.uprobe_multi };
            link.path = path.as_ptr() as u64;
            link.offsets = &raw const offset as u64;
            link.cnt = 1;
            link.pid = function.pid;
        })?;
        Ok(Self { program, _link: Box::new(link) })
    }
}

/// For the commands that give a descriptor.
fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: the attributes are integers, and what they point to outlives this call. A result that
    // is not negative is a new descriptor.
    unsafe {
        let mut attributes: bpf_attr = std::mem::zeroed();
        fill(&mut attributes);
        match libc::syscall(libc::SYS_bpf, command, &raw mut attributes, size_of::<bpf_attr>()) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as RawFd)),
        }
    }
}
