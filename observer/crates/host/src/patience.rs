//! Calls that a target can make hang, on a thread that must go on.
//!
//! A file system that does not answer holds every call on its files, and every read of a process
//! that is stuck in it with its memory locked. Such a call cannot be interrupted. So it is made on a
//! helper thread, which is left behind when the time is up.

use std::cell::RefCell;
use std::fs::File;
use std::io::{
    IoSliceMut, {self},
};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use procfs::process::Process;
use rustix::fs::{AtFlags, StatxFlags, makedev, statx};
use rustix::io::{ReadWriteFlags, preadv2};

/// A busy network file system answers sooner.
const PATIENCE: Duration = Duration::from_secs(1);
/// While something else hangs. Each further process on the same file system costs this much.
const SHORT_PATIENCE: Duration = Duration::from_millis(100);
/// An attach waits for the kernel's grace periods, and for every detach before it.
const ATTACH_PATIENCE: Duration = Duration::from_secs(10);
/// Each is a thread. Past this many, no call is tried.
const MAX_STUCK: usize = 1024;

/// What a call depends on. While one call on a subject hangs, the others fail at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    /// By its device number.
    FileSystem(u64),
    /// A file that is not open yet, by its inode number.
    File(u64),
    /// The paths that a thread names.
    Paths(u32),
    /// A thread's address space.
    Memory(u32),
    /// The kernel's lock for attaching, under which it locks every process that maps the file.
    Attaching,
}

type Call = Box<dyn FnOnce() + Send>;

struct Helper {
    calls: mpsc::Sender<Call>,
    /// 0 until it has started.
    tid: Arc<AtomicI32>,
}

struct Stuck {
    subject: Subject,
    helper: Helper,
    has_returned: Box<dyn Fn() -> bool>,
}

#[derive(Default)]
struct Helpers {
    idle: Option<Helper>,
    stuck: Vec<Stuck>,
}

thread_local! {
    static HELPERS: RefCell<Option<Helpers>> = const { RefCell::new(None) };
}

/// From here on, this thread gives up on calls that hang. Other threads simply make them.
pub fn limit_waits() {
    HELPERS.with_borrow_mut(|helpers| _ = helpers.get_or_insert_default());
}

/// The error is `TimedOut` if the call hangs. `call` may run with the observer's own rights, even on
/// a thread that has taken a user's.
pub fn patiently<T: Send + 'static>(
    subject: Subject,
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    // Taken out, since dropping `call` can close a file, which comes here again.
    let Some(mut helpers) = HELPERS.try_with(RefCell::take).ok().flatten() else { return call() };
    let result = helpers.run(subject, call);
    HELPERS.set(Some(helpers));
    result
}

impl Helpers {
    fn run<T: Send + 'static>(
        &mut self,
        subject: Subject,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let timed_out =
            || io::Error::new(io::ErrorKind::TimedOut, "its file system does not answer");
        self.stuck.retain(|it| !(it.has_returned)());
        if self.stuck.len() >= MAX_STUCK || self.stuck.iter().any(|it| it.subject == subject) {
            return Err(timed_out());
        }
        let helper = self.idle.take().map_or_else(Helper::start, Ok)?;
        let (answer, answered) = mpsc::channel();
        let _ = helper.calls.send(Box::new(move || _ = answer.send(call())));
        let patience = match subject {
            Subject::Attaching => ATTACH_PATIENCE,
            _ if self.stuck.is_empty() => PATIENCE,
            _ => SHORT_PATIENCE,
        };
        let mut result = answered.recv_timeout(patience);
        // On a busy machine it may only be slow. After a look that finds it asleep, it may have answered.
        while result.as_ref().is_err_and(|it| *it == mpsc::RecvTimeoutError::Timeout)
            && helper.is_running()
        {
            result = answered.recv_timeout(patience);
        }
        if let Ok(result) = result.or_else(|_| answered.try_recv()) {
            self.idle = Some(helper);
            return result;
        }
        let is_waiting = move || matches!(answered.try_recv(), Err(mpsc::TryRecvError::Empty));
        self.stuck.push(Stuck { subject, helper, has_returned: Box::new(move || !is_waiting()) });
        Err(timed_out())
    }
}

