//! One process's launches by kernel, and the kernels' names.

use std::collections::{BTreeMap, HashMap};

use observer_ebpf::{Key, NameEvent};
use observer_host::c_text;
use observer_host::target::{CodeLocation, demangle};
use observer_model::{Api, Body, Kernel, NamedBy, Pid};

use crate::address_space::AddressSpace;
use crate::catalog;
use crate::context::ProbeContext;
use crate::ebpf::event::CapturedStack;

/// PyTorch registers 24,000 kernels with the runtime.
const MAX_NAMES: usize = 65536;
const MAX_NAME_BYTES: usize = 8 << 20;
const MAX_NAME_LENGTH: usize = 4096;
/// The longest chain of handles: a function handle stands for a kernel handle, which stands for a
/// host stub.
const MAX_ALIASES: usize = 4;

enum KernelName {
    Text(Box<str>),
    /// Its page was not resident when the probe ran.
    At(u64),
    SameAs(u64),
}

enum KernelLabel {
    Known(String),
    /// Symbols are looked up for many kernels at once.
    Symbol(CodeLocation),
}

struct LaunchedKernel {
    id: u32,
    api: Api,
    label: KernelLabel,
    named_by: NamedBy,
    /// The handle's counter when it was last read.
    counted: u64,
    /// Counted launches that are not yet in `launches`.
    fresh: u64,
    launches: f64,
}

#[derive(Default)]
pub(crate) struct KernelLaunches {
    names: HashMap<u64, KernelName>,
    name_bytes: usize,
    live: BTreeMap<Key, LaunchedKernel>,
    /// Their handles have gone, or mean another kernel now.
    retired: Vec<LaunchedKernel>,
    next_id: u32,
    /// The process's counted and estimated launches at the last report.
    reported: (u64, u64),
}

impl KernelLaunches {
    pub fn named(
        &mut self,
        context: &mut ProbeContext,
        space: &mut AddressSpace,
        key: Key,
        event: &NameEvent,
        text: &[u8],
    ) {
        // Some programs look a kernel up before every launch.
        if matches!(self.names.get(&key.id), Some(KernelName::Text(known)) if known.as_bytes() == text)
        {
            return;
        }
        let name = if text.is_empty() {
            KernelName::At(event.pointer)
        } else {
            KernelName::Text(c_text(text).into())
        };
        self.remember(context, key.id, name);
        let (Some(old), Some(name)) = (
            self.live.get(&key),
            self.live.get(&key).and_then(|_| self.name_of(space, key.id).ok()),
        ) else {
            return;
        };
        if !matches!(&old.label, KernelLabel::Known(known) if *known == name) {
            let mut new = self.launched(old.api, KernelLabel::Known(name), NamedBy::Name);
            new.counted = event.launches;
            if let Some(mut old) = self.live.insert(key, new) {
                old.count(event.launches);
                self.retired.push(old);
            }
        }
    }

    pub fn aliased(&mut self, context: &mut ProbeContext, handle: u64, other: u64) {
        self.remember(context, handle, KernelName::SameAs(other));
    }

    fn remember(&mut self, context: &mut ProbeContext, handle: u64, name: KernelName) {
        let bytes =
            |name: &KernelName| if let KernelName::Text(text) = name { text.len() } else { 0 };
        self.name_bytes -= self.names.remove(&handle).as_ref().map_or(0, bytes);
        if self.names.len() >= MAX_NAMES || self.name_bytes >= MAX_NAME_BYTES {
            return context.count("name_table_full");
        }
        self.name_bytes += bytes(&name);
        self.names.insert(handle, name);
    }

    /// The kernel's demangled name. Without one, the error is the handle that its aliases lead to.
    fn name_of(&self, space: &AddressSpace, mut handle: u64) -> Result<String, u64> {
        for _ in 0..MAX_ALIASES {
            match self.names.get(&handle) {
                Some(KernelName::Text(text)) => return Ok(demangle(text)),
                Some(&KernelName::At(pointer)) => {
                    let text =
                        space.view.memory(pointer, MAX_NAME_LENGTH).map(|bytes| c_text(&bytes));
                    return text
                        .ok()
                        .filter(|name| !name.is_empty())
                        .map(|name| demangle(&name))
                        .ok_or(handle);
                }
                Some(&KernelName::SameAs(other)) => handle = other,
                None => break,
            }
        }
        Err(handle)
    }

