//! The probes on one process: which libraries they are on, and which groups are attached.

use std::{error::Error, rc::Rc};

use observer_ebpf::{Cookie, Group};

use super::{
    Kit,
    catalog::CATALOG,
    closer::Ticket,
    library::Library,
    link::{Link, Program},
};
use crate::{record::Pid, target::View};

/// A program can name any number of copies, and each costs up to eleven descriptors.
const MAX_LIBRARIES: usize = 16;
/// Perf links can be made faster than the kernel closes them. These take it some five minutes.
const MAX_CLOSING: usize = 4096;

pub(super) const SECCOMP: &str = "this kernel's return probes would kill a process under seccomp, \
                                  so memory, names and syncs are not seen";

pub(super) struct Attachment {
    pub library: Rc<Library>,
    /// When its probes were all in place.
    pub since_ns: u64,
    /// False while the library is only foreseen.
    pub is_mapped: bool,
    links: Vec<Held>,
}

struct Held {
    group: Group,
    program: Program,
    link: Link,
}

pub(super) struct Attachments {
    pid: Pid,
    /// The kernel keeps breakpoints in a process only for a link on one of its living threads.
    anchor: u32,
    has_lost_main_thread: bool,
    /// A return probe would get this process killed by its seccomp filter.
    pub without_returns: bool,
    /// Why some probes are off for good. The caller takes it, and declares the gap.
    pub outage: Option<&'static str>,
    has_failed: bool,
    detached: Vec<Group>,
    closing: Ticket,
    pub list: Vec<Attachment>,
}

/// Names are never detached either, so they share the ledger's links.
fn link_group(row: u16) -> Group {
    match CATALOG[usize::from(row)].group() {
        Group::Names => Group::Ledger,
        group => group,
    }
}

impl Attachments {
    pub fn new(pid: Pid, view: View) -> Self {
        Self {
            pid,
            anchor: view.tid,
            has_lost_main_thread: view.tid != pid.0,
            without_returns: false,
            outage: None,
            has_failed: false,
            detached: Vec::new(),
            closing: Ticket::default(),
            list: Vec::new(),
        }
    }

    pub fn view(&self) -> View {
        View { tid: self.anchor }
    }

    pub fn all_closed(&self) -> bool {
        self.closing.all_closed()
    }

    /// How long detached probes went on trapping, unseen. Known once they have all gone.
    pub fn take_lingering_ns(&self) -> u64 {
        if self.all_closed() { self.closing.take_lingering_ns() } else { 0 }
    }

