//! The marker files of a session: finding them, and hearing when they change.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;

use observer_host::target::ProcView;
use observer_model::rate_limit::TokenBucket;
use observer_model::{Pid, SECOND_NS};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::SharedTracker;
use super::losses::LossCause;
use super::named_file::NamedFile;
use super::tail::FileTail;
use super::tracker::ReadTime;

/// Enough for one file for each rank of a large host.
const MAX_FILES: usize = 64;
/// Half a MB a second is several thousand steps. A job that writes more costs us no more.
const BYTES: TokenBucket = TokenBucket::new(8 << 20, SECOND_NS / 500_000);
/// A file that is not there is looked for this often, in case its folder is not there either.
const SEARCH_PERIOD_NS: u64 = 2 * SECOND_NS;

pub(super) struct MarkerFiles {
    pub inotify: OwnedFd,
    /// When to look for the files that are missing.
    pub search_ns: Option<u64>,
    followed: Vec<FollowedFile>,
    /// The watches on the folders of missing files.
    folders: Vec<i32>,
    bytes: TokenBucket,
}

#[derive(Default)]
struct FollowedFile {
    /// `None` for the file that we made for our command.
    named_file: Option<NamedFile>,
    tail: Option<FileTail>,
    watch: Option<i32>,
    has_failed: bool,
}

impl MarkerFiles {
    pub fn new() -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let (search_ns, followed, folders) = Default::default();
        Ok(Self { inotify, search_ns, followed, folders, bytes: BYTES })
    }

    pub fn add_command_file(&mut self, file: File, shared: &SharedTracker) {
        let mut own = FollowedFile::default();
        if let Err(cause) = own.adopt(FileTail::new(file, true), &self.inotify) {
            own.fail(&cause, shared);
        }
        self.followed.push(own);
    }

    /// Follows the file that this process names, from its end.
    pub fn add(&mut self, pid: Pid, read_time: ReadTime, shared: &SharedTracker) {
        let Some(named_file) = NamedFile::of(pid) else { return };
        let mut named_files =
            self.followed.iter_mut().filter_map(|followed| followed.named_file.as_mut());
        if let Some(known) = named_files.find(|known| known.is_same_place(&named_file)) {
            if ProcView::live(known.pid).is_none() {
                known.pid = pid;
            }
            return;
        }
        let mut new = FollowedFile { named_file: Some(named_file), ..FollowedFile::default() };
        if self.followed.len() >= MAX_FILES {
            let cause = format!("the job names more than {MAX_FILES} files");
            return new.fail(&io::Error::other(cause), shared);
        }
        if !self.open(&mut new, shared) {
            self.search_ns = Some(read_time.now_ns);
        }
        if let Some(Err(cause)) = new.tail.as_mut().map(|tail| tail.skip(0)) {
            new.fail(&cause, shared);
        }
        self.followed.push(new);
    }

    /// False if there is nothing to read at its path. A file that was there before is read on,
    /// since the job may still have it open.
    fn open(&self, followed: &mut FollowedFile, shared: &SharedTracker) -> bool {
        let Some(named_file) = &followed.named_file else { return true };
        let opened = named_file.open().and_then(|file| {
            let tail = FileTail::new(file, false);
            let is_it = |followed: &FollowedFile| {
                followed.tail.as_ref().map(FileTail::identity) == Some(tail.identity())
            };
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
    fn search(&mut self, read_time: ReadTime, shared: &SharedTracker) {
        for watch in self.folders.drain(..) {
            let _ = inotify::remove_watch(&self.inotify, watch);
        }
        self.search_ns = None;
        for _ in 0..self.followed.len() {
            let mut followed = self.followed.remove(0);
            let folder = followed.named_file.as_ref().and_then(NamedFile::folder);
            if let Some(folder) = &folder
                && !self.open(&mut followed, shared)
            {
                let flags = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::ONLYDIR;
                self.folders.extend(inotify::add_watch(&self.inotify, folder, flags));
                self.search_ns = Some(read_time.now_ns + SEARCH_PERIOD_NS);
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
        let names = self
            .followed
            .iter()
            .filter_map(|followed| followed.named_file.as_ref()?.path.file_name());
        let mut has_moved = false;
        // Only one read's worth is taken, since a flood would never let this end.
        while let Ok(event) = events.next() {
            has_moved |= match event.file_name() {
                Some(name) => names.clone().any(|watched| watched.as_bytes() == name.to_bytes()),
                None => event.events().intersects(ReadFlags::ATTRIB | ReadFlags::MOVE_SELF),
            };
            if events.is_buffer_empty() {
                break;
            }
        }
        has_moved
    }

    /// Gives the tracker every line that has come.
    pub fn read(&mut self, read_time: ReadTime, shared: &SharedTracker) {
        let has_moved = self.has_moved();
        self.read_open(read_time, shared);
        if has_moved || self.search_ns.is_some_and(|search_ns| search_ns <= read_time.now_ns) {
            for followed in &mut self.followed {
                followed.check_command_file(shared);
            }
            self.search(read_time, shared);
            self.read_open(read_time, shared);
        }
    }

    fn read_open(&mut self, read_time: ReadTime, shared: &SharedTracker) {
        for followed in &mut self.followed {
            let Some(tail) = &mut followed.tail else { continue };
            if let Err(cause) = read(tail, &mut self.bytes, read_time, shared) {
                followed.fail(&cause, shared);
            }
        }
    }

    /// Gives the tracker the last lines, which will get no line end now.
    pub fn read_unfinished(&self, read_time: ReadTime, shared: &SharedTracker) {
        let lines =
            self.followed.iter().filter_map(|followed| followed.tail.as_ref()?.lines.partial());
        for line in lines {
            shared.tracker().line(line, read_time);
        }
    }

    pub fn free(&mut self) {
        for tail in self.followed.iter_mut().filter_map(|followed| followed.tail.as_mut()) {
            tail.free();
        }
    }
}

impl FollowedFile {
    fn adopt(&mut self, tail: FileTail, inotify: &OwnedFd) -> io::Result<()> {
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

    fn fail(&mut self, cause: &io::Error, shared: &SharedTracker) {
        if !std::mem::replace(&mut self.has_failed, true) {
            let name = self.named_file.as_ref().map_or("the marker file".into(), |file| {
                format!("{:.200}, which pid {} names,", file.path.to_string_lossy(), file.pid)
            });
            shared.unreadable(|| format!("{name} cannot be read: {cause}"));
        }
    }

    /// Any user could make the next file of that name, so ours is not looked for again.
    fn check_command_file(&mut self, shared: &SharedTracker) {
        let is_removed =
            |tail: &FileTail| tail.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        if self.named_file.is_none() && self.tail.as_ref().is_some_and(is_removed) {
            self.fail(&io::Error::other("it was removed or replaced; only append to it"), shared);
        }
    }
}

fn read(
    tail: &mut FileTail,
    bytes: &mut TokenBucket,
    read_time: ReadTime,
    shared: &SharedTracker,
) -> io::Result<()> {
    // To fall behind would give every later line a wrong time.
    let (skipped, size) = tail.skip(bytes.left(read_time.now_ns))?;
    if skipped > 0 {
        let words = || "lines came faster than 500 kB a second, and some were skipped".into();
        shared.tracker().losses.note(LossCause::Flood, skipped, words);
    }
    loop {
        let piece = tail.next_piece(size)?;
        if piece.is_empty() {
            return Ok(());
        }
        bytes.spend(read_time.now_ns, piece.len() as u64);
        let mut tracker = shared.tracker();
        tail.lines.feed(&piece, |line| tracker.line(line, read_time));
    }
}
