//! The marker files of a session: finding them, and hearing when they change.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use observer_host::target::View;
use observer_model::rate_limit::Ration;
use observer_model::{Pid, SECOND_NS};
use rustix::fs::inotify::{
    CreateFlags, ReadFlags, WatchFlags, {self},
};

use super::Shared;
use super::origin::Origin;
use super::tail::Tail;
use super::tracker::Moment;
use super::trouble::Cause;

/// One for each rank of a large host.
const MAX_FILES: usize = 64;
/// Half a MB a second is several thousand steps. A job that writes more costs us no more.
const BYTES: Ration = Ration::new(8 << 20, SECOND_NS / 500_000);
/// A file that is not there is looked for this often, in case its folder is not there either.
const SEARCH_PERIOD_NS: u64 = 2 * SECOND_NS;

pub(super) struct Files {
    pub inotify: OwnedFd,
    /// When to look for the files that are missing.
    pub search_ns: Option<u64>,
    followed: Vec<Followed>,
    /// The watches on the folders of missing files.
    folders: Vec<i32>,
    bytes: Ration,
}

#[derive(Default)]
struct Followed {
    /// `None` for our own file.
    origin: Option<Origin>,
    tail: Option<Tail>,
    watch: Option<i32>,
    has_failed: bool,
}

impl Files {
    pub fn new() -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (search_ns, followed, folders) = Default::default();
        Ok(Self { inotify, search_ns, followed, folders, bytes: BYTES })
    }

    pub fn add_own(&mut self, file: File, shared: &Shared) {
        let mut own = Followed::default();
        if let Err(cause) = own.adopt(Tail::new(file, true), &self.inotify) {
            own.fail(&cause, shared);
        }
        self.followed.push(own);
    }

    /// Follows the file that this process names, from its end.
    pub fn add(&mut self, pid: Pid, moment: Moment, shared: &Shared) {
        let Some(origin) = Origin::of(pid) else { return };
        let mut origins = self.followed.iter_mut().filter_map(|it| it.origin.as_mut());
        if let Some(known) = origins.find(|it| it.is_same_place(&origin)) {
            if View::live(known.pid).is_none() {
                known.pid = pid;
            }
            return;
        }
        let mut new = Followed { origin: Some(origin), ..Followed::default() };
        if self.followed.len() >= MAX_FILES {
            let cause = format!("the job names more than {MAX_FILES} files");
            return new.fail(&io::Error::other(cause), shared);
        }
        if !self.open(&mut new, shared) {
            self.search_ns = Some(moment.now_ns);
        }
        if let Some(Err(cause)) = new.tail.as_mut().map(|it| it.skip(0)) {
            new.fail(&cause, shared);
        }
        self.followed.push(new);
    }

    /// False if there is nothing to read at its path. A file that was there before is read on,
    /// since the job may still have it open.
    fn open(&self, followed: &mut Followed, shared: &Shared) -> bool {
        let Some(origin) = &followed.origin else { return true };
        let opened = origin.open().and_then(|file| {
            let tail = Tail::new(file, false);
            let is_it =
                |it: &Followed| it.tail.as_ref().map(Tail::identity) == Some(tail.identity());
            let is_known = is_it(followed) || self.followed.iter().any(is_it);
            if is_known { Ok(()) } else { followed.adopt(tail, &self.inotify) }
        });
        if let Err(cause) = &opened
            && cause.kind() != io::ErrorKind::NotFound
        {
            followed.fail(cause, shared);
        }
        opened.is_ok()
    }

    /// Opens whatever is at each path now. A file that is new is read from its start.
    fn search(&mut self, moment: Moment, shared: &Shared) {
        self.folders.drain(..).for_each(|it| _ = inotify::remove_watch(&self.inotify, it));
        self.search_ns = None;
        for _ in 0..self.followed.len() {
            let mut followed = self.followed.remove(0);
            let folder = followed.origin.as_ref().and_then(Origin::folder);
            if let Some(folder) = &folder
                && !self.open(&mut followed, shared)
            {
                let flags = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::ONLYDIR;
                self.folders.extend(inotify::add_watch(&self.inotify, folder, flags));
                self.search_ns = Some(moment.now_ns + SEARCH_PERIOD_NS);
                // It may have come just before the watch.
                self.open(&mut followed, shared);
            }
            if folder.is_some() || followed.tail.is_some() {
                self.followed.push(followed);
            }
        }
    }

    /// Takes the events. True if one says that a path may lead to another file now.
    fn has_moved(&self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        let names = self.followed.iter().filter_map(|it| it.origin.as_ref()?.path.file_name());
        let mut has_moved = false;
        // One read's worth, since a flood would never let this end.
        while let Ok(event) = events.next() {
            has_moved |= match event.file_name() {
                Some(name) => names.clone().any(|it| it.as_bytes() == name.to_bytes()),
                None => event.events().intersects(ReadFlags::ATTRIB | ReadFlags::MOVE_SELF),
            };
            if events.is_buffer_empty() {
                break;
            }
        }
        has_moved
    }

    /// Gives the tracker every line that has come.
    pub fn read(&mut self, moment: Moment, shared: &Shared) {
        let has_moved = self.has_moved();
        self.read_open(moment, shared);
        if has_moved || self.search_ns.is_some_and(|it| it <= moment.now_ns) {
            self.followed.iter_mut().for_each(|it| it.check_own(shared));
            self.search(moment, shared);
            self.read_open(moment, shared);
        }
    }

    fn read_open(&mut self, moment: Moment, shared: &Shared) {
        for followed in &mut self.followed {
            let Some(tail) = &mut followed.tail else { continue };
            if let Err(cause) = read(tail, &mut self.bytes, moment, shared) {
                followed.fail(&cause, shared);
            }
        }
    }

    /// Gives the tracker the last lines, which will get no line end now.
    pub fn read_unfinished(&self, moment: Moment, shared: &Shared) {
        let lines = self.followed.iter().filter_map(|it| it.tail.as_ref()?.lines.partial());
        lines.for_each(|line| shared.tracker().line(line, moment));
    }

    pub fn free(&mut self) {
        self.followed.iter_mut().filter_map(|it| it.tail.as_mut()).for_each(Tail::free);
    }
}