    pub fn first_launch(
        &mut self,
        context: &mut ProbeContext,
        space: &mut AddressSpace,
        key: Key,
        api: Api,
        stack: Option<CapturedStack>,
    ) {
        let (label, named_by) = match self.name_of(space, key.id) {
            Ok(name) => (KernelLabel::Known(name), NamedBy::Name),
            // The runtime's handle is the address of a host function with the kernel's name.
            Err(handle) => match space.locate(context, handle).filter(CodeLocation::is_code) {
                Some(stub) => (KernelLabel::Symbol(stub), NamedBy::Name),
                None => match stack.and_then(|stack| caller(context, space, stack)) {
                    Some(site) => (KernelLabel::Symbol(site), NamedBy::CallSite),
                    None => (KernelLabel::Known(format!("{:#x}", key.id)), NamedBy::Handle),
                },
            },
        };
        let launched = self.launched(api, label, named_by);
        self.live.insert(key, launched);
    }

    fn launched(&mut self, api: Api, label: KernelLabel, named_by: NamedBy) -> LaunchedKernel {
        self.next_id += 1;
        LaunchedKernel {
            id: self.next_id,
            api,
            label,
            named_by,
            counted: 0,
            fresh: 0,
            launches: 0.0,
        }
    }

    /// Forgets what the runtime's probes counted, since the driver's probes count from here on.
    pub fn forget_runtime(&mut self, context: &mut ProbeContext) {
        (self.names, self.name_bytes) = Default::default();
        for (key, _) in self.live.extract_if(.., |_, kernel| kernel.api == Api::CudaRuntime) {
            context.maps.kernels.remove(key);
        }
    }

    /// After an exec or an exit, handles mean nothing.
    pub fn retire_all(&mut self, context: &mut ProbeContext) {
        (self.names, self.name_bytes) = Default::default();
        for (key, mut launched) in std::mem::take(&mut self.live) {
            launched.count(context.maps.kernels.get(key).unwrap_or(0));
            context.maps.kernels.remove(key);
            self.retired.push(launched);
        }
    }

    pub fn has_many_retired(&self) -> bool {
        self.retired.len() >= 1024
    }

    /// Writes the kernels that were launched since last time. Where the process's total is an
    /// estimate, they share what it has grown by.
    pub fn report(
        &mut self,
        context: &mut ProbeContext,
        pid: Pid,
        at_ns: u64,
        counted: u64,
        estimated: u64,
    ) {
        if counted == self.reported.0 && self.retired.is_empty() {
            return;
        }
        let grown = |now: u64, before| now.saturating_sub(before).max(1) as f64;
        let scale = grown(estimated, self.reported.1) / grown(counted, self.reported.0);
        self.reported = (counted, estimated);
        for (&key, launched) in &mut self.live {
            launched.count(context.maps.kernels.get(key).unwrap_or(0));
        }
        let mut retired = std::mem::take(&mut self.retired);
        let mut changed: Vec<_> =
            self.live.values_mut().chain(&mut retired).filter(|kernel| kernel.fresh > 0).collect();
        look_up_symbols(&mut changed);
        for launched in changed {
            launched.launches += std::mem::take(&mut launched.fresh) as f64 * scale;
            if let LaunchedKernel {
                id, label: KernelLabel::Known(name), named_by, launches, ..
            } = launched
            {
                let (name, launches) = (name.clone(), launches.round() as u64);
                context.emit(
                    at_ns,
                    Body::Kernel(Kernel { pid, id: *id, name, named_by: *named_by, launches }),
                );
            }
        }
    }
}

impl LaunchedKernel {
    fn count(&mut self, counter: u64) {
        self.fresh += counter.saturating_sub(self.counted);
        self.counted = self.counted.max(counter);
    }
}

/// The first frame outside the GPU libraries.
fn caller(
    context: &mut ProbeContext,
    space: &mut AddressSpace,
    stack: CapturedStack,
) -> Option<CodeLocation> {
    space.unwind(context, stack).find(|location| catalog::api_of(location.file_name()).is_none())
}

fn look_up_symbols(kernels: &mut [&mut LaunchedKernel]) {
    let locations: Vec<&CodeLocation> = (kernels.iter())
        .filter_map(|kernel| {
            if let KernelLabel::Symbol(location) = &kernel.label { Some(location) } else { None }
        })
        .collect();
    let mut names = CodeLocation::functions(&locations).into_iter();
    for kernel in kernels {
        let KernelLabel::Symbol(location) = &kernel.label else { continue };
        let name = names.next().flatten().map(|symbol| demangle(&symbol));
        if name.is_none() {
            kernel.named_by = NamedBy::CallSite;
        }
        // nvcc's launcher for a kernel has the kernel's own name behind this prefix.
        let unwrapped = name.as_ref().and_then(|name| stub_target(name));
        if unwrapped.is_some() {
            kernel.named_by = NamedBy::Name;
        }
        kernel.label =
            KernelLabel::Known(unwrapped.or(name).unwrap_or_else(|| location.file_and_offset()));
    }
}

fn stub_target(function: &str) -> Option<String> {
    let (mangled, _) = function.strip_prefix("__device_stub_")?.split_once('(')?;
    mangled.starts_with("_Z").then(|| demangle(mangled))
}
