//! Getting probes onto a process's GPU libraries: ahead of time where they can be foreseen, else as
//! they are loaded. The time that a library spent without probes is declared as a gap.

use std::error::Error;
use std::io;
use std::rc::Rc;

use observer_host::elf::Table;
use observer_host::patience::{Subject, TargetFile, patiently};
use observer_host::target::{Invocation, Mapping, Mappings};
use observer_model::{Api, Body, Gap, Pid, SECOND_NS};

use super::attach::{Attachment, Attachments};
use super::library::{
    Library, {self},
};
use super::load::LIBRARY_LOADS;
use super::{ApiChoice, Kit, catalog};

pub(super) const LOADED_EARLY: &str = "library loaded before its probes";
pub(super) const LATE_ATTACH: &str = "attached after the process started";
const INHERITED: &str = "forked with the library loaded, before its probes";

/// A load is announced just before it shows among the mappings.
const FIRST_RETRY_NS: u64 = 500_000;
/// By then the load has failed, or been undone.
const GIVE_UP_NS: u64 = SECOND_NS;
/// Looking anyway catches a library that something other than the dynamic loader mapped.
const SCAN_PERIOD_NS: u64 = 30 * SECOND_NS;
const MAX_REMEMBERED: usize = 64;
/// A process that got no probes ahead of need is asked again at this age. Most short ones have gone
/// by then, and Python is not yet through importing PyTorch.
const SECOND_LOOK_NS: u64 = SECOND_NS / 4;

/// A library that the kernel saw being mapped, and that is not known to have probes.
struct Load {
    inode: u64,
    name: String,
    api: Api,
    at_ns: u64,
    reason: &'static str,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unusable(Rc<library::Error>);

pub(super) struct Loads {
    pid: Pid,
    pending: Vec<Load>,
    /// Inodes of libraries that could not be probed.
    refused: Vec<u64>,
    scanned_ns: u64,
    /// Until the first scan: no GPU library was mapped before this.
    pub sighted_ns: Option<u64>,
    pub due_ns: u64,
    /// Held back for a moment, since an exec or a driver can make them pointless.
    notices: Vec<(Api, u64, Body)>,
    expects_interpreter: bool,
    /// When to foresee its libraries, if that has been put off.
    foresee_ns: Option<u64>,
    /// It got probes ahead of need, and has mapped none of their libraries.
    pub has_idle_probes: bool,
    pub has_driver: bool,
    /// Some calls may have gone unseen.
    pub has_gap: bool,
    /// A library has been mapped since this was last cleared.
    pub has_news: bool,
}

fn signal(api: Api) -> &'static str {
    match api {
        Api::CudaDriver | Api::CudaRuntime => "cuda",
        Api::Hip => "hip",
        Api::Torch => "torch",
        Api::Nccl | Api::Gloo => "collectives",
    }
}

impl Loads {
    pub fn new(pid: Pid, now_ns: u64) -> Self {
        Self {
            pid,
            pending: Vec::new(),
            refused: Vec::new(),
            scanned_ns: now_ns,
            sighted_ns: None,
            due_ns: now_ns + SECOND_NS,
            notices: Vec::new(),
            expects_interpreter: false,
            foresee_ns: None,
            has_idle_probes: false,
            has_driver: false,
            has_gap: false,
            has_news: false,
        }
    }

    fn wants(&self, kit: &Kit, api: Api) -> bool {
        match (api, kit.options.api) {
            (Api::CudaRuntime, ApiChoice::Auto) => !self.has_driver,
            (Api::CudaRuntime, ApiChoice::Driver) | (Api::CudaDriver, ApiChoice::Runtime) => false,
            _ => true,
        }
    }

