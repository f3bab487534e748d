//! One process's wall-clock samples, on their way into a record.

use std::collections::HashMap;
use std::rc::Rc;

use observer_model::parts::{self, FrameRole};
use observer_model::{Frame, Pid, ThreadState, WallProfile, WallStack};

/// Of text in a record's frames, which escapes can make six times as long in the journal.
const MAX_FRAME_BYTES: usize = 96 << 10;
/// The frames of all of a record's stacks.
const MAX_INDICES: usize = 32 << 10;

pub(super) struct SampleBatch {
    profile: WallProfile,
    /// By the address of each frame, which is held so that no other takes it.
    frames: HashMap<*const Frame, (Rc<Frame>, u32, Option<FrameRole>)>,
    stacks: HashMap<WallStack, u32>,
    /// The time up to which the samples reach.
    sampled_ns: u64,
    frame_bytes: usize,
    indices: usize,
}

impl SampleBatch {
    pub fn new(pid: Pid, start_ns: u64) -> Self {
        Self {
            profile: WallProfile { pid, start_ns, ..WallProfile::default() },
            frames: HashMap::new(),
            stacks: HashMap::new(),
            sampled_ns: start_ns,
            frame_bytes: 0,
            indices: 0,
        }
    }

    pub fn start_ns(&self) -> u64 {
        self.profile.start_ns
    }

    pub fn is_full(&self) -> bool {
        self.frame_bytes > MAX_FRAME_BYTES || self.indices > MAX_INDICES
    }

    /// The frame's index in the record, and its role.
    pub fn frame(&mut self, frame: Rc<Frame>) -> (u32, Option<FrameRole>) {
        let (_, index, role) = self.frames.entry(Rc::as_ptr(&frame)).or_insert_with(|| {
            self.frame_bytes += frame.function.len() + frame.file.as_ref().map_or(0, String::len);
            self.profile.frames.push(Frame::clone(&frame));
            let role = parts::role_of(&frame);
            (frame, self.profile.frames.len() as u32 - 1, role)
        });
        (*index, *role)
    }

    fn stack(&mut self, stack: WallStack) -> u32 {
        *self.stacks.entry(stack).or_insert_with_key(|stack| {
            self.indices += stack.1.len();
            self.profile.stacks.push(stack.clone());
            self.profile.stacks.len() as u32 - 1
        })
    }

    /// Adds a sample for the time since the last. Returns whether it has the same stack as that.
    pub fn add(&mut self, at_ns: u64, state: ThreadState, frames: Vec<u32>) -> bool {
        let stack = self.stack(WallStack(state, frames));
        let milliseconds = at_ns.saturating_sub(self.sampled_ns) / 1_000_000;
        self.sampled_ns += milliseconds * 1_000_000;
        let before = self.profile.samples.last().map(|sample| sample.1);
        self.profile.samples.push((milliseconds.try_into().unwrap_or(u32::MAX), stack));
        before.is_none_or(|before| before == stack)
    }

    /// Adds what a worker was doing at the last sample.
    pub fn add_worker(&mut self, state: ThreadState, frames: Vec<u32>) {
        let stack = self.stack(WallStack(state, frames));
        let milliseconds = self.profile.samples.last().map_or(0, |sample| sample.0);
        self.profile.workers.push((milliseconds, stack));
    }

    /// The record, if there are samples. The batch goes on from their end.
    pub fn take(&mut self) -> Option<WallProfile> {
        let full = std::mem::replace(self, Self::new(self.profile.pid, self.sampled_ns));
        Some(full.profile).filter(|profile| !profile.samples.is_empty())
    }
}
