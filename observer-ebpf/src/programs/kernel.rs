//! Reading the kernel's memory and the target's.

use aya_ebpf::helpers::{
    bpf_get_current_pid_tgid, bpf_get_current_task, bpf_get_current_task_btf, bpf_ktime_get_ns,
    bpf_probe_read_kernel, bpf_probe_read_user, generated,
};
use bytemuck::Pod;
use observer_ebpf::{Config, Field};

#[unsafe(no_mangle)]
// SAFETY: `Config` is plain data.
pub static CONFIG: Config = unsafe { core::mem::zeroed() };

/// Pid namespaces nest 32 deep at most, and no container runtime comes near this.
const NAMESPACE_DEPTH: u64 = 6;
const UPID_BYTES: u64 = 16;
/// From nanoseconds to about seconds.
pub const SECOND_SHIFT: u32 = 30;

/// Reads a part of [`CONFIG`], which the compiler believes to be zero.
#[inline(always)]
pub fn setting(value: &'static u64) -> u64 {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(value) }
}

#[inline(always)]
pub fn offset(field: Field) -> u64 {
    setting(&CONFIG.offsets[field as usize])
}

/// Zero if the address is bad.
#[inline(always)]
pub fn read<T: Pod>(address: u64) -> T {
    // SAFETY: the helper checks the address, and any bytes are a `T`.
    unsafe { bpf_probe_read_kernel(address as *const T) }.unwrap_or(T::zeroed())
}

#[inline(always)]
pub fn member<T: Pod>(base: u64, field: Field) -> T {
    read(base + offset(field))
}

/// A task that the verifier knows for one. Its members are read with no call to a helper.
#[derive(Clone, Copy)]
pub struct Task(*const u8);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { bpf_get_current_task_btf() }.cast())
    }

    #[inline(always)]
    pub fn leader(self) -> Self {
        Self(self.get::<u64>(Field::TaskLeader) as *const u8)
    }

    #[inline(always)]
    pub fn get<T: Pod>(self, field: Field) -> T {
        // SAFETY: the offset is a constant to the verifier, which checks it against the kernel's BTF.
        unsafe { self.0.wrapping_add(offset(field) as usize).cast::<T>().read_volatile() }
    }
}

#[inline(always)]
pub fn read_user<T: Pod>(address: u64) -> Option<T> {
    // SAFETY: the helper checks the address, and any bytes are a `T`.
    unsafe { bpf_probe_read_user(address as *const T) }.ok()
}

/// If the address is bad, zeroes `into` and gives false.
#[inline(always)]
pub fn read_user_bytes(address: u64, into: &mut [u8]) -> bool {
    let (start, length) = (into.as_mut_ptr().cast(), into.len() as u32);
    // SAFETY: the helper checks the address, and the length is the slice's.
    unsafe { generated::bpf_probe_read_user(start, length, address as _) == 0 }
}

/// Gives the length with the terminator, or a negative number if the address is bad.
#[inline(always)]
pub fn read_user_text(address: u64, into: &mut [u8]) -> i64 {
    // SAFETY: the helper checks the address, and the length is the slice's.
    unsafe {
        generated::bpf_probe_read_user_str(
            into.as_mut_ptr().cast(),
            into.len() as u32,
            address as _,
        )
    }
}

#[inline(always)]
pub fn read_text(address: u64, into: &mut [u8]) {
    // SAFETY: the helper checks the address, and the length is the slice's.
    unsafe {
        generated::bpf_probe_read_kernel_str(
            into.as_mut_ptr().cast(),
            into.len() as u32,
            address as _,
        )
    };
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn current_task() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_get_current_task() }
}

/// A thread, as numbered in the observer's pid namespace. Both are 0 outside it.
#[derive(Clone, Copy)]
pub struct Ids {
    pub pid: u32,
    pub tid: u32,
}

impl Ids {
    #[inline(always)]
    pub fn current() -> Self {
        if setting(&CONFIG.pid_namespace) != 0 {
            return Self::of(current_task());
        }
        let both = bpf_get_current_pid_tgid();
        Self { pid: (both >> 32) as u32, tid: both as u32 }
    }

    #[inline(always)]
    pub fn of(task: u64) -> Self {
        if setting(&CONFIG.pid_namespace) == 0 {
            return Self { pid: member(task, Field::TaskTgid), tid: member(task, Field::TaskPid) };
        }
        let leader = member(task, Field::TaskLeader);
        Self { pid: number_in_namespace(leader), tid: number_in_namespace(task) }
    }
}

#[inline(never)]
fn number_in_namespace(task: u64) -> u32 {
    let pid: u64 = member(task, Field::TaskThreadPid);
    let deepest = u64::from(member::<u32>(pid, Field::PidLevel));
    let mut level = 1;
    while level <= NAMESPACE_DEPTH && level <= deepest {
        let upid = pid + offset(Field::PidNumbers) + level * UPID_BYTES;
        let inode: u32 = member(member(upid, Field::UpidNamespace), Field::NamespaceInode);
        if u64::from(inode) == setting(&CONFIG.pid_namespace) {
            return read(upid);
        }
        level += 1;
    }
    0
}

/// Copies a value that is too big for the compiler to copy inline.
#[inline(always)]
pub fn read_into<T: Pod>(address: u64, into: &mut T) {
    let into = core::ptr::from_mut(into).cast();
    // SAFETY: the helper checks the address, and any bytes are a `T`.
    unsafe { generated::bpf_probe_read_kernel(into, size_of::<T>() as u32, address as _) };
}