    /// Attaches to what the program may load. A failure here shows when the library is loaded.
    pub fn foresee(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        invocation: &Invocation,
        is_urgent: bool,
    ) {
        let links_runtime = kit.options.api == ApiChoice::Runtime;
        if !is_urgent && !links_runtime && !kit.has_use_for_foresight() {
            self.foresee_ns = Some(kit.clock.now_ns() + SECOND_LOOK_NS);
            return;
        }
        let mut libraries = Vec::new();
        for (api, file) in kit.search.foresee(probes.view(), invocation, catalog::api_of) {
            if self.wants(kit, api) {
                libraries.extend(kit.libraries.get(file, api, Table::Exports));
            }
        }
        // A runtime that is linked statically is in the program, unless that was stripped.
        let (view, program) = (probes.view(), invocation.program.clone());
        let open = move || view.open_file(&program).and_then(TargetFile::new);
        let linked = links_runtime
            .then(|| patiently(Subject::Paths(view.tid), open).ok())
            .and_then(|file| kit.libraries.get(file?, Api::CudaRuntime, Table::Full).ok());
        libraries.extend(linked.clone());
        libraries.retain(|it| !probes.list.iter().any(|known| Rc::ptr_eq(&known.library, it)));
        if !libraries.is_empty() && (is_urgent || linked.is_some() || kit.may_attach_early()) {
            self.has_idle_probes = true;
            libraries.iter().for_each(|library| _ = probes.add(kit, library, None));
        }
        if let Some(library) = linked {
            self.loaded(
                kit,
                probes,
                library.inode(),
                &library.path(),
                library.api,
                self.scanned_ns,
                LOADED_EARLY,
            );
        }
    }

    pub fn next_ns(&self) -> u64 {
        self.due_ns.min(self.foresee_ns.unwrap_or(u64::MAX))
    }

    /// Foresees, if that was put off until now.
    pub fn look_again(&mut self, kit: &mut Kit, probes: &mut Attachments, now_ns: u64) {
        if self.foresee_ns.take_if(|due_ns| *due_ns <= now_ns).is_some() && kit.may_attach_early() {
            self.foresee(kit, probes, &Invocation::of(probes.view()), true);
        }
    }

    /// A child starts with its parent's libraries, and is likely to load those that its parent might.
    pub fn inherit(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        parent: &Attachments,
        at_ns: u64,
    ) {
        if !parent.list.is_empty() && kit.has_use_for_foresight() && kit.may_attach_early() {
            self.has_idle_probes = true;
            for Attachment { library, is_mapped, bias, .. } in &parent.list {
                // The parent's patches are the child's too. With a wrong bias, it is looked up.
                let _ = probes.add(kit, library, is_mapped.then(|| bias.unwrap_or(0)));
            }
        }
        for Attachment { library, .. } in parent.list.iter().filter(|it| it.is_mapped) {
            self.loaded(
                kit,
                probes,
                library.inode(),
                &library.path(),
                library.api,
                at_ns,
                INHERITED,
            );
        }
        // Most children exec or exit at once, and need no probes.
        self.due_ns = self.due_ns.max(at_ns + SECOND_NS / 20);
    }

    /// The kernel's word that a file with a promising name is being mapped.
    pub fn announced(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        inode: u64,
        name: &str,
        at_ns: u64,
    ) {
        if let Some(api) = catalog::api_of(name) {
            self.loaded(kit, probes, inode, name, api, at_ns, LOADED_EARLY);
        } else if name.starts_with(catalog::INTERPRETER)
            && probes.list.iter().any(|it| it.is_mapped)
        {
            // An interpreter, which is not among the mappings just yet.
            self.due_ns = self.due_ns.min(at_ns + SECOND_NS / 20);
            self.expects_interpreter = true;
        }
    }

