//! The probes on one process: which libraries they are on, and which groups are attached.

mod patches;
mod plan;
mod tracer;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::path::Path;
use std::rc::Rc;

use observer_ebpf::{Cookie, Group};
use observer_host::target::View;
use observer_model::{Api, Pid};

use self::plan::Part;
use self::tracer::Debugged;
use super::Kit;
use super::catalog::CATALOG;
use super::closer::Ticket;
use super::library::{Library, Point, Role};
use super::link::{Link, Program};

/// A program can name any number of copies, and each costs some twenty descriptors.
const MAX_LIBRARIES: usize = 16;
/// Perf links can be made faster than the kernel closes them. These take it some five minutes.
const MAX_CLOSING: usize = 4096;
/// A cookie has room for this many.
const GENERATIONS: u16 = 1 << 10;

pub(super) struct Attachment {
    pub library: Rc<Library>,
    /// When its probes were all in place.
    pub since_ns: u64,
    /// False while the library is only foreseen.
    pub is_mapped: bool,
    /// From link-time addresses to the process's, once that is known.
    pub bias: Option<u64>,
    /// The points that another tool has rewritten, by their place in the library.
    patched: BTreeSet<usize>,
    groups: Vec<Group>,
    links: Vec<Held>,
}

struct Held {
    group: Group,
    part: Part,
    link: Link,
}

/// Some probes are off for good.
pub(super) struct Outage {
    pub api: Api,
    pub group: Group,
    pub reason: String,
}

pub(super) struct Attachments {
    pid: Pid,
    /// The kernel keeps breakpoints in a process only for a link on one of its living threads.
    anchor: u32,
    has_lost_main_thread: bool,
    pub debugged: Option<Debugged>,
    /// When the probes last came back after a debugger.
    pub resumed_ns: u64,
    /// The caller takes them, and declares the gaps.
    pub outages: Vec<Outage>,
    /// How long earlier debuggers kept the probes away.
    debugged_ns: u64,
    /// The groups that have had an outage, and when it was noticed.
    broken: BTreeMap<Group, u64>,
    detached: Vec<Group>,
    /// The groups whose waits end in their callers only.
    ending_in_callers: Vec<Group>,
    generations: [u16; Group::COUNT],
    closing: Ticket,
    pub list: Vec<Attachment>,
    /// The places to which waits return.
    callers: Vec<Attachment>,
}

fn group_of(point: &Point) -> Group {
    CATALOG[usize::from(point.row)].group()
}