impl Helper {
    fn start() -> io::Result<Self> {
        let ((calls, received), tid) = (mpsc::channel::<Call>(), Arc::new(AtomicI32::new(0)));
        let own_tid = tid.clone();
        thread::Builder::new().name("files".into()).spawn(move || {
            own_tid.store(rustix::thread::gettid().as_raw_pid(), Relaxed);
            for call in received {
                call();
            }
        })?;
        Ok(Self { calls, tid })
    }

    /// Whether it has a CPU or waits for one.
    fn is_running(&self) -> bool {
        let state = |tid| Process::myself()?.task_from_tid(tid)?.stat().map(|it| it.state);
        let tid = self.tid.load(Relaxed);
        tid == 0 || state(tid).is_ok_and(|it| it == 'R')
    }
}

/// Tells a file from another, and from itself once rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version {
    pub device: u64,
    pub inode: u64,
    bytes: u64,
    modified: (i64, u32),
}

/// An open file of a target's. No use of it hangs, and neither does closing it.
pub struct TargetFile {
    /// `None` only while it is dropped.
    file: Option<Arc<File>>,
    opened: Version,
}

impl TargetFile {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { opened: version_of(&file)?, file: Some(Arc::new(file)) })
    }

    fn file(&self) -> io::Result<&Arc<File>> {
        self.file.as_ref().ok_or(io::ErrorKind::NotFound.into())
    }

    fn subject(&self) -> Subject {
        Subject::FileSystem(self.opened.device)
    }

    /// As it was when it was opened.
    pub fn version(&self) -> Version {
        self.opened
    }

    /// False once the file was overwritten in place.
    pub fn is_current(&self) -> bool {
        self.file().and_then(|it| version_of(it)).is_ok_and(|now| now == self.opened)
    }

    /// Up to `length` bytes.
    pub fn read_at(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (self.file()?, vec![0; length]);
        let cached =
            preadv2(file, &mut [IoSliceMut::new(&mut bytes)], offset, ReadWriteFlags::NOWAIT);
        // The largest offset means "the current one" to this call.
        if cached == Ok(length) && offset != u64::MAX {
            return Ok(bytes);
        }
        let file = file.clone();
        patiently(self.subject(), move || {
            let read = file.read_at(&mut bytes, offset)?;
            bytes.truncate(read);
            Ok(bytes)
        })
    }

    /// Names this very file, whatever its namespace and whether or not it was replaced.
    pub fn own_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file().map_or(-1, |it| it.as_raw_fd())).into()
    }

    /// Fails if using [`Self::own_path`] would hang.
    pub fn check_answers(&self) -> io::Result<()> {
        let file = self.file()?.clone();
        patiently(self.subject(), move || file.metadata().map(drop))
    }
}

/// Closing a file waits for its server, so on a file system that hangs it is left to the stuck helper.
impl Drop for TargetFile {
    fn drop(&mut self) {
        let (subject, mut file) = (self.subject(), self.file.take());
        let _ = HELPERS.try_with(|helpers| {
            let helpers = helpers.borrow();
            let mut stuck = helpers.iter().flat_map(|it| &it.stuck);
            if let Some(stuck) = stuck.find(|it| it.subject == subject) {
                let file = file.take();
                let _ = stuck.helper.calls.send(Box::new(move || drop(file)));
            }
        });
        if let Some(file) = file {
            let _ = patiently(subject, move || {
                drop(file);
                Ok(())
            });
        }
    }
}

/// From what this machine has cached, with no word to a server.
fn version_of(file: &File) -> io::Result<Version> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(file, "", flags, StatxFlags::INO | StatxFlags::SIZE | StatxFlags::MTIME)?;
    Ok(Version {
        device: makedev(status.stx_dev_major, status.stx_dev_minor),
        inode: status.stx_ino,
        bytes: status.stx_size,
        modified: (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_that_hangs_costs_only_its_own_subject_and_only_while_it_hangs() {
        limit_waits();
        let (release, released) = mpsc::channel::<()>();
        let hung = patiently(Subject::File(1), move || Ok(released.recv()));
        assert_eq!(hung.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert!(patiently(Subject::File(1), || Ok(())).is_err());
        assert!((0..50).any(|_| patiently(Subject::File(2), || Ok(())).is_ok()));
        drop(release);
        let has_recovered = |_| {
            thread::sleep(Duration::from_millis(10));
            patiently(Subject::File(1), || Ok(())).is_ok()
        };
        assert!((0..3000).any(has_recovered));
    }
}