    #[expect(
        clippy::too_many_arguments,
        reason = "the parts of a `Load`, which is mostly not needed"
    )]
    fn loaded(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        inode: u64,
        path: &str,
        api: Api,
        at_ns: u64,
        reason: &'static str,
    ) {
        self.note_driver(kit, probes, api);
        if !self.wants(kit, api) || self.refused.contains(&inode) {
            return;
        }
        probes.remove(kit, |it| it.library.inode() == inode && !it.library.is_current());
        if let Some(attachment) = probes.list.iter_mut().find(|it| it.library.inode() == inode) {
            let path = attachment.library.path();
            self.mapped(attachment, path, at_ns, reason);
        } else if self.pending.len() < MAX_REMEMBERED {
            let name = path.rsplit('/').next().unwrap_or(path).into();
            self.pending.push(Load { inode, name, api, at_ns, reason });
            self.due_ns = at_ns;
        }
    }

    fn note_driver(&mut self, kit: &Kit, probes: &mut Attachments, api: Api) {
        if api == Api::CudaDriver && kit.options.api == ApiChoice::Auto && !self.has_driver {
            self.has_driver = true;
            probes.remove(kit, |it| it.library.api == Api::CudaRuntime);
            self.pending.retain(|it| it.api != Api::CudaRuntime);
            self.notices.retain(|(api, ..)| *api != Api::CudaRuntime);
            self.has_gap = self
                .notices
                .iter()
                .any(|(api, _, body)| api.is_gpu() && matches!(body, Body::Gap(_)));
        }
    }

    /// Attaches to every GPU library among the mappings. One that was not announced is taken to have
    /// been there since `since_ns`.
    pub fn scan(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        since: Option<(u64, &'static str)>,
    ) {
        let now_ns = kit.clock.now_ns();
        let unannounced = since.unwrap_or((self.scanned_ns, LOADED_EARLY));
        let sighted = self.sighted_ns.take().map(|it| (it, LOADED_EARLY));
        if let Ok(mappings) = Mappings::read(probes.view()) {
            let mut found: Vec<_> = mappings
                .files()
                .filter_map(|it| Some((catalog::api_of(it.file_name())?, it)))
                .collect();
            found.sort_by_key(|(api, _)| *api);
            for (api, mapping) in found.into_iter().take(MAX_REMEMBERED) {
                self.note_driver(kit, probes, api);
                if self.wants(kit, api) && !self.refused.contains(&mapping.inode) {
                    let since = sighted.filter(|_| api.is_gpu()).unwrap_or(unannounced);
                    self.found(kit, probes, api, mapping, since);
                }
            }
            self.scanned_ns = now_ns;
            self.has_news |= std::mem::take(&mut self.expects_interpreter);
        }
        self.abandon(now_ns, now_ns.saturating_sub(GIVE_UP_NS));
        let period_ns = if kit.has(LIBRARY_LOADS) { SCAN_PERIOD_NS } else { SECOND_NS };
        let waited_ns = self.pending.iter().map(|it| now_ns.saturating_sub(it.at_ns)).min();
        self.due_ns = now_ns + waited_ns.map_or(period_ns, |it| it.max(FIRST_RETRY_NS));
    }

    fn found(
        &mut self,
        kit: &mut Kit,
        probes: &mut Attachments,
        api: Api,
        mapping: &Mapping,
        unannounced: (u64, &'static str),
    ) {
        // A stacked file system can give the kernel and procfs different inode numbers.
        let is_it = |load: &Load| load.inode == mapping.inode || load.name == mapping.file_name();
        let first = self
            .pending
            .iter()
            .find(|it| it.inode == mapping.inode)
            .or(self.pending.iter().find(|it| is_it(it)));
        let (at_ns, reason) = first.map_or(unannounced, |load| (load.at_ns, load.reason));
        // The mapping is split as loading goes on, so a failure to open it is tried again.
        let is_pending = first.is_some();
        let file = mapping.open(probes.view()).and_then(TargetFile::new).ok();
        let attached = file.map(|file| attach(kit, probes, file, api, mapping));
        // So is a file system that does not answer.
        let Some(attached) = attached.filter(|it| !it.as_ref().is_err_and(|it| is_timeout(&**it)))
        else {
            if !is_pending && self.pending.len() < MAX_REMEMBERED {
                let name = mapping.file_name().into();
                self.pending.push(Load { inode: mapping.inode, name, api, at_ns, reason });
            }
            return;
        };
        let is_new = match attached {
            Ok(index) => {
                let attachment = &mut probes.list[index];
                let is_new = !attachment.is_mapped;
                self.mapped(attachment, mapping.path.to_string(), at_ns, reason);
                is_new
            }
            Err(_) if !probes.view().has_memory() => return,
            Err(cause) => {
                // NCCL's plugins bear its name, and PyTorch can be built without gloo.
                let unusable = cause.downcast_ref::<Unusable>();
                if !(api.is_collective() && unusable.is_some_and(|it| it.0.is_unrelated())) {
                    let cause = super::root_cause(&*cause);
                    self.gap(api, at_ns, None, format!("cannot probe {}: {cause}", mapping.path));
                }
                self.refused.truncate(MAX_REMEMBERED);
                self.refused.insert(0, mapping.inode);
                true
            }
        };
        // Another copy under the same name may still be on its way.
        self.pending
            .retain(|it| it.inode != mapping.inode && !(is_new && it.at_ns == at_ns && is_it(it)));
    }

    fn mapped(&mut self, attachment: &mut Attachment, path: String, at_ns: u64, reason: &str) {
        self.has_idle_probes &= reason == INHERITED;
        // No collective comes in the moment after its library is loaded.
        if std::mem::replace(&mut attachment.is_mapped, true)
            || attachment.library.api.is_collective()
        {
            return;
        }
        self.has_news |= reason != INHERITED;
        let Library { api, ref points, .. } = *attachment.library;
        let single_stepped = points.iter().filter(|it| !it.site.emulated).count() as u32;
        let library = observer_model::Library {
            pid: self.pid,
            api,
            path,
            functions: points.len() as u32,
            single_stepped,
        };
        self.notices.push((api, at_ns.max(attachment.since_ns), Body::Library(library.into())));
        if at_ns < attachment.since_ns {
            self.gap(api, at_ns, Some(attachment.since_ns), reason.into());
        }
    }

    /// Declares a gap in every library that is mapped.
    pub fn interrupted(
        &mut self,
        probes: &Attachments,
        start_ns: u64,
        end_ns: Option<u64>,
        reason: &str,
    ) {
        for attachment in
            probes.list.iter().filter(|it| it.is_mapped && !it.library.api.is_collective())
        {
            self.gap(attachment.library.api, start_ns, end_ns, reason.into());
        }
    }

    /// Gives up on the loads that were announced by `before_ns`.
    pub fn abandon(&mut self, now_ns: u64, before_ns: u64) {
        for load in self.pending.extract_if(.., |it| it.at_ns <= before_ns).collect::<Vec<_>>() {
            if !load.api.is_collective() {
                self.gap(load.api, load.at_ns, Some(now_ns), load.reason.into());
            }
        }
    }

    pub fn gap(&mut self, api: Api, start_ns: u64, end_ns: Option<u64>, reason: String) {
        self.has_gap |= api.is_gpu();
        let gap = Gap { signal: signal(api).into(), pid: Some(self.pid), start_ns, end_ns, reason };
        self.notices.push((api, end_ns.unwrap_or(start_ns), Body::Gap(gap)));
    }

    /// What a child inherited and then replaced by exec says nothing about the job.
    pub fn exec(&mut self, kit: &mut Kit, at_ns: u64) {
        let is_inherited = |body: &Body| matches!(body, Body::Gap(gap) if gap.reason == INHERITED);
        self.pending.retain(|it| it.reason != INHERITED);
        if self.notices.iter().any(|(.., body)| is_inherited(body)) {
            self.notices.clear();
        }
        self.abandon(at_ns, u64::MAX);
        self.report(kit, at_ns);
        *self = Self { has_idle_probes: self.has_idle_probes, ..Self::new(self.pid, at_ns) };
    }

    /// True if a GPU library was among what was written.
    pub fn report(&mut self, kit: &mut Kit, now_ns: u64) -> bool {
        let any_library = self
            .notices
            .iter()
            .any(|(api, _, body)| *api != Api::Torch && matches!(body, Body::Library(_)));
        self.notices.drain(..).for_each(|(_, at_ns, body)| kit.emit(at_ns.min(now_ns), body));
        any_library
    }
}

fn is_timeout(cause: &(dyn Error + 'static)) -> bool {
    cause.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::TimedOut)
        || cause.downcast_ref::<Unusable>().is_some_and(|it| it.0.is_timeout())
}

/// Gives the attachment's place in the list.
fn attach(
    kit: &mut Kit,
    probes: &mut Attachments,
    file: TargetFile,
    api: Api,
    mapping: &Mapping,
) -> Result<usize, Box<dyn Error>> {
    // A file that was only touched would pass for a new one, and get every probe twice.
    if let Some(index) = probes.list.iter().position(|it| it.is_mapped && it.library.is_file(&file))
    {
        return Ok(index);
    }
    probes.remove(kit, |it| it.library.is_file(&file) && !it.library.is_current());
    let library = kit.libraries.get(file, api, Table::Exports).map_err(Unusable)?;
    let bias = library.bias(mapping.range.start);
    probes.add(kit, &library, bias)?.bias = bias;
    Ok(probes.list.iter().position(|it| Rc::ptr_eq(&it.library, &library)).ok_or("not attached")?)
}