impl Attachments {
    pub fn new(pid: Pid, view: View) -> Self {
        Self {
            pid,
            anchor: view.tid,
            has_lost_main_thread: view.tid != pid.0,
            debugged: None,
            resumed_ns: 0,
            outages: Vec::new(),
            debugged_ns: 0,
            broken: BTreeMap::new(),
            detached: Vec::new(),
            ending_in_callers: Vec::new(),
            generations: [0; _],
            closing: Ticket::default(),
            list: Vec::new(),
            callers: Vec::new(),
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

    /// How long something other than the budget has kept this group's probes away, if anything has.
    pub fn missing_ns(&self, group: Group, now_ns: u64) -> Option<u64> {
        let since = [self.debugged.map(|it| it.since_ns), self.broken.get(&group).copied()];
        let still_ns = since.into_iter().flatten().min().map(|it| now_ns.saturating_sub(it));
        (still_ns.is_some() || self.resumed_ns != 0)
            .then(|| self.debugged_ns + still_ns.unwrap_or(0))
    }

    /// Attaches to a library, unless that has been done. `bias` is `None` if it is not mapped.
    pub fn add(
        &mut self,
        kit: &mut Kit,
        library: &Rc<Library>,
        bias: Option<u64>,
    ) -> Result<&mut Attachment, Box<dyn Error>> {
        if let Some(index) = self.list.iter().position(|it| Rc::ptr_eq(&it.library, library)) {
            return Ok(&mut self.list[index]);
        }
        if self.list.len() >= MAX_LIBRARIES {
            let unused = self.list.iter().rposition(|it| !it.is_mapped);
            let unused = self.list.remove(unused.ok_or("the process has too many GPU libraries")?);
            self.close(kit, unused.links);
        }
        let attachment = self.attach(kit, library.clone(), bias)?;
        Ok(self.list.push_mut(attachment))
    }

    /// Attaches to the place to which a wait returns. False if that cannot be done.
    pub fn add_caller(&mut self, kit: &mut Kit, caller: Library, return_address: u64) -> bool {
        let bias = caller.points.first().map(|it| return_address.wrapping_sub(it.address));
        let Ok(attachment) = self.attach(kit, caller.into(), bias) else { return false };
        let is_probed = attachment.patched.is_empty();
        self.callers.push(attachment);
        is_probed
    }

    /// Takes the probes off the returns of a group's waits, whose callers all have one.
    pub fn end_in_callers(&mut self, kit: &Kit, group: Group) {
        self.ending_in_callers.push(group);
        if self.frozen_for().is_some() {
            return;
        }
        for attachment in &mut self.list {
            let cold = |it: &mut Held| (it.group, it.part) == (group, Part::ColdExits);
            let links = attachment.links.extract_if(.., cold).map(|it| it.link);
            kit.linker.closer.close_first(links, &self.closing);
        }
    }

    fn attach(
        &mut self,
        kit: &mut Kit,
        library: Rc<Library>,
        bias: Option<u64>,
    ) -> Result<Attachment, Box<dyn Error>> {
        if kit.linker.closer.backlog() > MAX_CLOSING {
            return Err("the probes of too many earlier processes are still being detached".into());
        }
        self.check_thread(kit, self.view());
        let (patched, groups, links) = Default::default();
        let mut attachment =
            Attachment { library, since_ns: 0, is_mapped: false, bias, patched, groups, links };
        if let Err(cause) = self.link_missing(kit, &mut attachment) {
            self.close(kit, attachment.links);
            return Err(cause);
        }
        attachment.since_ns = kit.clock.now_ns();
        Ok(attachment)
    }

    pub fn remove(&mut self, kit: &Kit, unwanted: impl Fn(&Attachment) -> bool) {
        let frozen_for = self.frozen_for();
        let removed: Vec<_> = self.list.extract_if(.., |it| unwanted(it)).collect();
        discard(kit, removed, frozen_for);
    }

    /// Gives their return addresses. An offset into a file that was overwritten means nothing.
    pub fn remove_overwritten_callers(&mut self, kit: &Kit) -> Vec<u64> {
        let stale: Vec<_> = self.callers.extract_if(.., |it| !it.library.is_current()).collect();
        let address =
            |it: &Attachment| Some(it.bias?.wrapping_add(it.library.points.first()?.address));
        let addresses = stale.iter().filter_map(address).collect();
        discard(kit, stale, None);
        addresses
    }

    pub fn remove_all(&mut self, kit: &Kit) {
        let frozen_for = self.frozen_for();
        discard(kit, self.list.drain(..).chain(self.callers.drain(..)), frozen_for);
    }

    /// Leaves exactly these groups detached.
    pub fn set_detached(&mut self, kit: &mut Kit, detached: Vec<Group>) {
        self.detached = detached;
        self.reconcile(kit);
    }

    fn is_wanted(&self, group: Group) -> bool {
        self.debugged.is_none() && !self.detached.contains(&group)
    }

    /// Attaches the groups that are wanted, and detaches the others.
    fn reconcile(&mut self, kit: &mut Kit) {
        if self.frozen_for().is_some() {
            return;
        }
        for &group in Group::ALL {
            let is_attached = self.list.iter().any(|it| it.groups.contains(&group));
            if is_attached && !self.is_wanted(group) {
                let generation = &mut self.generations[group as usize];
                *generation = (*generation + 1) % GENERATIONS;
            }
        }
        self.relink(kit, |this, kit, attachment| {
            attachment.groups.retain(|&it| this.is_wanted(it));
            let leaving = attachment.links.extract_if(.., |it| !this.is_wanted(it.group));
            kit.linker.closer.close_first(leaving.map(|it| it.link), &this.closing);
            this.link_missing(kit, attachment)
        });
    }

    /// Looks for patches that have come since the probes did.
    pub fn check_patches(&mut self, kit: &Kit) {
        let mut list = std::mem::take(&mut self.list);
        for attachment in list.iter_mut().filter(|it| it.is_mapped) {
            // Memory that does not answer is looked at again next time.
            let patched = attachment.find_patches(self.view(), |_| true).unwrap_or_default();
            self.note_patches(kit, attachment, patched);
        }
        self.list = list;
    }

    fn note_patches(&mut self, kit: &Kit, attachment: &mut Attachment, patched: Vec<usize>) {
        for index in patched {
            attachment.patched.insert(index);
            let point = &attachment.library.points[index];
            let name = &CATALOG[usize::from(point.row)].name;
            if point.role != Role::Caller {
                let reason = format!("another tool has patched {name}, so its calls are not seen");
                self.note_outage(kit, attachment.library.api, group_of(point), reason);
            }
        }
    }

    /// One for each group is enough to say what is missing.
    pub fn note_outage(&mut self, kit: &Kit, api: Api, group: Group, reason: String) {
        if let Entry::Vacant(entry) = self.broken.entry(group) {
            entry.insert(kit.clock.now_ns());
            self.outages.push(Outage { api, group, reason });
        }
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
        if self.debugged.is_some() {
            return false;
        }
        self.relink(kit, |this, kit, attachment| {
            let old: Vec<_> = attachment.links.extract_if(.., |it| it.link.is_perf()).collect();
            let mut groups = attachment.groups.clone().into_iter();
            let linked = groups.try_for_each(|group| this.link(kit, attachment, group, false));
            this.close(kit, old);
            linked
        });
        kit.linker.multi.is_err()
    }

    pub fn exec(&mut self, kit: &mut Kit) {
        // The thread that called exec has taken the main thread's place, but not its links.
        let is_stale = std::mem::take(&mut self.has_lost_main_thread);
        // What was patched has no probe, and is whole again.
        self.remove(kit, |it| is_stale || !it.library.is_current() || !it.patched.is_empty());
        discard(kit, std::mem::take(&mut self.callers), None);
        self.anchor = self.pid.0;
        for attachment in &mut self.list {
            (attachment.is_mapped, attachment.bias) = (false, None);
        }
        self.outages.clear();
        self.set_detached(kit, Vec::new());
    }

    fn relink(
        &mut self,
        kit: &mut Kit,
        mut change: impl FnMut(&mut Self, &mut Kit, &mut Attachment) -> Result<(), Box<dyn Error>>,
    ) {
        // Callers first, so that no entry comes before the probe at its end.
        let (mut callers, mut list) =
            (std::mem::take(&mut self.callers), std::mem::take(&mut self.list));
        for attachment in callers.iter_mut().chain(&mut list) {
            // It attached before, so the usual cause is that the process has just exited.
            if change(self, kit, attachment).is_err() && self.view().has_memory() {
                kit.count("reattach_failed");
                for point in &attachment.library.points {
                    let reason = "some probes could not be attached again".into();
                    self.note_outage(kit, attachment.library.api, group_of(point), reason);
                }
            }
        }
        (self.callers, self.list) = (callers, list);
    }

    fn link_missing(
        &mut self,
        kit: &mut Kit,
        attachment: &mut Attachment,
    ) -> Result<(), Box<dyn Error>> {
        let has = |group| attachment.library.points.iter().any(|it| group_of(it) == group);
        let mut missing = Group::ALL.to_vec();
        missing.retain(|&it| self.is_wanted(it) && !attachment.groups.contains(&it) && has(it));
        // A file that was overwritten, and is not a mapped library, is about to be removed.
        if missing.is_empty() || !attachment.is_mapped && !attachment.library.is_current() {
            return Ok(());
        }
        attachment.library.file().check_answers()?;
        if attachment.is_mapped || attachment.bias.is_some() {
            let patched =
                attachment.find_patches(self.view(), |it| missing.contains(&group_of(it)))?;
            self.note_patches(kit, attachment, patched);
        }
        for group in missing {
            attachment.groups.push(group);
            self.link(kit, attachment, group, true)?;
        }
        Ok(())
    }

    /// `is_new` is false for a group that only needs holding on another thread.
    fn link(
        &self,
        kit: &mut Kit,
        attachment: &mut Attachment,
        group: Group,
        is_new: bool,
    ) -> Result<(), Box<dyn Error>> {
        let Attachment { library, patched, links, .. } = attachment;
        let path = library.file().own_path();
        for part in Part::ALL {
            if part == Part::ColdExits && self.ending_in_callers.contains(&group) {
                continue;
            }
            let points = library.points.iter().enumerate();
            let points =
                points.filter(|(index, it)| group_of(it) == group && !patched.contains(index));
            let probes = points.flat_map(|(_, it)| plan::probes(it, part, self.pid, &kit.costs));
            let generation = self.generations[group as usize];
            // The forms of one function can share a return.
            let probes: BTreeSet<_> =
                probes.map(|(offset, it)| (offset, it.of_generation(generation).0)).collect();
            let mut made = Vec::new();
            let result =
                self.link_part(kit, part, &path, Vec::from_iter(probes), is_new, &mut made);
            links.extend(made.into_iter().map(|link| Held { group, part, link }));
            result?;
        }
        Ok(())
    }

    fn link_part(
        &self,
        kit: &mut Kit,
        part: Part,
        path: &Path,
        mut probes: Vec<(u64, u64)>,
        is_new: bool,
        made: &mut Vec<Link>,
    ) -> Result<(), Box<dyn Error>> {
        let (program, has_multi) = (part.program(), kit.linker.multi.is_ok());
        if has_multi && is_new {
            kit.linker.attach(program, path, &probes, self.pid.0, made)?;
        }
        // A return probe is at the site of its entry.
        if has_multi && (self.anchor == self.pid.0 || program == Program::Return) {
            return Ok(());
        }
        if has_multi {
            probes.iter_mut().for_each(|(_, cookie)| *cookie = Cookie::INERT.0);
        }
        let program = if has_multi { Program::Entry } else { program };
        kit.linker.attach_perf(program, path, &probes, self.anchor, made)
    }

    fn close(&self, kit: &Kit, links: impl IntoIterator<Item = Held>) {
        kit.linker.closer.close(links.into_iter().map(|it| it.link), &self.closing);
    }
}

/// Nothing calls these any more, so nothing waits for them.
fn discard(kit: &Kit, attachments: impl IntoIterator<Item = Attachment>, outlast: Option<View>) {
    let links = attachments.into_iter().flat_map(|it| it.links).map(|it| it.link);
    match outlast {
        Some(thread) => kit.linker.closer.close_after_tracer(links.collect(), thread),
        None => kit.linker.closer.close(links, &Ticket::default()),
    }
}
