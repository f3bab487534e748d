//! How a probed function is described to the generic programs.

use bytemuck::{Pod, Zeroable};

use crate::numbered;

pub const MAX_ROWS: u32 = 512;
/// Operands that a row can name.
pub const OPERANDS: usize = 7;
/// Operands that reach user space in an event.
pub const EVENT_OPERANDS: usize = 4;
/// In the driver, the runtime and HIP alike.
pub const OUT_OF_MEMORY: u32 = 2;

numbered! {
    /// Probes that are attached and detached together.
    Group {
        /// Allocations and teardown. Never detached.
        Ledger,
        /// Kernel names. Never detached.
        Names,
        /// A thread's choice of device.
        Context,
        /// Stream-ordered allocations.
        Pool,
        Launch,
        Copy,
        Sync,
        /// PyTorch's allocators.
        Tensor,
        /// NCCL, RCCL and gloo.
        Collective,
    }
}

numbered! {
    /// What the programs do with a call, and what its operands mean to them.
    Action {
        /// Send the operands and the result when the call returns.
        Acquire,
        /// Send the operands at entry, and again at return only if the call failed. Another thread
        /// can be given the same address before this one returns, so the release must come first.
        Release,
        /// Send the operands at entry, with a fifth in place of the result.
        Report,
        /// The same, at once.
        Alarm,
        /// As `Report`, and the return of the next sync is an event too.
        Enqueue,
        /// Handle, name pointer: sent when the call returns.
        Resolve,
        /// Handle, name pointer: sent at entry.
        Register,
        /// Handle, which must be the first or the second parameter.
        Launch,
        GraphLaunch,
        /// Destination, source, width, height, depth, [`Direction`].
        Copy,
        /// Destination, source, width, height, depth, and each side's `CUmemorytype`.
        CopyTyped,
        /// Arrays of destinations, sources and sizes, and their length.
        CopyBatch,
        /// [`SyncKind`].
        Sync,
    }
}

impl Action {
    pub const fn needs_return(self) -> bool {
        matches!(self, Self::Acquire | Self::Release | Self::Resolve | Self::Sync)
    }

    /// A copy is counted at its entry, and its return only adds the time and any error.
    pub const fn wants_return(self) -> bool {
        self.needs_return() || self.is_timed_copy()
    }

    pub const fn is_timed_copy(self) -> bool {
        matches!(self, Self::Copy | Self::CopyTyped)
    }
}

numbered! {
    /// Numbered as `cudaMemcpyKind` is. Any higher number means that the pointers decide.
    Direction { OnHost, ToDevice, ToHost, OnDevice }
}

impl Direction {
    #[inline(always)]
    pub const fn between(source_on_device: bool, destination_on_device: bool) -> Self {
        match (source_on_device, destination_on_device) {
            (false, false) => Self::OnHost,
            (false, true) => Self::ToDevice,
            (true, false) => Self::ToHost,
            (true, true) => Self::OnDevice,
        }
    }
}

numbered! {
    SyncKind { Stream, Event, Device }
}

numbered! {
    Source {
        /// [`Operand::value`] itself.
        Constant,
        Parameter,
        /// Memory at the parameter plus [`Operand::value`], read at entry.
        Field,
        /// Memory at the parameter, read at return.
        Output,
    }
}

/// Where one value of a call lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Operand {
    /// A [`Source`].
    pub source: u8,
    /// Counted in the integer slots of the calling convention, from 0.
    pub parameter: u8,
    /// Non-zero for a 32-bit value.
    pub narrow: u16,
    pub value: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    /// An [`Action`].
    pub action: u32,
    /// A [`Group`].
    pub group: u32,
    /// A [`Layer`].
    pub layer: u32,
    /// Non-zero if the call is sent with its stack whenever its second operand, a size, is positive.
    pub traced: u32,
    pub operands: [Operand; OPERANDS],
}

numbered! {
    Layer {
        Driver,
        /// Gives way once the process has a driver, so that nothing counts twice.
        Runtime,
        /// Makes calls to the others, which are probed while its own is pending.
        Collective,
        Other,
    }
}

/// What a probe knows about itself.
#[derive(Clone, Copy, Debug)]
pub struct Cookie(pub u64);

impl Cookie {
    /// Matches no process. Such a probe only keeps a breakpoint in place.
    pub const INERT: Self = Self(0);

    pub const fn new(pid: u32, row: u16, cost_ns: u16) -> Self {
        Self((pid as u64) << 32 | (row as u64) << 16 | cost_ns as u64)
    }

    /// The one process that this probe counts for. The kernel filters by address space, which a
    /// `vfork` child shares with its parent.
    #[inline(always)]
    pub const fn pid(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub const fn row(self) -> u32 {
        (self.0 >> 16) as u16 as u32
    }

    /// What one call costs its thread, return probe included.
    #[inline(always)]
    pub const fn cost_ns(self) -> u64 {
        self.0 as u16 as u64
    }
}