    /// Attaches to a library, unless that has been done.
    pub fn add(
        &mut self,
        kit: &mut Kit,
        library: &Rc<Library>,
    ) -> Result<&mut Attachment, Box<dyn Error>> {
        if let Some(index) = self.list.iter().position(|it| Rc::ptr_eq(&it.library, library)) {
            return Ok(&mut self.list[index]);
        }
        if kit.linker.closer.backlog() > MAX_CLOSING {
            return Err("the probes of too many earlier processes are still being detached".into());
        }
        if self.list.len() >= MAX_LIBRARIES {
            let unused = self.list.iter().rposition(|it| !it.is_mapped);
            let unused = self.list.remove(unused.ok_or("the process has too many GPU libraries")?);
            self.close(kit, unused.links);
        }
        self.check_seccomp(kit);
        let mut links = Vec::new();
        let mut groups = Group::ALL.iter().filter(|it| !self.detached.contains(it));
        if let Err(cause) = groups.try_for_each(|&it| self.link(kit, library, it, true, &mut links))
        {
            self.close(kit, links);
            return Err(cause);
        }
        let since_ns = kit.clock.now_ns();
        Ok(self.list.push_mut(Attachment {
            library: library.clone(),
            since_ns,
            is_mapped: false,
            links,
        }))
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn remove(&mut self, kit: &Kit, unwanted: impl Fn(&Attachment) -> bool) {
        for attachment in self.list.extract_if(.., |it| unwanted(it)).collect::<Vec<_>>() {
            // Nothing calls these any more, so nothing waits for them.
            kit.linker
                .closer
                .close(attachment.links.into_iter().map(|it| it.link), &Ticket::default());
        }
    }

    /// Leaves exactly these groups detached.
    pub fn set_detached(&mut self, kit: &mut Kit, detached: Vec<Group>) {
        let returning: Vec<Group> =
            self.detached.iter().copied().filter(|it| !detached.contains(it)).collect();
        self.detached = detached;
        self.relink(kit, |this, kit, attachment| {
            let leaving = attachment.links.extract_if(.., |it| this.detached.contains(&it.group));
            kit.linker.closer.close_first(leaving.map(|it| it.link), &this.closing);
            let Attachment { library, links, .. } = attachment;
            returning.iter().try_for_each(|&group| this.link(kit, library, group, true, links))
        });
    }

    /// Moves the probes to another thread if they hung on this one. True if that left a gap.
    pub fn thread_exited(&mut self, kit: &mut Kit, tid: u32) -> bool {
        if tid != self.anchor {
            return false;
        }
        self.has_lost_main_thread = true;
        let Some(view) = View::threads(self.pid).find(|it| it.tid != tid && it.has_memory()) else {
            return false;
        };
        self.anchor = view.tid;
        self.relink(kit, |this, kit, attachment| {
            let Attachment { library, links, .. } = attachment;
            let old: Vec<_> = links.extract_if(.., |it| it.link.is_perf()).collect();
            let mut groups = Group::ALL.iter().filter(|it| !this.detached.contains(it));
            let linked = groups.try_for_each(|&group| this.link(kit, library, group, false, links));
            this.close(kit, old);
            linked
        });
        kit.linker.multi.is_err()
    }

    pub fn exec(&mut self, kit: &mut Kit) {
        // The thread that called exec has taken the main thread's place, but not its links.
        let is_stale = std::mem::take(&mut self.has_lost_main_thread);
        self.remove(kit, |it| is_stale || !it.library.is_current());
        self.anchor = self.pid.0;
        self.list.iter_mut().for_each(|it| it.is_mapped = false);
        self.check_seccomp(kit);
        self.outage = None;
        self.set_detached(kit, Vec::new());
    }

    /// Gives up return probes if they have become a danger.
    pub fn check_seccomp(&mut self, kit: &Kit) {
        if self.without_returns
            || kit.costs.returns_survive_seccomp
            || !self.view().has_seccomp_filter()
        {
            return;
        }
        (self.without_returns, self.outage) = (true, Some(SECCOMP));
        for Attachment { library, links, .. } in &mut self.list {
            let unsafe_links = links.extract_if(.., |it| {
                it.program == Program::Return || needs_returns(library, it.group)
            });
            kit.linker.closer.close_first(unsafe_links.map(|it| it.link), &self.closing);
        }
    }

    fn relink(
        &mut self,
        kit: &mut Kit,
        mut change: impl FnMut(&Self, &mut Kit, &mut Attachment) -> Result<(), Box<dyn Error>>,
    ) {
        let mut list = std::mem::take(&mut self.list);
        for attachment in &mut list {
            // It attached before, so the usual cause is that the process has just exited.
            if change(self, kit, attachment).is_err() && self.view().has_memory() {
                kit.count("reattach_failed");
                if !std::mem::replace(&mut self.has_failed, true) {
                    self.outage = Some("some probes could not be attached again");
                }
            }
        }
        self.list = list;
    }

    /// `is_new` is false for a group that only needs holding on another thread.
    fn link(
        &self,
        kit: &mut Kit,
        library: &Library,
        group: Group,
        is_new: bool,
        links: &mut Vec<Held>,
    ) -> Result<(), Box<dyn Error>> {
        if self.without_returns && needs_returns(library, group) {
            return Ok(());
        }
        // The ledger must never see an entry without its return. Elsewhere an entry overwrites the
        // last, and the danger is a return that is matched to an entry of an earlier window.
        let mut programs = [Program::Entry, Program::Return];
        if group == Group::Ledger {
            programs.reverse();
        }
        let (path, costs, has_multi) = (library.attach_path(), kit.costs, kit.linker.multi.is_ok());
        let mut attach = |program, made: &mut Vec<Link>| {
            let points = library.points.iter().filter(|point| {
                link_group(point.row) == group
                    && (program == Program::Entry
                        || CATALOG[usize::from(point.row)].action().wants_return())
            });
            let mut probes: Vec<_> = points
                .map(|&it| (it.offset, Cookie::new(self.pid.0, it.row, costs.of(it)).0))
                .collect();
            if has_multi && is_new {
                kit.linker.attach(program, &path, &probes, self.pid.0, made)?;
            }
            if has_multi && (self.anchor == self.pid.0 || program == Program::Return) {
                return Ok(());
            }
            if has_multi {
                probes.iter_mut().for_each(|(_, cookie)| *cookie = Cookie::INERT.0);
            }
            kit.linker.attach_perf(program, &path, &probes, self.anchor, made)
        };
        let mut safe =
            programs.into_iter().filter(|&it| it == Program::Entry || !self.without_returns);
        safe.try_for_each(|program| {
            let mut made = Vec::new();
            let result = attach(program, &mut made);
            links.extend(made.into_iter().map(|link| Held { group, program, link }));
            result
        })
    }

    fn close(&self, kit: &Kit, links: impl IntoIterator<Item = Held>) {
        kit.linker.closer.close(links.into_iter().map(|it| it.link), &self.closing);
    }
}

fn needs_returns(library: &Library, group: Group) -> bool {
    let mut rows = library.points.iter().map(|it| it.row).filter(|&it| link_group(it) == group);
    rows.any(|it| CATALOG[usize::from(it)].action().needs_return())
}
