//! Whether a thread runs or sleeps, as cheaply as the kernel tells it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::elf::FrameRegisters;
use crate::target::ProcView;
use crate::threads::native::top_frame;
use crate::threads::status::ThreadStatus;

pub(super) struct WatchedThread {
    pub view: ProcView,
    /// The id that it has in its own namespace, and so in its interpreter.
    pub inner_tid: u64,
    syscall: File,
}

impl WatchedThread {
    pub fn open(view: ProcView) -> Option<Self> {
        let inner_tid = ThreadStatus::of(view)?.inner_tid;
        Some(Self { view, inner_tid, syscall: File::open(view.path("syscall")).ok()? })
    }

    /// Where it sleeps. `None` while it has a CPU or waits for one.
    pub fn asleep_at(&self) -> Option<FrameRegisters> {
        let mut text = [0; 256];
        let length = self.syscall.read_at(&mut text, 0).ok()?;
        top_frame(str::from_utf8(&text[..length]).ok()?)
    }
}