impl Followed {
    fn adopt(&mut self, tail: Tail, inotify: &OwnedFd) -> io::Result<()> {
        let path = format!("/proc/self/fd/{}", tail.file.as_raw_fd());
        let flags = WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF;
        let watch = inotify::add_watch(inotify, path, flags)
            .map_err(|cause| io::Error::other(format!("inotify cannot watch it: {cause}")))?;
        if let Some(old) = self.watch.replace(watch) {
            let _ = inotify::remove_watch(inotify, old);
        }
        self.tail = Some(tail);
        Ok(())
    }

    fn fail(&mut self, cause: &io::Error, shared: &Shared) {
        if !std::mem::replace(&mut self.has_failed, true) {
            let name = self.origin.as_ref().map_or("the marker file".into(), |it| {
                format!("{:.200}, which pid {} names,", it.path.to_string_lossy(), it.pid)
            });
            shared.unreadable(|| format!("{name} cannot be read: {cause}"));
        }
    }

    /// Any user could make the next file of that name, so ours is not looked for again.
    fn check_own(&mut self, shared: &Shared) {
        let is_removed = |tail: &Tail| tail.file.metadata().is_ok_and(|it| it.nlink() == 0);
        if self.origin.is_none() && self.tail.as_ref().is_some_and(is_removed) {
            self.fail(&io::Error::other("it was removed or replaced; only append to it"), shared);
        }
    }
}

fn read(tail: &mut Tail, bytes: &mut Ration, moment: Moment, shared: &Shared) -> io::Result<()> {
    // To fall behind would give every later line a wrong time.
    let (skipped, size) = tail.skip(bytes.left(moment.now_ns))?;
    if skipped > 0 {
        let words = || "lines came faster than 500 kB a second, and some were skipped".into();
        shared.tracker().trouble.note(Cause::Flood, skipped, words);
    }
    loop {
        let piece = tail.next_piece(size)?;
        if piece.is_empty() {
            return Ok(());
        }
        bytes.spend(moment.now_ns, piece.len() as u64);
        let mut tracker = shared.tracker();
        tail.lines.feed(&piece, |line| tracker.line(line, moment));
    }
}
